import math
from unittest.mock import Mock

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from kfp_trainjob import Error
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer import Recipe, evaluation, scores
from kfp_trainjob.trainer.families.torch import Module
from messages import EMPTY, refused, suggests

LABELS = torch.tensor([0, 0, 0, 1, 1, 2])
LOGITS = nn.functional.one_hot(torch.tensor([0, 0, 1, 1, 0, 1]), 4).float()


def test_the_figures_of_a_worked_example():
    scored = scores.standard(LOGITS.numpy(), LABELS.numpy(), ["a", "b", "c", "absent"])
    assert scored.confusion["matrix"] == [[2, 1, 0, 0], [1, 1, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0]]
    expected = {
        "accuracy": 1 / 2,
        "loss": math.log(math.e + 3) - 1 / 2,
        "macro_f1": (2 / 3 + 2 / 5 + 0) / 3,
        "precision/b": 1 / 3,
        "recall/b": 1 / 2,
        "precision/c": 0,
        "support/a": 3,
    }
    assert {name: scored.scores[name] for name in expected} == pytest.approx(expected)


def test_one_logit_is_a_binary_classifier_and_real_targets_are_a_regression():
    outputs = numpy.array([[2.0], [-1.0]])
    assert scores.standard(outputs, numpy.array([1, 1]), []).scores["accuracy"] == 0.5
    assert scores.standard(outputs, numpy.array([1.0, 2.0]), []).scores == {"loss": 5, "mae": 2}


def test_whole_float_labels_are_classes_and_float64_inputs_fit_the_model():
    assert scores.standard(LOGITS.numpy(), LABELS.double().numpy(), []).scores["accuracy"] == 0.5
    assert module(nn.Linear(4, 2)).predict(LOGITS.double()).dtype == torch.float32


def test_other_frameworks_may_give_probabilities_or_labels():
    chances = LOGITS.softmax(1).numpy()
    scored = scores.standard(chances, LABELS.numpy(), [], logits=False).scores
    assert scored["loss"] == pytest.approx(math.log(math.e + 3) - 1 / 2)
    labels = scores.standard(chances.argmax(1), LABELS.numpy(), [], logits=False).scores
    assert (labels["accuracy"], "loss" in labels) == (0.5, False)


def test_a_thousand_classes_keep_the_scores_small():
    scored = scores.standard(numpy.eye(1000), numpy.arange(1000), [])
    assert (sorted(scored.scores), scored.confusion) == (["accuracy", "loss", "macro_f1"], None)


def module(model, recipe=None):
    return Module({}, Mock(reference={}), "", None, model, recipe)


def evaluate(data, metrics=None, **options):
    recipe = Recipe(model=nn.Identity, train_data=list, test_data=lambda: data, metrics=metrics)
    return evaluation.evaluate(
        module(nn.Identity(), recipe),
        {"batch_size": 4, **options},
    )


class Rows:
    def __len__(self):
        return len(LABELS)

    def __getitem__(self, i):
        return LOGITS[i].numpy(), int(LABELS[i])


@pytest.mark.parametrize(
    "data",
    [
        (LOGITS, LABELS),
        (LOGITS.numpy(), LABELS.numpy()),
        Rows(),
        DataLoader(TensorDataset(LOGITS, LABELS), batch_size=5),
    ],
)
def test_data_in_any_usual_form_scores_the_same(data):
    result = evaluate(data)
    assert result["scores"][result["main"]] == 0.5
    assert result["scores"]["loss"] == pytest.approx(math.log(math.e + 3) - 1 / 2)


def test_own_metrics_join_the_scores_and_nan_stays_out():
    result = evaluate(Rows(), lambda o, t: {"n": len(t), "odd": math.nan}, score="n")
    assert result["scores"][result["main"]] == 6
    assert "odd" not in result["scores"]


@pytest.mark.parametrize(
    ("data", "options", "kind", "facts"),
    [
        ((LOGITS, LABELS + 2), {}, UsageError, [2, 4, 0, 3]),
        ((LOGITS, LABELS), {"classes": ["a"]}, UsageError, ["classes", 4, 1]),
        ((LOGITS, LABELS), {"score": "acuracy"}, UsageError, [suggests("accuracy")]),
        ((LOGITS * math.nan, LABELS), {}, Error, ["accuracy", "NaN"]),
        ((LOGITS[:0], LABELS[:0]), {}, UsageError, ["data", EMPTY]),
        (3, {}, UsageError, ["int", "Dataset", "DataLoader"]),
    ],
)
def test_what_cannot_be_scored_says_why(data, options, kind, facts):
    with refused(kind, *facts):
        evaluate(data, **options)
