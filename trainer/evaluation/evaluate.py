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
class ScoredModel:
    detected: DetectedTask
    scored: scores.Scored
    user_metrics: list[str]  # The names of the user's metrics.
    has_recipe_loss: bool


def evaluate(model: LoadedModel, options: EvaluateOptions) -> EvaluationResult:
    unfiltered = predictions.predict_test_data(model, options)
    predicted = unfiltered.only(leakage.keep_mask(moved_from_training(unfiltered, options), "test"))
    if has_nan(predicted):
        raise Error(
            "The model has no score: its outputs hold NaN.",
            fix="Check whether its training diverged, and whether the data holds NaN.",
        )
    result = score(predicted, options)
    values, detected = result.scored.scores, result.detected
    main = options.score or scores.main_score(detected, result.user_metrics, values)
    if main is None:
        raise UsageError(
            "The task is custom, and there is nothing to score the model by.",
            fix="Pass metrics=, a function of (outputs, targets).",
        )
    if main not in values:
        overall = [name for name in values if "/" not in name]
        raise UsageError(f"There is no score {main!r}. {detected}", fix=choices(main, overall))
    if not math.isfinite(values[main]):
        raise Error(
            f"The model has no score: its {main} is {values[main]}.",
            fix="Check whether its training diverged.",
        )
    description = str(detected)
    if len(output_selection.by_key(predicted.outputs)) > 1:
        description += f" Output {predicted.key!r} is scored."
    logger.info(description)
    finite = {name: value for name, value in values.items() if math.isfinite(value)}
    _log_scores(values, finite, len(predicted.rows))
    origin = model.origin.reference
    return EvaluationResult(
        scores=finite,
        main=main,
        task=detected.task,
        form=detected.form.value,
        output=predicted.key,
        description=description,
        left_out=[name for name in values if name not in finite],
        examples=len(predicted.rows),
        moved=len(unfiltered.rows) - len(predicted.rows),
        data_fingerprint=predicted.fingerprint,
        classes=predicted.classes,
        source=ScoredWeights(uri=origin.uri, digest=origin.digest, weights=model.weights),
        confusion=result.scored.confusion,
        mistakes=predicted.mistakes.worst(detected, result.scored.classes, predicted.rows),
    )


def _log_scores(values: dict[str, float], finite: dict[str, float], examples: int) -> None:
    left_out = [name for name in values if name not in finite]
    for name in left_out[:_MAX_NAMED]:
        logger.info(f"{name} is {values[name]}, which KFP cannot carry, so it is left out.")
    if rest := len(left_out[_MAX_NAMED:]):
        logger.info(f"So are {count(rest, 'other score')}.")
    overall = [name for name in finite if "/" not in name]
    shown = scores.format_overall({name: finite[name] for name in overall[:_MAX_NAMED]})
    logger.info(f"Evaluated {count(examples, 'example')}: {shown}")


def moved_from_training(
    predicted: Predictions, options: EvaluateOptions, trained_on: Array | None = None
) -> Array:
    """Return a mask of the examples that were once trained on, but are not training data now.

    An example that is still in both splits is a duplicate in the data, and has not moved.
    `trained_on` holds another model's hashes, to be used in place of this model's.
    """
    if trained_on is None:
        trained_on = predicted.model.trained_on_hashes(uses_recipe_data=not options.data)
    seen: Array = numpy.isin(predicted.examples, trained_on)
    if not seen.any():  # Reading the training data again is slow.
        return seen
    return seen & ~numpy.isin(predicted.examples, predicted.model.current_training_hashes)


def score(
    predicted: Predictions, options: EvaluateOptions, scorer: LoadedModel | None = None
) -> ScoredModel:
    """Score the predictions, with the recipe's loss and metrics of `scorer` if given."""
    model, scorer = predicted.model, scorer or predicted.model
    output, targets = predicted.output, predicted.targets
    arrays = model.as_array(output), scorer.as_array(targets)
    metrics = user_code.resolve(options.metrics) if options.metrics else scorer.recipe_metrics()
    given = options.task or scorer.recipe_task()

    def detect(kind: task.LossKind | None) -> DetectedTask:
        evidence = Evidence(
            task=given,
            probabilities=options.probabilities,
            classes=len(predicted.classes),
            loss=kind,
            outputs_probabilities=lambda: model.outputs_probabilities(
                predicted.first_batch, predicted.key
            ),
            has_user_scores=bool(metrics) or scorer.has_recipe_loss,
        )
        return task.detect(*arrays, evidence)

    try:
        loss, kind = scorer.recipe_loss(predicted.outputs, output, targets)
    except IndexError:  # A label beyond the outputs, which task detection explains better.
        detect(task.LossKind.CLASSES)
        raise
    # Another model's loss says nothing about what these outputs are.
    detected = detect(kind if scorer is model else None)
    scored = scores.built_in(detected, *arrays, predicted.classes)
    classes = len(scored.classes or predicted.classes)
    user_scores = scores.user_defined(metrics, output, targets, classes) if metrics else {}
    scored.scores |= ({} if loss is None else {"loss": loss}) | user_scores
    return ScoredModel(detected, scored, list(user_scores), loss is not None)


def has_nan(predicted: Predictions) -> bool:
    values = predicted.model.as_array(predicted.output)
    return values.dtype.kind == "f" and bool(numpy.isnan(values).any())
