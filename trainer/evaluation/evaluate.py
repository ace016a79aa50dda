"""Scores a model on held-out data."""

import math
from dataclasses import dataclass

import numpy

from kfp_trainjob.contract.errors import Error, UsageError, choices
from kfp_trainjob.contract.models.options import EvaluateOptions
from kfp_trainjob.contract.models.results import EvaluationResult, ScoredWeights
from kfp_trainjob.contract.util.formatting import count
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.trainer.data.arrays import Array
from kfp_trainjob.trainer.evaluation import leakage, output_selection, predictions, scores, task
from kfp_trainjob.trainer.evaluation.predictions import Predictions
from kfp_trainjob.trainer.evaluation.task import DetectedTask, Evidence
from kfp_trainjob.trainer.models.base import LoadedModel
from kfp_trainjob.trainer.runtime import user_code

_MAX_NAMED = 100


@dataclass(frozen=True)
class Result:
    detected: DetectedTask
    scored: scores.Scored
    own: list[str]  # The names of the user's metrics.
    has_recipe_loss: bool


def evaluate(model: LoadedModel, options: EvaluateOptions) -> EvaluationResult:
    everything = predictions.predict_test_data(model, options)
    made = everything.only(leakage.keep_mask(moved(everything, options), "test"))
    if has_nan(made):
        raise Error(
            "The model has no score: its outputs hold NaN.",
            fix="Check whether its training diverged, and whether the data holds NaN.",
        )
    result = score(made, options)
    score_values, detected = result.scored.scores, result.detected
    main = options.score or scores.main_score(detected, result.own, score_values)
    if main is None:
        raise UsageError(
            "The task is custom, and there is nothing to score the model by.",
            fix="Pass metrics=, a function of (outputs, targets).",
        )
    if main not in score_values:
        general = [name for name in score_values if "/" not in name]
        raise UsageError(f"There is no score {main!r}. {detected}", fix=choices(main, general))
    if not math.isfinite(score_values[main]):
        raise Error(
            f"The model has no score: its {main} is {score_values[main]}.",
            fix="Check whether its training diverged.",
        )
    several = len(output_selection.by_key(made.outputs)) > 1
    task_line = f"{detected} Output {made.key!r} is scored." if several else str(detected)
    logger.info(task_line)
    left_out = [name for name, value in score_values.items() if not math.isfinite(value)]
    for name in left_out[:_MAX_NAMED]:
        logger.info(f"{name} is {score_values[name]}, which KFP cannot carry, so it is left out.")
    if left_out[_MAX_NAMED:]:
        logger.info(f"So are {count(len(left_out) - _MAX_NAMED, 'other score')}.")
    score_values = {name: value for name, value in score_values.items() if math.isfinite(value)}
    general = [name for name in score_values if "/" not in name]
    shown = {name: score_values[name] for name in general[:_MAX_NAMED]}
    logger.info(f"Evaluated {count(len(made.rows), 'example')}: {scores.format_overall(shown)}")
    origin = model.origin.reference
    return EvaluationResult(
        scores=score_values,
        main=main,
        task=detected.task,
        form=detected.form.value,
        output=made.key,
        description=task_line,
        left_out=left_out,
        examples=len(made.rows),
        moved=len(everything.rows) - len(made.rows),
        data_fingerprint=made.fingerprint,
        classes=made.classes,
        source=ScoredWeights(uri=origin.uri, digest=origin.digest, weights=model.weights),
        confusion=result.scored.confusion,
        mistakes=made.mistakes.worst(detected, result.scored.classes, made.rows),
    )


def moved(made: Predictions, options: EvaluateOptions, trained_on: Array | None = None) -> Array:
    """Say which examples were once trained on, and are no longer in the model's training data.

    An example that is still in both is the split's own duplicate, and has not moved.
    `trained_on` is the record of another model, to be used in place of this one's.
    """
    if trained_on is None:
        trained_on = made.model.trained_on_hashes(uses_recipe_data=not options.data)
    seen: Array = numpy.isin(made.examples, trained_on)
    return (
        seen & ~numpy.isin(made.examples, made.model.current_training_hashes)
        if seen.any()
        else seen
    )


def score(made: Predictions, options: EvaluateOptions, judge: LoadedModel | None = None) -> Result:
    """`judge` is the model whose recipe's loss and metrics count, if that is another one."""
    model, judge = made.model, judge or made.model
    arrays = model.as_array(made.output), judge.as_array(made.targets)
    metrics = user_code.resolve(options.metrics) if options.metrics else judge.recipe_metrics()
    given = options.task or judge.recipe_task()

    def read(kind: task.LossKind | None) -> DetectedTask:
        evidence = Evidence(
            task=given,
            probabilities=options.probabilities,
            classes=len(made.classes),
            loss=kind,
            outputs_probabilities=lambda: model.outputs_probabilities(made.first_batch, made.key),
            has_user_scores=bool(metrics) or judge.has_recipe_loss,
        )
        return task.detect(*arrays, evidence)

    try:
        loss, kind = judge.recipe_loss(made.outputs, made.output, made.targets)
    except IndexError:  # A label beyond the outputs, which the reading explains better.
        read(task.LossKind.CLASSES)
        raise
    # Another model's loss says nothing about what these outputs are.
    detected = read(kind if judge is model else None)
    scored = scores.built_in(detected, *arrays, made.classes)
    classes = len(scored.classes or made.classes)
    own = scores.user_defined(metrics, made.output, made.targets, classes) if metrics else {}
    scored.scores |= ({} if loss is None else {"loss": loss}) | own
    return Result(detected, scored, list(own), loss is not None)


def has_nan(made: Predictions) -> bool:
    values = made.model.as_array(made.output)
    return values.dtype.kind == "f" and bool(numpy.isnan(values).any())
