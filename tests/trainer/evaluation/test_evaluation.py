"""What `evaluate` makes of a model's outputs and of the data."""

import collections
import math
from unittest.mock import Mock

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Subset, TensorDataset

from kfp_trainjob import Error
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.manifest_details import Details, ModelRecord, Reference
from kfp_trainjob.contract.models.options import EvaluateOptions
from kfp_trainjob.trainer import Recipe
from kfp_trainjob.trainer.evaluation import evaluate as evaluation
from kfp_trainjob.trainer.evaluation import example_hashes
from kfp_trainjob.trainer.evaluation.task import Evidence
from kfp_trainjob.trainer.evaluation.task import detect as read_task
from kfp_trainjob.trainer.models.custom import CustomModel
from kfp_trainjob.trainer.models.torch import TorchModel
from messages import EMPTY, assert_names, refused, suggests

LABELS = torch.tensor([0, 0, 0, 1, 1, 2])
LOGITS = functional.one_hot(torch.tensor([0, 0, 1, 1, 0, 1]), 4).float() * 2 - 1
LOSS = math.log(math.e**2 + 3) - 1
ANSWERS = torch.arange(40) % 2
ORIGIN = Mock(reference=Reference(uri="/a", digest=""), manifest=Mock(files={}, details=Details()))


class Function(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.forward = forward


def evaluate(data, model=None, recipe=None, **options):
    """Without `recipe`, which has a Recipe's fields, it is a script's model."""
    model = model or nn.Identity()
    plan = None if recipe is None else Recipe(model=nn.Identity, train_data=list, **recipe)
    found = TorchModel(ModelRecord(), ORIGIN, "", model, plan)
    found.test_data = lambda *_: data
    with torch.no_grad():
        return evaluation.evaluate(found, EvaluateOptions(**{"batch_size": 4, **options}))


def of_function(function, data, **options):
    found = CustomModel(ModelRecord(load="m:load"), ORIGIN, "", None, function, [])
    found.test_data = lambda *_: data
    return evaluation.evaluate(found, EvaluateOptions(**{"batch_size": 4, **options}))


def linear(weight, bias=0.0):
    layer = nn.Linear(1, 1)
    layer.load_state_dict({"weight": torch.tensor([[weight]]), "bias": torch.tensor([bias])})
    return layer


def test_the_scores_of_a_worked_example():
    result = evaluate((LOGITS, LABELS), classes=["a", "b", "c", "absent"])
    assert result.confusion.matrix == [[2, 1, 0, 0], [1, 1, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0]]
    expected = {"accuracy": 1 / 2, "loss": LOSS, "macro_f1": (2 / 3 + 2 / 5 + 0) / 3}
    expected |= {"precision/b": 1 / 3, "recall/b": 1 / 2, "precision/c": 0, "support/a": 3}
    assert {name: result.scores[name] for name in expected} == pytest.approx(expected)
    assert [each.index for each in result.mistakes] == [2, 4, 5]


class Rows:
    def __len__(self):
        return len(LABELS)

    def __getitem__(self, i):
        return LOGITS[i].numpy(), int(LABELS[i])


@pytest.mark.parametrize(
    "data",
    [
        (LOGITS, LABELS),
        [LOGITS.double().numpy(), LABELS.double().numpy()],
        (LOGITS.tolist(), LABELS.tolist()),
        (list(LOGITS), LABELS.tolist()),
        (LOGITS, functional.one_hot(LABELS, 4)),
        list(zip(LOGITS, LABELS, strict=True)),
        [(LOGITS[:2], LABELS[:2]), (LOGITS[2:], LABELS[2:])],
        Rows(),
        DataLoader(TensorDataset(LOGITS, LABELS), batch_size=5, shuffle=True),
    ],
)
def test_data_in_any_usual_form_scores_the_same(data):
    model = nn.Linear(4, 4, bias=False)
    nn.init.eye_(model.weight)
    result = evaluate(data, model, task="multiclass")
    assert (result.examples, result.scores[result.main]) == (6, 0.5)
    assert result.scores["loss"] == pytest.approx(LOSS)


def test_a_pair_of_lists_is_data_and_labels_for_any_framework():
    texts, labels = ["a", "bb"], [0, 1]
    result = of_function(lambda rows: [len(row) - 1 for row in rows], (texts, labels))
    assert (result.examples, result.scores["accuracy"]) == (2, 1)


def test_a_loaded_function_may_take_several_inputs_or_rows_of_any_length():
    batches = [({"a": LOGITS.numpy()[:, :1], "b": LOGITS.numpy()[:, 1:3]}, LABELS.numpy())]
    assert of_function(lambda x: numpy.hstack([x["a"], x["b"]]), batches).scores["accuracy"] == 0.5
    ragged = [[7], [7, 7], [7]], [0, 1, 1]
    assert of_function(lambda x: [len(row) - 1 for row in x], ragged).scores["accuracy"] == 2 / 3


def test_the_fingerprint_is_of_the_data_and_not_of_its_batches():
    def taken(labels, size):
        return evaluate((LOGITS, labels), batch_size=size, task="multiclass").data_fingerprint

    assert taken(LABELS, 1) == taken(LABELS, 4) != taken(LABELS.flip(0), 4)
    own_targets = [evaluate((x, x)).data_fingerprint for x in (EMBEDDINGS, EMBEDDINGS + 1)]
    assert len(set(own_targets)) == 2


@pytest.mark.parametrize(
    "labels", [ANSWERS, ANSWERS.float()[:, None], ANSWERS > 0, 2 * ANSWERS - 1]
)
@pytest.mark.parametrize("head", [nn.Identity(), nn.Sigmoid(), nn.Flatten(0)], ids=str)
def test_a_perfect_binary_classifier_is_perfect_in_every_form(head, labels, capsys):
    result = evaluate((2.0 * ANSWERS[:, None] - 1, labels), nn.Sequential(linear(3.0), head))
    expected = dict.fromkeys(["accuracy", "f1", "roc_auc", "average_precision"], 1)
    expected["loss"] = math.log(1 + math.exp(-3))
    assert {name: result.scores[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert (result.task, result.main) == ("binary", "accuracy")
    assert_names(capsys.readouterr().err, "binary")


def test_the_last_layer_tells_small_logits_from_unsure_probabilities():
    data = 2.0 * ANSWERS[:, None] - 1, torch.ones(40).index_fill(0, torch.arange(0, 40, 4), 0)
    # Both give 0.45 and 0.55. As logits, both of those say yes.
    assert evaluate(data, linear(0.05, 0.5)).scores["accuracy"] == 0.75
    assert evaluate(data, nn.Sequential(linear(0.2), nn.Sigmoid())).scores["recall/0"] == 1


@pytest.mark.parametrize(
    "model",
    [Function(lambda x: 0.45 + 0.1 * x), linear(1.0, 0.02)],
    ids=["no known last layer", "fitted by squared error"],
)
def test_outputs_that_may_be_logits_or_probabilities_are_refused_until_that_is_said(model):
    data = ANSWERS[:, None].float(), ANSWERS
    with refused(UsageError, "probabilities="):
        evaluate(data, model)
    told = [evaluate(data, model, probabilities=each).scores["accuracy"] for each in (True, False)]
    assert told == [1, 0.5]


def test_other_frameworks_may_give_probabilities_or_labels():
    data = LOGITS.numpy(), LABELS.numpy()
    chances = of_function(lambda rows: torch.tensor(rows).softmax(1).numpy(), data).scores
    assert chances["loss"] == pytest.approx(LOSS)
    labels = of_function(lambda rows: rows.argmax(1), data).scores
    assert (labels["accuracy"], "loss" in labels) == (0.5, False)


def test_whole_prices_are_a_regression_also_where_the_predictions_are_whole():
    prices = numpy.arange(40) * 250 + 990
    result = of_function(lambda rows: rows[:, 0] + 2, (prices[:, None], prices))
    assert (result.task, result.scores) == ("regression", {"loss": 4, "mae": 2})


def test_a_recipes_loss_settles_what_the_numbers_do_not():
    data = ANSWERS[:, None].float(), ANSWERS[:, None].float()
    assert evaluate(data, recipe={"loss": functional.mse_loss}).task == "regression"
    assert evaluate(data, recipe={"loss": nn.BCELoss()}).scores["accuracy"] == 1
    one_hot = LOGITS, functional.one_hot(LABELS, 4).float()
    assert evaluate(one_hot, recipe={"loss": nn.BCEWithLogitsLoss()}).task == "multilabel"
    assert (
        evaluate(one_hot, recipe={"loss": nn.BCEWithLogitsLoss(), "task": "multiclass"}).main
        == "accuracy"
    )


EMBEDDINGS = torch.randn(40, 16, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "data",
    [
        (EMBEDDINGS, ANSWERS),
        (EMBEDDINGS[:, :3], 1000 + ANSWERS),
        (EMBEDDINGS, EMBEDDINGS.softmax(1)),
    ],
    ids=["embeddings", "quantiles of prices", "soft labels"],
)
def test_outputs_that_are_no_class_scores_get_no_class_metrics(data, monkeypatch):
    with refused(UsageError, "metrics="):
        evaluate(data)
    monkeypatch.setattr(
        evaluation.user_code, "resolve", lambda _: lambda o, t: {"n": len(t), "z": 0}
    )
    result = evaluate(data, metrics="m:f")
    assert (result.task, result.main, result.scores) == ("custom", "n", {"n": 40, "z": 0})


Named = collections.namedtuple("Named", "aux logits")


@pytest.mark.parametrize(
    ("forward", "options"),
    [
        (lambda x: (x.repeat(1, 3), x[:, :3]), {}),
        (lambda x: {"hidden": -x[:, :3], "logits": x[:, :3], "nothing": None}, {}),
        (lambda x: Named(-x[:, :3], x[:, :3]), {}),
        (lambda x: (-x[:, :3], x[:, :3]), {"output": 1}),
        (lambda x: {"logits": -x[:, :3], "second": x[:, :3]}, {"output": "second"}),
    ],
)
def test_of_several_outputs_the_right_one_is_scored(forward, options):
    assert evaluate((LOGITS, LABELS), Function(forward), **options).scores["accuracy"] == 0.5


def test_a_recipes_loss_gets_all_outputs_as_it_does_in_training():
    def loss(outputs, targets):
        _, logits, penalty = outputs
        return functional.cross_entropy(logits, targets) + penalty

    model = Function(lambda x: (x.repeat(1, 3), x, torch.tensor(2.0)))
    result = evaluate((LOGITS, LABELS), model, {"loss": loss}, classes=list("abcd"))
    assert result.scores["loss"] == pytest.approx(LOSS + 2)


def test_another_frameworks_outputs_are_told_apart_too():
    data = LOGITS.numpy(), LABELS.numpy()
    result = of_function(lambda rows: [numpy.tile(rows, 2), rows[:, :3]], data, batch_size=2)
    assert result.scores["accuracy"] == 0.5


def with_classes(names):
    data = TensorDataset(LOGITS, LABELS)
    data.classes = names
    return DataLoader(Subset(data, range(6)), batch_size=3)


def test_class_names_come_from_the_data():
    result = evaluate(with_classes(["w", "x", "y", "z"]))
    assert (result.classes, result.scores["recall/x"]) == (["w", "x", "y", "z"], 0.5)


def test_data_that_is_cut_down_to_some_classes_does_not_name_them():
    data = TensorDataset(LOGITS[:, :2], LABELS)
    data.classes, data.targets = ["x", "y", "z"], LABELS
    result = evaluate(Subset(data, range(5)))
    assert (result.classes, result.scores["accuracy"]) == ([], 0.6)


def test_own_metrics_join_the_scores_and_nan_stays_out():
    recipe = {"metrics": lambda o, t: {"n": len(t), "odd": math.nan}}
    result = evaluate(Rows(), recipe=recipe, score="n")
    assert result.scores[result.main] == 6
    assert (result.left_out, "odd" in result.scores) == (["odd"], False)


TWICE = Function(lambda x: (x[:, :3], -x[:, :3]))


@pytest.mark.parametrize(
    ("data", "options", "kind", "facts"),
    [
        ((LOGITS, LABELS + 2), {}, UsageError, [2, 4, 0, 3]),
        ((LOGITS, LABELS + 2), {"recipe": {}}, UsageError, [2, 4, 0, 3]),
        ((LOGITS, LABELS), {"classes": ["a"]}, UsageError, ["classes", 4, 1]),
        (
            with_classes(list("wxyz")),
            {"classes": list("xwyz")},
            UsageError,
            ["'w', 'x'", "'x', 'w'"],
        ),
        ((LOGITS, LABELS), {"score": "acuracy", "recipe": {}}, UsageError, [suggests("accuracy")]),
        ((LOGITS, LABELS), {"task": "multilabel"}, UsageError, ["multilabel", "[6, 4]"]),
        ((LOGITS, LABELS), {"task": "custom"}, UsageError, ["metrics="]),
        (
            (LOGITS * 9, LABELS),
            {"probabilities": True, "recipe": {}},
            UsageError,
            ["probabilities", 9],
        ),
        ((LOGITS, LABELS), {"model": TWICE}, UsageError, ["output=", "[6, 3]"]),
        ((LOGITS, LABELS), {"model": TWICE, "output": 2}, UsageError, ["output", 2]),
        ((EMBEDDINGS[:, :1], ANSWERS + 1), {}, UsageError, [1, 2, "task="]),
        ((LOGITS * math.nan, LABELS), {}, Error, ["NaN"]),
        ((LOGITS[:0], LABELS[:0]), {}, UsageError, ["data", EMPTY]),
        ((LOGITS, LABELS[:5]), {}, UsageError, [6, 5]),
        (3, {}, UsageError, ["int", "Dataset", "DataLoader"]),
    ],
)
def test_what_cannot_be_scored_says_why(data, options, kind, facts):
    with refused(kind, *facts):
        evaluate(data, **options)


def test_the_hashes_that_checkpoints_store_never_change():
    # The first 8 bytes, little-endian, of `printf abc | sha256sum` and of that of 1.0 as a float32.
    expected = [bytes.fromhex(text) for text in ("ba7816bf8f01cfea", "e00e5eb9444182f3")]
    found = [example_hashes.hash_contents([b"abc"]), example_hashes.hash_rows(numpy.ones((1, 1)))]
    assert [each.tobytes() for each in found] == expected


def test_predicted_labels_of_three_classes_are_multiclass_though_the_data_has_two():
    labels = numpy.array([0, 1, 1])
    reading = read_task(labels, labels, Evidence(classes=3))
    assert (reading.task, reading.width) == ("multiclass", 3)
