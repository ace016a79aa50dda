"""What `reproduce` takes for a result, and what for a log."""

import json

import numpy
import pytest
import torch

from helpers import commit_folder
from kfp_trainjob.contract import checkpoint_manifest
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.trainer.checkpoint import compare_weights
from messages import assert_names

ONES = torch.ones(3)


def compare(folder, name, first, second):
    both = []
    for number, content in enumerate([first, second]):
        (path := folder / f"out{number}" / name).parent.mkdir(parents=True)
        torch.save({"w": ONES}, folder / f"out{number}" / "same.pt")
        if name.endswith(".pt"):
            torch.save(content, path)
        elif content is not None:
            path.write_text(json.dumps(content))
        both.append(Committed.open(commit_folder(folder / f"out{number}", folder / str(number))))
    return compare_weights.compare(
        *(checkpoint_manifest.results(each.manifest) for each in both), *both
    )


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("model.joblib", 1, 2),
        ("labels.pkl", 1, 2),
        ("vocab.txt", 1, None),
        ("logs/model.joblib", 1, 2),
        ("catalog.csv", 1, 2),
        ("log_reg.json", {"slope": 1}, {"slope": 2}),
        ("metrics.json", {"time": 1, "lifetime": 1}, {"time": 2, "lifetime": 2}),
        ("a.pt", {"w": ONES}, {"w": ONES * 2}),
        ("a.pt", {"w": ONES, "more": [ONES]}, {"w": ONES, "more": [ONES * 2]}),
        ("a.pt", {"w": ONES, "threshold": 0.5}, {"w": ONES, "threshold": 0.6}),
        ("a.pt", {"w": ONES, "mean": numpy.zeros(2)}, {"w": ONES, "mean": numpy.ones(2)}),
        ("lightning_logs/version_0/a.pt", {"w": ONES}, {"w": ONES.double()}),
    ],
)
def test_a_result_that_differs_is_named(name, first, second, tmp_path):
    outcome = compare(tmp_path, name, first, second)
    assert_names(outcome.gap, name)
    assert outcome.logs == []


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("train.log", 1, 2),
        ("train_log.txt", 1, None),
        ("logs/epochs.csv", 1, 2),
        ("runs/events.out.tfevents.17.host", 1, None),
        ("training_args.bin", 1, 2),
        ("run.json", {"loss": 1, "startedAt": 1}, {"loss": 1, "startedAt": 2}),
        ("a.pt", {"w": ONES, "time": 1, "out": "/a"}, {"w": ONES, "time": 2, "out": "/b"}),
    ],
)
def test_a_log_that_differs_is_only_listed(name, first, second, tmp_path):
    assert compare(tmp_path, name, first, second) == compare_weights.Comparison("", [name])
