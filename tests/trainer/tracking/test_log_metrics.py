"""`log_metrics` takes scalars of any library, and they reach the log and the report."""

import subprocess
import sys

import numpy
import pytest
import torch

from helpers import cli, pipeline_file, write
from kfp_trainjob.contract import env, events
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer import log_metrics
from messages import WARNING, refused


def test_scalars_keep_their_value_and_steps_count_on(monkeypatch, capfd):
    monkeypatch.setenv(env.EVENTS, "1")
    loss = torch.tensor([0.25], dtype=torch.bfloat16, requires_grad=True)
    log_metrics({"a": 3e-5, "b": numpy.float16(0.5), "c": loss, "d": 7}, numpy.int64(4))
    log_metrics({"a": torch.tensor(2)})
    monkeypatch.setenv("RANK", "1")
    log_metrics({"a": 9})
    assert [events.find(line)[1] for line in capfd.readouterr().err.splitlines()] == [
        events.Metrics(4, {"a": 3e-5, "b": 0.5, "c": 0.25, "d": 7}),
        events.Metrics(5, {"a": 2}),
    ]


@pytest.mark.parametrize(
    "value",
    ["0.5", None, [1], 1j, 10**400, numpy.ones(2), torch.ones(0), numpy.str_("1")],
    ids=type,
)
def test_anything_else_is_refused_by_name(value, capfd):
    with refused(UsageError, "'gap'", type(value).__name__):
        log_metrics({"loss": 1, "gap": value})
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "arguments", [(0.5,), ({1: 1},), ({"": 1},), ({"a": 1}, -1), ({"a": 1}, 1.5), ({"a": 1}, True)]
)
def test_bad_names_and_steps_are_refused(arguments):
    with refused(UsageError, "log_metrics"):
        log_metrics(*arguments)


def test_a_plain_script_needs_no_torch_and_gets_a_readable_line():
    script = "import sys; sys.modules.update(torch=None, numpy=None)\n"
    script += "from kfp_trainjob.trainer import log_metrics; log_metrics({'loss': 3e-5})"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr == "Metrics at step 0: loss 3e-05\n"


@pytest.mark.process
def test_a_quiet_run_shows_the_scripts_output_and_warnings_and_keeps_its_metrics(tmp_path):
    script = """
        import sys
        from kfp_trainjob.trainer import log_metrics
        print("unfinished", end="", file=sys.stderr)
        log_metrics({"loss": 3e-5}, 7)
    """
    write(tmp_path, "work.py", script)
    pipeline = """
        @dsl.pipeline
        def p():
            train(kind="TFJob", code="work.py")
    """
    done = cli("run", pipeline_file(tmp_path, pipeline), "-q", cwd=tmp_path)
    assert "==> train" not in done.stderr
    *_, own, empty_checkpoint = done.stderr.splitlines()
    assert own.endswith("] unfinished")
    assert WARNING.search(empty_checkpoint)
    (report,) = tmp_path.rglob("report.html")
    assert "<th>loss</th><td>7</td><td>3e-05</td>" in report.read_text()
