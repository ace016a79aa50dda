"""`$PATH` and the like in a value of `env`."""

import json
import os

import pytest

from helpers import ROOT, cli, pipeline_file, write
from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.job_spec import JobSpec
from kfp_trainjob.contract.pod import env_references
from kfp_trainjob.launcher.local.backend import LocalJob
from kfp_trainjob.launcher.request import Request
from messages import JOB_STARTED, assert_error, refused

AROUND = {"PATH": "/bin", "HOME": "/home/a", "USER": "a"}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"PATH": "/my tools:$PATH"}, {"PATH": "/my tools:/bin"}),
        ({"PATH": "$(PATH):${HOME}/bin"}, {"PATH": "/bin:/home/a/bin"}),
        ({"LD_LIBRARY_PATH": "/a:$LD_LIBRARY_PATH"}, {"LD_LIBRARY_PATH": "/a"}),
        ({"XLA_FLAGS": "$XLA_FLAGS --a"}, {"XLA_FLAGS": " --a"}),
        ({"A": "$B/a", "B": "/runs/${USER}_1"}, {"A": "/runs/a_1/a", "B": "/runs/a_1"}),
        ({"A": "run-$(USER) of ${USER}", "B": "run-$USER"}, {"A": "run-a of a", "B": "run-a"}),
        ({"A": "${NO:-${HOME}/b} ${USER:-b}"}, {"A": "/home/a/b a"}),
        ({"A": "${B:-c}|${B-c}|${NO-c}", "B": ""}, {"A": "c||c", "B": ""}),
        ({"A": "0.5 $$USD/hour $${B%c}"}, {"A": "0.5 $USD/hour ${B%c}"}),
        ({"A": "/a/$$HOME/b"}, {"A": "/a/$HOME/b"}),
        ({"A": "$KFP_TRAINJOB_OUTPUT_DIR/a"}, {"A": "{{kfp_trainjob.output_dir}}/a"}),
    ],
)
def test_a_reference_gets_its_value(given, expected):
    assert env_references.expand(given, AROUND) == expected


@pytest.mark.parametrize(
    "text", ["5 $USD", "^a+$", "pa$WORD", "$$", "${step}", "echo $HOME", "$ORIGIN/lib:/usr/$LIB"]
)
def test_other_text_stays_text(text):
    assert env_references.expand({"A": text}, AROUND) == {"A": text}


@pytest.mark.parametrize("given", [{"A": "$TYPO/a"}, {"TYPO": "$A", "A": "$TYPO"}])
def test_a_reference_without_a_value_is_named(given):
    with refused(UsageError, "A", "$TYPO", "$$TYPO"):
        env_references.expand(given, AROUND)


@pytest.mark.parametrize("how", ["command=['a'], kind='RayJob', image='a'", "manifest='job.yaml'"])
@pytest.mark.parametrize("reference", ["$PATH", "$(HOME)", "${HOME:-b}"])
def test_a_job_whose_pods_cannot_expand_it_is_refused(how, reference, call, tmp_path):
    write(tmp_path, "job.yaml", (ROOT / "examples/kinds/job.yaml").read_text())
    pipeline_file(
        tmp_path, f"@dsl.pipeline\ndef p():\n    train({how}, env={{'PATH': 'run-{reference}'}})"
    )
    words = ["jobs", "render", "pipe.py", "--trainer", "v2.3", "--storage", "pvc://models"]
    assert_error(call(*words, status=2).err, reference)


def test_a_form_that_needs_a_shell_fails_the_compile(call, tmp_path):
    body = "train(command=['a'], env={'A': '${HOME%/*}'})"
    pipeline_file(tmp_path, f"@dsl.pipeline\ndef p():\n    {body}")
    assert_error(call("compile", "pipe.py", "-o", "a.yaml", status=2).err, "A", "$${HOME%/*}")


def test_a_local_job_does_not_start_with_a_reference_that_is_not_set(tmp_path, capsys):
    given = {env.TO_EXPAND: json.dumps({"PRICE": "0.5 $USD/hour"})}
    job = LocalJob(Request("a", JobSpec(str(tmp_path), command=["true"]), env=given))
    with refused(UsageError, "PRICE", "$$USD"):
        job.start()
    job.stop(False)
    assert not JOB_STARTED.search(capsys.readouterr().err)


@pytest.mark.process
def test_the_job_and_a_later_step_find_their_own_tool_and_the_systems(tmp_path):
    write(tmp_path, "tools/mine", "").chmod(0o755)
    pipeline_file(
        tmp_path,
        """
        import os, shutil, torch

        def net():
            assert shutil.which("sh") and shutil.which("mine") == os.environ["TOOL"]
            return torch.nn.Linear(3, 2)

        def work():
            torch.save(net().state_dict(), os.environ["KFP_TRAINJOB_OUTPUT_DIR"] + "/net.pt")

        @dsl.pipeline
        def p() -> str:
            given = {"PATH": "$PLACE/tools:$PATH", "TOOL": "${PLACE}/tools/mine"}
            checkpoint = train(code=work, model=net, env=given).outputs["checkpoint"]
            exported = export(checkpoint=checkpoint, formats=["safetensors"], input_shape=[3])
            return exported.outputs["model_uri"]
        """,
    )
    done = cli("run", "pipe.py", "--json", cwd=tmp_path, env={"PLACE": tmp_path})
    assert os.path.isfile(f"{json.loads(done.stdout)['Output']}/model.safetensors")
