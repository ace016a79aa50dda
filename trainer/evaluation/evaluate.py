"""Scores a model on held-out data."""

import math
from dataclasses import dataclass

import numpy

from kfp_trainjob.contract.errors import Error, UsageError, choices
from kfp_trainjob.contract.models.options import EvaluateOptions
from kfp_trainjob.contract.models.results import EvaluationResult, ScoredWeights
from kfp_trainjob.contract.util.formatting import count
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.trainer.evaluation import leakage, output_selection, predictions, scores, task
from kfp_trainjob.trainer.evaluation.predictions import Predictions
from kfp_trainjob.trainer.evaluation.task import DetectedTask, Evidence
from kfp_trainjob.trainer.models.base import Array, LoadedModel
from kfp_trainjob.trainer.runtime import user_code

_MAX_NAMED = 100


@dataclass(frozen=True)
class Result:
    reading: DetectedTask
    scored: scores.Scored
    own: list[str]  # The names of the user's metrics.
    has_own_loss: bool


def evaluate(found: LoadedModel, options: EvaluateOptions) -> EvaluationResult:
    everything = predictions.of_own_data(found, options)
    made = everything.only(leakage.kept(moved(everything, options), "test"))
    if has_nan(made):
        raise Error(
            "The model has no score: its outputs hold NaN.",
            fix="Check whether its training diverged, and whether the data holds NaN.",
        )
    result = score(made, options)
    figures, reading = result.scored.scores, result.reading
    main = options.score or scores.main_score(reading, result.own, figures)
    if main is None:
        raise UsageError(
            "The task is custom, and there is nothing to score the model by.",
            fix="Pass metrics=, a function of (outputs, targets).",
        )
    if main not in figures:
        general = [name for name in figures if "/" not in name]
        raise UsageError(f"There is no score {main!r}. {reading}", fix=choices(main, general))
    if not math.isfinite(figures[main]):
        raise Error(
            f"The model has no score: its {main} is {figures[main]}.",
            fix="Check whether its training diverged.",
        )
    several = len(output_selection.named(made.outputs)) > 1
    task_line = f"{reading} Output {made.key!r} is scored." if several else str(reading)
    logger.info(task_line)
    left_out = [name for name, value in figures.items() if not math.isfinite(value)]
    for name in left_out[:_MAX_NAMED]:
        logger.info(f"{name} is {figures[name]}, which KFP cannot carry, so it is left out.")
    if left_out[_MAX_NAMED:]:
        logger.info(f"So are {count(len(left_out) - _MAX_NAMED, 'other score')}.")
    figures = {name: value for name, value in figures.items() if math.isfinite(value)}
    general = [name for name in figures if "/" not in name]
    shown = {name: figures[name] for name in general[:_MAX_NAMED]}
    logger.info(f"Evaluated {count(len(made.rows), 'example')}: {scores.headline(shown)}")
    origin = found.origin.reference
    return EvaluationResult(
        scores=figures,
        main=main,
        task=reading.task,
        form=reading.form.value,
        output=made.key,
        description=task_line,
        left_out=left_out,
        examples=len(made.rows),
        moved=len(everything.rows) - len(made.rows),
        data_fingerprint=made.fingerprint,
        classes=made.classes,
        source=ScoredWeights(uri=origin.uri, digest=origin.digest, weights=found.weights),
        confusion=result.scored.confusion,
        mistakes=made.mistakes.worst(reading, result.scored.classes, made.rows),
    )


def moved(made: Predictions, options: EvaluateOptions, trained_on: Array | None = None) -> Array:
    """Say which examples were once trained on, and are no longer in the model's training data.

    An example that is still in both is the split's own duplicate, and has not moved.
    `trained_on` is the record of another model, to be used in place of this one's.
    """
    if trained_on is None:
        trained_on = made.model.trained_on(with_own_data=not options.data)
    seen: Array = numpy.isin(made.examples, trained_on)
    return seen & ~numpy.isin(made.examples, made.model.training_data) if seen.any() else seen


def score(made: Predictions, options: EvaluateOptions, judge: LoadedModel | None = None) -> Result:
    """`judge` is the model whose recipe's loss and metrics count, if that is another one."""
    model, judge = made.model, judge or made.model
    arrays = model.as_array(made.output), judge.as_array(made.targets)
    metrics = user_code.resolve(options.metrics) if options.metrics else judge.own_metrics()
    given = options.task or judge.own_task()

    def read(kind: task.Loss | None) -> DetectedTask:
        evidence = Evidence(
            task=given,
            probabilities=options.probabilities,
            classes=len(made.classes),
            loss=kind,
            squashes=lambda: model.squashes(made.first_batch, made.key),
            has_own_scores=bool(metrics) or judge.has_own_loss,
        )
        return task.read(*arrays, evidence)

    try:
        loss, kind = judge.own_loss(made.outputs, made.output, made.targets)
    except IndexError:  # A label beyond the outputs, which the reading explains better.
        read(task.Loss.CLASSES)
        raise
    # Another model's loss says nothing about what these outputs are.
    reading = read(kind if judge is model else None)
    scored = scores.standard(reading, *arrays, made.classes)
    classes = len(scored.classes or made.classes)
    own = scores.of_user(metrics, made.output, made.targets, classes) if metrics else {}
    scored.scores |= ({} if loss is None else {"loss": loss}) | own
    return Result(reading, scored, list(own), loss is not None)


def has_nan(made: Predictions) -> bool:
    values = made.model.as_array(made.output)
    return values.dtype.kind == "f" and bool(numpy.isnan(values).any())
