"""A script that leaves its gloo group open ends well."""

import os
import subprocess
import sys

import pytest

from helpers import ROOT, cli, pipeline_file, write
from kfp_trainjob.contract.pod import exit_hook

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.mark.process
def test_a_script_that_would_abort_as_it_exits_is_committed(tmp_path):
    call = f"train(code={str(ROOT / 'tests/testbed/unlucky_exit.py')!r})"
    cli(
        "run",
        pipeline_file(tmp_path, f"@dsl.pipeline\ndef p():\n    {call}"),
        cwd=tmp_path,
        fresh=True,
    )
    assert [path.read_text() for path in tmp_path.rglob("final/ranks")] == ["1"]


def python(tmp_path, program, *paths):
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    exit_hook.install(tmp_path / "hook", variables)
    return subprocess.run(
        [sys.executable, "-c", program], env=variables, capture_output=True, text=True
    )


def test_the_users_own_sitecustomize_still_runs_and_is_the_one_that_they_import(tmp_path):
    own = write(tmp_path, "own/sitecustomize.py", "print('started')")
    done = python(tmp_path, "import sitecustomize; print(sitecustomize.__file__)", own.parent)
    assert (done.stdout.split(), done.stderr) == (["started", str(own)], "")


def test_it_changes_neither_the_exit_status_nor_the_import_path(tmp_path):
    done = python(tmp_path, "import sys; print(sys.path); sys.exit(3)")
    assert (done.returncode, done.stderr) == (3, "")
    assert str(tmp_path) not in done.stdout
