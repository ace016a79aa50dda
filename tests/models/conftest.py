"""These run in the environment that `make test-models` installs."""

import functools
import json
import os
import sys

import pytest

from helpers import cli
from testbed import install

os.environ.update(HF_HOME=str(install.HUB), HF_HUB_OFFLINE="1", MLFLOW_DISABLE_TELEMETRY="true")


@pytest.fixture
def command(tmp_path):
    return functools.partial(
        cli, "-m", "kfp_trainjob.client.cli", cwd=tmp_path, command=sys.executable
    )


@pytest.fixture
def run(command):
    def run(pipeline, *options, **parameters):
        words = [word for name, value in parameters.items() for word in ("-p", f"{name}={value}")]
        done = command("run", pipeline, *options, *words, "--json")
        print(done.stdout, *(line for line in done.stderr.splitlines() if "Exported" in line))
        return json.loads(done.stdout), done.stderr

    return run
