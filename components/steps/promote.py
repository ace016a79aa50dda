"""Moves an alias to an export that has earned it."""

from dataclasses import replace

from kfp_trainjob.components.config.arguments.promote import PromoteArguments
from kfp_trainjob.components.steps import Step
from kfp_trainjob.components.steps.common import model_worker
from kfp_trainjob.components.steps.common.promotion_judge import Judge
from kfp_trainjob.components.steps.reports import pages
from kfp_trainjob.contract.errors import Error
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.storage.registry import promotion
from kfp_trainjob.storage.registry.aliases import Alias

_SHOWN_MOVES = 10


def run(step: Step[PromoteArguments]) -> tuple[bool, str, str]:
    alias = Alias.named(model_worker.storage(step), step.arguments.alias)
    with model_worker.source(step, "model") as exported:
        judge = Judge(step, alias, exported)
        move = promotion.promote(alias, exported, judge)
    verdict = judge.verdict
    if move:  # Perhaps that of an earlier start of this step.
        verdict = replace(verdict, passed=True, reason=move.reason)
    outcome = f"{'Promoted' if move else 'Not promoted'} to {alias.name}: {verdict.reason}"
    recent = list(filter(None, map(alias.read, alias.numbers()[::-1][:_SHOWN_MOVES])))
    pages.write(
        step.inputs["report"],
        lambda: pages.promotion(alias.name, exported.store.uri, judge.rule, verdict, recent),
    )
    if not move and step.arguments.fail_if_refused:
        raise Error(outcome, fix="The alias stays where it was.")
    logger.info(outcome)
    return bool(move), verdict.reason, alias.store.uri
