"""A user's pipelines around the recipe in rings.py."""

from typing import NamedTuple

from kfp import dsl

from kfp_trainjob.components import evaluate, export, promote, retrain, train

RINGS = {"code": "rings.py", "recipe": "rings:recipe"}
Promoted = NamedTuple("Outputs", [("checkpoint", str), ("model", str), ("scores", dict)])  # noqa: UP014
Night = NamedTuple("Outputs", [("promoted", bool), ("model", str)])  # noqa: UP014


def _promote(checkpoint, formats):
    data = {"data": "rings:points", "data_args": {"size": 120, "seed": 4}}
    scores = evaluate(checkpoint=checkpoint, score="macro_f1", **data).outputs["scores"]
    exported = export(checkpoint=checkpoint, formats=formats).outputs
    rule = {"at_least": 0, "beat_current": False, "scored_on": "120 points"}
    promote(model=exported["model"], scores=scores, **rule)
    return exported["model_uri"], scores


@dsl.pipeline
def promoted(formats: list, epochs: int = 3, nodes: int = 1, start: str = "") -> Promoted:
    trained = train(**RINGS, params={"epochs": epochs}, num_nodes=nodes, warm_start=start).outputs
    return Promoted(trained["checkpoint_uri"], *_promote(trained["checkpoint"], formats))


@dsl.pipeline
def promoted_save(save: str) -> str:
    return _promote(save, ["safetensors"])[0]


@dsl.pipeline
def preempted() -> str:
    params = {"preempt_at": 7, "keep_best": False}
    return train(**RINGS, params=params, max_restarts=0).outputs["checkpoint_uri"]


@dsl.pipeline
def nightly(data: str, at_most: float, keep: int = 3) -> Night:
    night = retrain(
        data=data,
        train={**RINGS, "params": {"epochs": 1}},
        export={"formats": ["safetensors"]},
        promote={"metric": "loss", "at_most": at_most, "beat_current": True},
        force=True,
        keep=keep,
    )
    return Night(night.promoted, night.model_uri)
