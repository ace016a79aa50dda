"""A full disk gives a sentence, and no traceback."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from helpers import commit_export, write
from kfp_trainjob.client.cli.main import main
from kfp_trainjob.client.local.step_log import StepLog
from kfp_trainjob.components._steps import CONTRACT, run_step
from kfp_trainjob.components.steps.reports import pages
from kfp_trainjob.contract.errors import explaining_full_disk
from messages import FREE_SPACE, assert_error
from testbed import servers
from testbed.own_data import table

pytestmark = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="It needs /dev/full.")


def overflow(*_):
    with open("/dev/full", "w") as file:
        file.write("x")


@pytest.fixture
def on_small_disk(tmp_path):
    """Runs Python with a disk of 2 MiB for its cache and its temporary files."""
    (disk := tmp_path / "disk").mkdir()
    box = [servers.program("bwrap"), "--unshare-user", "--dev-bind", "/", "/"]
    box += ["--size", str(2**21), "--tmpfs", disk]
    if subprocess.run([*box, "true"], capture_output=True, check=False).returncode:
        servers.unavailable("The right to make user namespaces")

    def run(*arguments, **variables):
        variables |= {"KFP_TRAINJOB_CACHE": f"{disk}/cache", "TMPDIR": str(disk)}
        variables |= {"PYTHONPATH": str(tmp_path), "KFP_TRAINJOB_OUTPUT_DIR": str(disk)}
        done = subprocess.run(
            [*box, sys.executable, *arguments],
            env={**os.environ, **variables},
            capture_output=True,
            text=True,
            check=False,
        )
        assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
        return done.stderr

    return run


WORK = """
    import os, sys, numpy
    from kfp_trainjob.trainer.data.text import columns, texts

    def pack():
        texts.read_records(os.environ["DATA"], columns.ColumnSettings("classification"))

    def save():
        numpy.save(os.environ["KFP_TRAINJOB_OUTPUT_DIR"] + "/a.npy", numpy.zeros(2**20))
"""


@pytest.mark.parametrize(("work", "facts"), [("pack", ["KFP_TRAINJOB_CACHE"]), ("save", [])])
def test_a_job_that_fills_a_real_disk(work, facts, on_small_disk, tmp_path):
    write(tmp_path, "work.py", WORK)
    variables = {"DATA": str(table(tmp_path / "a.csv", "x" * 10**5, 40))}
    variables |= {"KFP_TRAINJOB_PARAMS": "{}", "KFP_TRAINJOB_FAILURES_DIR": "/dev/full"}
    log = on_small_disk(
        "-m", "kfp_trainjob.trainer.node.entrypoint", "function", f"work:{work}", **variables
    )
    assert_error(log, tmp_path / "disk", FREE_SPACE, *facts)


def test_a_command(monkeypatch, capsys):
    monkeypatch.setattr("kfp_trainjob.client.cli.commands.manifests.main", overflow)
    assert main(["manifests"]) == 1
    assert_error(capsys.readouterr().err, FREE_SPACE)


def test_a_step_that_cannot_even_write_its_error(tmp_path, monkeypatch, capsys):
    os.environ.update(KFP_TRAINJOB_BACKEND="local", KFP_TRAINJOB_STORAGE=str(tmp_path))
    os.environ["KFP_TRAINJOB_ERROR_FILE"] = "/dev/full"
    monkeypatch.setattr(pages, "write", overflow)
    arguments = {"model": commit_export(tmp_path, "a"), "scores": {"accuracy": 1}, "alias": "p"}
    inputs = {"arguments": json.dumps(arguments | {"at_least": 0}), "site": "", "run_id": "r"}
    inputs |= {"model": None, "evaluation": None, "report": SimpleNamespace()}
    with pytest.raises(SystemExit) as ended:
        run_step("promote", inputs, contract=CONTRACT)
    assert ended.value.code == 1
    assert_error(capsys.readouterr().err, FREE_SPACE)


def test_a_steps_lines_are_shown_when_its_log_cannot_grow(tmp_path, capsys):
    (tmp_path / "step.log").symlink_to("/dev/full")
    display = StepLog("train", tmp_path / "step.log", prefixed=False)
    display.show("last words")
    display.close()
    assert capsys.readouterr().err == "last words\n"


def test_other_errors_are_left_as_they_are(tmp_path):
    with pytest.raises(FileNotFoundError), explaining_full_disk(tmp_path):
        (tmp_path / "absent").read_text()
