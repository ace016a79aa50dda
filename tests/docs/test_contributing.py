"""The additions that CONTRIBUTING.md shows, made as it says."""

import json
import sys
import types

import pytest
import torch

from helpers import commit_folder, pipeline_file
from kfp_trainjob.components.config.arguments.model import ExportArguments
from kfp_trainjob.components.config.arguments.train import TrainArguments
from kfp_trainjob.contract import catalog
from kfp_trainjob.contract.models.options import ExportOptions
from kfp_trainjob.launcher import kinds
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.trainer import models, recipe
from kfp_trainjob.trainer.export import export
from kfp_trainjob.trainer.loop.distributed import World
from kfp_trainjob.trainer.loop.train_step import TrainStep
from kfp_trainjob.trainer.models.torch import TorchModel
from testbed.snippets import snippet


@pytest.fixture
def module(monkeypatch):
    def module(text):
        made = types.ModuleType("added")
        monkeypatch.setitem(sys.modules, "added", made)
        exec(text, vars(made))
        return made

    return module


def test_a_job_kind(module, monkeypatch, call, tmp_path):
    kind = module(snippet("CONTRIBUTING.md", "class JAXJob")).JAXJob()
    monkeypatch.setattr(kinds, "ALL", [*kinds.ALL, kind])
    body = "train(kind='JAXJob', command=['true'], image='jax:1', num_nodes=3)"
    path = pipeline_file(tmp_path, f"@dsl.pipeline\ndef p():\n    {body}")
    (job,) = json.loads(call("jobs", "render", path, "--storage", "pvc://a", "--json").out)
    assert (job["kind"], kind.pod_count(job)) == ("JAXJob", 3)
    assert next(kind.templates(job))["spec"]["containers"][0]["args"][0] == "jax"


def test_a_recipe(module, monkeypatch):
    module(snippet("CONTRIBUTING.md", "def recipe("))
    entry = catalog.BuiltinRecipe("added:recipe", {"epochs": catalog.Parameter(3, minimum=1)})
    monkeypatch.setitem(catalog.RECIPES, "line", entry)
    checked = TrainArguments.parse({"recipe": "line", "params": {"epochs": 2}})
    torch.manual_seed(0)
    plan = recipe.build("line", checked.params)
    stepper = TrainStep(plan, World(0, 1, torch.device("cpu")))
    points = plan.train_data().tensors
    losses = [stepper.step(*points).item() for _ in range(20)]
    assert (plan.epochs, losses[-1] < losses[0]) == (2, True)


def test_an_export_format(module, monkeypatch, tmp_path):
    added, stock = module(snippet("CONTRIBUTING.md", "def as_npz(")), TorchModel.formats
    monkeypatch.setattr(
        TorchModel, "formats", lambda self: {**stock(self), "npz": added.as_npz(self)}
    )
    monkeypatch.setitem(catalog.EXPORT_FORMATS, "npz", ())
    (tmp_path / "job").mkdir()
    torch.save(torch.nn.Linear(2, 3).state_dict(), tmp_path / "job/model.pt")
    record = {"factory": "torch.nn:Linear", "params": {"in_features": 2, "out_features": 3}}
    source = Committed.open(commit_folder(tmp_path / "job", tmp_path / "in", model=record))
    options = ExportOptions.from_json(
        ExportArguments.parse({"formats": ["npz"], "input_shape": [2]}).as_dict()
    )
    with models.open_model(source, options, tmp_path / "scratch") as found:
        made = export.export(found, options, open_store(tmp_path / "out"), tmp_path / "scratch")
    assert made.details.formats["npz"].files == ["model.npz"]
