"""What the quick tests do on a part of Fashion-MNIST, on all of it."""

import json
import os
import subprocess
import sys

import pytest

from helpers import ROOT, cli, run_json


@pytest.mark.timeout(1200)
def test_four_nights(real_data):
    sizes = json.dumps({"train": [30_000, 60_000], "test": [8000, 10_000]})
    command = [sys.executable, "-m", "pytest", "-qs", ROOT / "tests/pipelines/test_retrain.py"]
    assert subprocess.call(command, env={**os.environ, "NIGHTS": sizes}) == 0


def test_the_demos_export_is_reproduced(real_data, tmp_path):
    uri = run_json("classifier", cwd=tmp_path)["model_uri"]
    assert json.loads(cli("reproduce", uri, "--json", cwd=tmp_path).stdout)["identical"] is True
