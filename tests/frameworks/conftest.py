import functools
import json
import os

import pytest

from helpers import cli
from testbed import install, servers


@pytest.fixture
def command(tmp_path):
    """The command, in the environment that has the frameworks."""
    python = servers.installed(install.FRAMEWORKS) / "bin" / "python"
    os.environ["PATH"] += f"{os.pathsep}{install.MPI / 'bin'}"
    return functools.partial(cli, "-m", "kfp_trainjob.client.cli", cwd=tmp_path, command=python)


@pytest.fixture
def run(command):
    def run(*arguments):
        done = command("run", *arguments, "--json")
        return json.loads(done.stdout)["Output"], done.stderr

    return run
