"""Scores a new model and the current one on the same examples, each through its own preparation."""

import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy

from kfp_trainjob.contract.catalog import DATA_PARAMETERS, RECIPES
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.models.options import EvaluateOptions
from kfp_trainjob.contract.models.requests import CompareRequest
from kfp_trainjob.contract.models.results import ComparisonResult
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.trainer import models
from kfp_trainjob.trainer.data.arrays import Array
from kfp_trainjob.trainer.evaluation import evaluate, leakage, predictions
from kfp_trainjob.trainer.evaluation.predictions import Predictions
from kfp_trainjob.trainer.models.base import LoadedModel
from kfp_trainjob.trainer.runtime import user_code

_MAX_LOCATIONS = 3


def compare(model: LoadedModel, request: CompareRequest, scratch: Path) -> ComparisonResult:
    options = request.options
    new = predictions.predict_test_data(model, options)
    own_options = replace(request.champion.options, batch_size=options.batch_size)
    export, code = Committed.open(own_options.checkpoint), request.champion.bundle
    with (
        models.open_model(export, own_options, scratch / "rival", code) as rival,
        user_code.importable(code),
    ):
        trained_on = rival.trained_on_hashes(uses_recipe_data=not options.data)
        current = _on_own_data(rival, own_options, new, options, trained_on)
    if current is None:
        current = _on_new_data(rival, own_options, new, options)

    has_moved = evaluate.moved(new, options) | evaluate.moved(new, options, trained_on)
    if not numpy.array_equal(current.examples, new.examples):
        still_in_training = numpy.isin(
            new.examples, model.trained_on_hashes(uses_recipe_data=False)
        )
        has_moved |= numpy.isin(current.examples, trained_on) & ~still_in_training
    kept = leakage.keep_mask(has_moved, "test")
    new, current = new.only(kept), current.only(kept)
    challenger = evaluate.score(new, options)
    champion = _champion(
        current, new, challenger, replace(options, probabilities=own_options.probabilities)
    )
    return ComparisonResult(
        challenger=challenger.scored.scores, champion=champion, examples=len(new.rows)
    )


def _on_own_data(
    rival: LoadedModel,
    own: EvaluateOptions,
    new: Predictions,
    options: EvaluateOptions,
    trained_on: Array,
) -> Predictions | None:
    """Return None where the evidence is that the new data is prepared just as its own was."""
    if rival.record.recipe in RECIPES and new.sources is not None and not own.data:
        theirs = new.model.record.params
        accepted = RECIPES[rival.record.recipe].parameters
        shared = {"encoding": ""} if "encoding" in accepted else {}  # Recorded only when set.
        shared |= {name: theirs[name] for name in DATA_PARAMETERS if name in theirs}
        rival.prepare()
        data = rival.recipe_test_data(shared)
        if hasattr(data, "select"):
            return predictions.predict(rival, data.select(new.sources), own)
    failure = "Its own data code gives other examples, or other targets for them."
    for located in _locations(rival, own, new.model, options):
        moved = replace(own, data_args=located) if own.data and located else own
        try:
            current = predictions.predict_test_data(rival, moved, located)
        except Exception as error:  # Its data code can raise anything, as when a file has gone.
            failure = f"Its own data code fails: {getattr(error, 'message', repr(error))}"
            continue
        if _have_same_targets(current, new):
            return current
        known = numpy.isin(new.pairs, current.pairs) | numpy.isin(new.inputs, trained_on)
        if 2 * known.sum() >= min(len(new.rows), len(current.rows)):
            return None
    raise UsageError(failure)


def _locations(
    rival: LoadedModel, own: EvaluateOptions, model: LoadedModel, options: EvaluateOptions
) -> Iterator[dict[str, Any]]:
    """Yield its data's own arguments, and then those with the paths that the new data has.

    The fewest paths come first, since one of them may name a vocabulary or a scaler.
    """
    old = (own.data_args or {}) if own.data else rival.record.params
    new = (options.data_args or {}) if own.data else model.record.params
    changed = [key for key in new if new[key] != old.get(key, new[key]) and _is_location(new[key])]
    for size in range(len(changed := changed[:_MAX_LOCATIONS]) + 1):
        for keys in itertools.combinations(changed, size):
            yield {**old, **{key: new[key] for key in keys}} if keys else {}


def _is_location(value: Any) -> bool:
    return isinstance(value, str) and ("://" in value or os.path.exists(value))


def _have_same_targets(current: Predictions, new: Predictions) -> bool:
    old, now = (each.model.as_array(each.targets) for each in (current, new))
    if len(old) != len(now):
        return False
    if current.sources is not None and new.sources is not None:
        return bool(numpy.array_equal(current.sources, new.sources))
    if current.classes and new.classes and current.classes != new.classes:
        if old.size != len(old) or now.size != len(now):
            return False
        old, now = (numpy.array(m.classes)[t.astype(int)] for m, t in ((current, old), (new, now)))
    return bool(numpy.array_equal(old.ravel(), now.ravel()))


def _on_new_data(
    rival: LoadedModel, own: EvaluateOptions, new: Predictions, options: EvaluateOptions
) -> Predictions:
    new.model.prepare()
    named = replace(own, classes=new.classes)  # So that it is refused if its classes are others.
    current = predictions.predict(rival, new.model.test_data(options), named, reader=new.model)
    if not numpy.array_equal(current.inputs, new.inputs):
        raise UsageError("The test data gives other examples, or another order, at each read.")
    return current


def _champion(
    current: Predictions,
    new: Predictions,
    challenger: evaluate.Result,
    options: EvaluateOptions,
) -> dict[str, float]:
    """Return those of its scores that mean what the new model's do."""
    if evaluate.has_nan(current):
        return dict.fromkeys(challenger.scored.scores, math.nan)
    task = challenger.detected.task
    old, now = (each.model.as_array(each.targets) for each in (current, new))
    if task in ("custom", "regression") and not numpy.array_equal(old.ravel(), now.ravel()):
        raise UsageError("Its targets differ from the new model's, as with another tokenizer.")
    alone = evaluate.score(current, replace(options, task=task, metrics=None))
    is_alike = (alone.detected == challenger.detected or task == "custom") and current.classes in (
        new.classes,
        [],
    )
    if (
        is_alike
        and current.output.shape == new.output.shape
        and type(current.model) is type(new.model)
    ):
        settled = replace(options, task=task, probabilities=_is_probabilities(alone))
        return evaluate.score(current, settled, new.model).scored.scores
    # The new model's loss and metrics would misread outputs of another form.
    unfit = {*challenger.own, *alone.own}
    unfit |= {"loss"} if challenger.has_recipe_loss or alone.has_recipe_loss else set()
    return {name: value for name, value in alone.scored.scores.items() if name not in unfit}


def _is_probabilities(result: evaluate.Result) -> bool | None:
    return {"probabilities": True, "logits": False}.get(result.detected.form.value)
