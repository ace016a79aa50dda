"""`evaluate`, `export` and `promote` together, on models that are stored by hand."""

import json
import os
import random
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy
import pytest
import torch
from sklearn import metrics

from helpers import commit_folder
from kfp_trainjob.components._steps import CONTRACT, run_step
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.storage.registry.aliases import Alias
from kfp_trainjob.trainer.models import worker
from messages import assert_error, assert_names


class Steps:
    """Runs each step in this process, with the inputs that KFP would give it."""

    def __init__(self, folder):
        self.folder, self._count = folder, 0

    def path(self):
        self._count += 1
        return self.folder / f"file-{self._count}"

    def run(self, name, arguments, **artifacts):
        inputs = {"arguments": json.dumps(arguments), "site": "", "run_id": "run", "code": ""}
        inputs |= {"report": self.artifact(), "checkpoint": None, "model": None, "evaluation": None}
        return run_step(name, inputs | artifacts, contract=CONTRACT)

    def artifact(self):
        path = self.path()
        return SimpleNamespace(path=path, uri=str(path), metadata={})

    def checkpoint(self, code, files, model=None):
        (folder := self.path()).mkdir()
        for name, content in files.items():
            if isinstance(content, str):
                (folder / name).write_text(content)
            else:
                torch.save(content, folder / name)
        return commit_folder(folder, self.path(), code, "m.py", model)

    def made(self, checkpoint, export, **options):
        """The arguments of `promote` for a checkpoint that is exported and evaluated."""
        shared = {"checkpoint": checkpoint, **{k: options[k] for k in {"load"} & options.keys()}}
        (uri,) = self.run("export", shared | export, model=self.artifact())
        evaluation, shown = self.artifact(), {"metrics": Mock(), "confusion_matrix": Mock()}
        arguments = {"data": "m:data", **shared, **options}
        scores, score = self.run("evaluate", arguments, evaluation=evaluation, **shown)
        return SimpleNamespace(uri=uri, scores=scores, score=score, evaluation=evaluation)

    def promote(self, made, **rule):
        arguments = {"model": made.uri, "scores": made.scores, "alias": "p", **rule}
        return self.run("promote", arguments, evaluation=made.evaluation)[:2]


@pytest.fixture
def steps(tmp_path, monkeypatch):
    def in_process(request):
        with tempfile.TemporaryDirectory() as scratch:
            sent = type(request).from_json(json.loads(json.dumps(request.to_json())))
            reply = json.dumps(worker.perform(sent, Path(scratch)).to_json())
        return request.read_result(json.loads(reply))

    monkeypatch.setattr(worker, "run", in_process)
    monkeypatch.setattr("gc.freeze", lambda: None)
    os.environ.update(KFP_TRAINJOB_BACKEND="local", KFP_TRAINJOB_STORAGE=str(tmp_path / "storage"))
    return Steps(tmp_path)


MODELS = """
    import torch

    class Net(torch.nn.Linear):
        def __init__(self, width, form):
            super().__init__(4, width)
            self.form = form

        def forward(self, x):
            logits = super().forward(x)
            chances = logits.sigmoid() if "sigmoid" in self.form else logits.softmax(1)
            return {
                "plain": logits, "flat": logits[:, 0], "sigmoid": chances, "softmax": chances,
                "flat sigmoid": chances[:, 0], "log softmax": logits.log_softmax(1),
                "second": (x.repeat(1, 4), logits), "named": {"aux": -logits, "logits": logits},
            }[self.form]

    def data(path):
        return tuple(torch.load(path))

    if __name__ == "__main__":
        pass
"""
FORMS = {
    "multiclass": (3, ["plain", "softmax", "log softmax", "second", "named"]),
    "binary": (1, ["plain", "flat", "sigmoid", "flat sigmoid", "second", "named"]),
    "multilabel": (3, ["plain", "sigmoid", "second", "named"]),
    "regression": (1, ["plain", "flat", "second", "named"]),
}


def merit(task, logits, targets):
    """The main score by scikit-learn, and whether a higher one is better."""
    if task == "regression":
        return metrics.mean_squared_error(targets, logits), False
    if task == "multilabel":
        return metrics.f1_score(targets, logits > 0, average="macro"), True
    return metrics.accuracy_score(
        targets, logits.argmax(1) if task == "multiclass" else logits > 0
    ), True


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("task", FORMS)
def test_the_main_score_is_right_and_the_worse_model_is_never_promoted(task, seed, steps):
    rng, (width, forms) = random.Random(f"{task} {seed}"), FORMS[task]
    torch.manual_seed(rng.getrandbits(32))
    inputs, truth = torch.randn(200, 4), torch.randn(width, 4)
    exact = inputs @ truth.T
    targets = {"multiclass": exact.argmax(1), "regression": exact}.get(task, exact > 0)
    if task != "regression":
        targets = targets.to(rng.choice([torch.int64, torch.float32]))
    torch.save([inputs, targets], path := steps.path())

    best = None
    for form in rng.sample(forms, len(forms)):
        scale = rng.choice([0.02, 1, 5]) if task != "regression" else 1
        weight = scale * (truth + rng.choice([0.1, 0.5, 3]) * torch.randn(width, 4))
        state = {"weight": weight, "bias": scale * rng.uniform(0, 1) * torch.ones(width)}
        record = {"factory": "m:Net", "params": {"width": width, "form": form}}
        checkpoint = steps.checkpoint(MODELS, {"model.pt": state}, record)
        export = {"formats": ["safetensors"], "input_shape": [4]}
        size = rng.choice([7, 64, 256])
        made = steps.made(checkpoint, export, data_args={"path": str(path)}, batch_size=size)

        expected, is_higher = merit(task, (inputs @ weight.T + state["bias"]).numpy(), targets)
        assert made.score == pytest.approx(expected, rel=1e-5), form
        is_better = best is None or (expected > best if is_higher else expected < best)
        assert steps.promote(made)[0] is is_better, form
        best = expected if is_better else best


EDGES = """
    import numpy

    def load(folder):
        edge = float((folder / "edge.txt").read_text())
        return lambda x: (x[:, 0] > edge).astype(int)

    def data(scale=1, size=100, path=None, month=""):
        x = (numpy.arange(size)[:, None] + 0.5) / 100
        if path:
            x = numpy.loadtxt(path)[:, None]
        if month:
            x = numpy.random.default_rng(len(month)).random((size, 1))
        return SCALE * x * scale, (x[:, 0] > 0.5).astype(int)

    SCALE = 1
    if __name__ == "__main__":
        pass
"""


@pytest.fixture
def edge(steps):
    """A model that says yes above an edge, where the truth does above 0.5."""

    def edge(value, code=EDGES, files=None, **data_args):
        checkpoint = steps.checkpoint(code, {"edge.txt": str(value), **(files or {})})
        return steps.made(checkpoint, {"input_shape": [1]}, load="m:load", data_args=data_args)

    return edge


def test_a_threshold_alone_does_not_let_a_worse_model_in(steps, edge):
    assert steps.promote(edge(0.5), at_least=0.85)[0]
    worse = edge(0.6)
    promoted, reason = steps.promote(worse, at_least=0.85)
    assert not promoted
    assert_names(reason, 0.9, 1)
    assert steps.promote(worse, at_least=0.85, beat_current=False)[0]


@pytest.mark.parametrize("change", ["data_args", "code"])
@pytest.mark.parametrize(("champion", "promoted"), [(0.5, False), (0.7, True)])
def test_each_model_gets_the_examples_scaled_as_it_knows_them(
    champion, promoted, change, steps, edge
):
    assert steps.promote(edge(champion))[0]
    if change == "code":
        rescaled = edge(153, EDGES.replace("SCALE = 1", "SCALE = 255"))
    else:
        rescaled = edge(153, scale=255)
    outcome, reason = steps.promote(rescaled)
    assert outcome is promoted
    assert_names(reason, 0.9, {0.5: 1, 0.7: 0.8}[champion])


def test_more_examples_that_are_prepared_alike_score_both_models(steps, edge):
    assert steps.promote(edge(0.7))[0]
    promoted, reason = steps.promote(edge(0.6, size=200))
    assert promoted
    assert_names(reason, 0.95, 0.9)


def test_the_current_model_reads_the_new_file_with_its_own_scaling(steps, edge):
    old, new = steps.path(), steps.path()
    numpy.savetxt(old, [0.1, 0.9])
    numpy.savetxt(new, [0.2, 0.55, 0.65, 0.8])
    assert steps.promote(edge(0.7, path=str(old)))[0]
    promoted, reason = steps.promote(edge(6, path=str(new), scale=10))
    assert promoted
    assert_names(reason, 0.75, 0.5)


def test_examples_that_cannot_be_matched_leave_the_decision_to_the_user(steps, edge):
    assert steps.promote(edge(0.7, month="May"))[0]
    promoted, reason = steps.promote(edge(0.5, month="June"))
    assert not promoted
    assert_names(reason, "beat_current=False")


def test_a_model_whose_data_args_are_unknown_is_not_beaten_by_misfeeding_it(steps, edge):
    plain = edge(0.5)
    plain.evaluation = None
    assert steps.promote(plain, metric="accuracy")[0]
    promoted, reason = steps.promote(edge(153, scale=255))
    assert not promoted
    assert_names(reason, "data_args", "beat_current=False")


@pytest.mark.parametrize(
    ("name", "text"),
    [("classes.txt", "\ufefflow\r\nhigh\r\n"), ("Classes.json", '{"high": 1, "low": 0}')],
)
def test_the_jobs_class_names_reach_the_scores_and_the_export(name, text, steps, edge, capsys):
    made = edge(0.6, files={name: text})
    assert made.scores["recall/high"] == 0.8
    assert Committed.open(made.uri).manifest.details.classes == ["low", "high"]

    with pytest.raises(SystemExit, match="2"):
        steps.made(made.uri, {"classes": ["high", "low"]}, load="m:load")
    assert_error(capsys.readouterr().err, "'high', 'low'", "'low', 'high'")


COARSE = """
    import torch

    def net():
        return torch.nn.Linear(2, 2)

    def data():
        x = torch.rand(400, 2, generator=torch.Generator().manual_seed(0)) * 2 - 1
        x[:, 1] *= 15  # It sets the step of the int8 inputs, and blurs the edge at 0.
        return x, (x[:, 0] > 0).long()

    if __name__ == "__main__":
        pass
"""


def test_an_int8_file_must_pass_with_its_own_score(steps):
    import onnxruntime

    state = {"weight": torch.tensor([[-1.0, 0], [1, 0]]), "bias": torch.zeros(2)}
    checkpoint = steps.checkpoint(COARSE, {"model.pt": state}, {"factory": "m:net", "params": {}})
    given = {"input_shape": [2], "data": "m:data"}
    alone = steps.made(checkpoint, {**given, "formats": ["onnx-int8"]})
    beside = steps.made(checkpoint, {**given, "formats": ["safetensors", "onnx-int8"]})
    exec(re.sub(r"(?m)^    ", "", COARSE), names := {"__name__": "m"})
    inputs, labels = (each.numpy() for each in names["data"]())
    session = onnxruntime.InferenceSession(f"{alone.uri}/model.int8.onnx")
    own = metrics.accuracy_score(labels, session.run(None, {"input": inputs})[0].argmax(1))
    assert own < 0.99 < alone.score

    for made in (alone, beside):
        promoted, reason = steps.promote(made, at_least=0.99)
        assert not promoted
        assert_names(reason, "onnx-int8", f"{own:.6g}")
    assert steps.made(alone.uri, {**given, "formats": ["safetensors"]}).score == own
    assert steps.promote(alone, at_least=0.9)[0]
    # The same weights win as float32, since the int8 file's score is the one to beat.
    assert steps.promote(beside, at_least=0.9)[0]


MANY_SCORES = """
    import numpy

    def load(folder):
        return lambda batch: batch

    def data():
        return 2 * numpy.eye(8, 6000, dtype="float32"), numpy.arange(8)

    def by_class(outputs, targets):
        kinds = ("precision", "recall", "f1", "auc")
        return {f"{kind}/a class with the number {n}": n / 7 for kind in kinds for n in range(6000)}

    def by_customer(outputs, targets):
        return {f"customer_{n}": 0.5 for n in range(80_000)}

    if __name__ == "__main__":
        pass
"""


def test_scores_of_thousands_of_classes_fit_the_next_step_and_the_alias(steps, capsys):
    checkpoint = steps.checkpoint(MANY_SCORES, {"model.json": "{}"})
    export = {"formats": ["native"], "input_shape": [6000]}
    made = steps.made(checkpoint, export, load="m:load", metrics="m:by_class", task="multiclass")
    assert made.scores["accuracy"] == 1
    assert len(json.dumps(made.scores)) < 64 * 1024
    last = "auc/a class with the number 5999"
    assert last not in made.scores
    assert steps.promote(made, metric=last, at_least=857)[0]
    (move,) = (steps.folder / "storage/aliases/p").iterdir()
    assert move.stat().st_size < 128 * 1024
    assert Alias(open_store("alias://p")).current().scores[last] == 857
    with pytest.raises(SystemExit):
        steps.made(checkpoint, export, load="m:load", metrics="m:by_customer", task="multiclass")
    assert_error(capsys.readouterr().err, "80,000", "10,000")
