"""Scores a model, and records how, so that `promote` can score another in the same way."""

from kfp_trainjob.components.config.arguments.model import EvaluateArguments
from kfp_trainjob.components.steps import Step
from kfp_trainjob.components.steps.common import artifacts, model_worker
from kfp_trainjob.components.steps.reports import pages
from kfp_trainjob.contract import checkpoint_manifest
from kfp_trainjob.contract.models.options import EvaluateOptions
from kfp_trainjob.contract.models.requests import EvaluateRequest
from kfp_trainjob.contract.models.results import EvaluationRecord
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.trainer.evaluation import score_limits

# Raise this when a built-in score changes its meaning, so that no stored score is reused.
_SCORING = 2


def run(step: Step[EvaluateArguments]) -> tuple[dict[str, float], float]:
    code = step.inputs["code"]
    with model_worker.source(step, "checkpoint") as source:
        options = model_worker.options(step, source, EvaluateOptions)
        result = model_worker.work(EvaluateRequest(options=options, code=code), step.context)
    carried = score_limits.carried(result.scores, result.main)
    if len(carried) < len(result.scores):
        logger.info(
            f"KFP has room for {len(carried):,} of the {len(result.scores):,} scores. The "
            "artifact evaluation has them all, and promote can use any."
        )
    for name, value in carried.items():
        step.inputs["metrics"].log_metric(name, value)
    if confusion := result.confusion:
        matrix = step.inputs["confusion_matrix"]
        matrix.log_confusion_matrix(confusion.classes, confusion.matrix)
    record, made = source.manifest.details.model, source.manifest.details.provenance
    # All that decides a score, but the weights. A recipe's loss and metrics are in its code.
    recipe = [record.recipe, record.params if made.code_digest else None] if record.recipe else None
    scorer = (recipe or options.metrics is not None) and made.code_digest
    read_as = [result.task, result.form, result.output, result.classes]
    basis = [_SCORING, result.data_fingerprint, read_as, recipe, scorer, options.metrics, code]
    evaluation = EvaluationRecord(
        main=result.main,
        left_out=result.left_out,
        source=result.source,
        scores=result.scores,
        classes=result.classes,
        basis=checkpoint_manifest.digest_of([*basis, options.env or None]),
        task=result.task,
        options=options,
        code=code,
    )
    artifacts.write_evaluation(step.inputs["evaluation"], evaluation)
    tested = {f"test/{name}": value for name, value in result.scores.items()}
    model_worker.track(step.context, result.source.uri, metrics=tested)
    pages.write(step.inputs["report"], lambda: pages.evaluation(result))
    return carried, result.scores[result.main]
