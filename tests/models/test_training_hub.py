"""The example, against a stand-in that has the real functions' signatures."""

import ast
import os
import zipfile

import pytest

from helpers import ROOT, write
from testbed import install


@pytest.mark.parametrize("method", ["sft", "osft"])
def test_it_is_called_once_on_the_node_with_arguments_that_it_names(method, run, tmp_path):
    with zipfile.ZipFile(next(install.READ.glob("training_hub*"))) as wheel:
        module = ast.parse(wheel.read(f"training_hub/algorithms/{method}.py"))
    (real,) = (node for node in module.body if getattr(node, "name", "") == method)
    required = len(real.args.args) - len(real.args.defaults)
    names = ", ".join(a.arg + "=None" * (i >= required) for i, a in enumerate(real.args.args))
    said = "print('called', os.getenv('RANK'), os.environ['PET_NNODES'])"
    write(tmp_path, "stand-in/training_hub.py", f"import os\ndef {method}({names}): {said}")
    os.environ["PYTHONPATH"] = str(tmp_path / "stand-in")

    _, log = run(ROOT / "examples/hub_tuning.py", model="m", data="d", method=method)
    assert log.count("called None 1") == 1
