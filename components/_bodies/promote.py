"""Moves an alias to an export that has earned it."""

from dataclasses import replace

from kfp_trainjob.components import _reports
from kfp_trainjob.components._bodies import Step, model
from kfp_trainjob.components._bodies.judge import Judge
from kfp_trainjob.contract.errors import Error
from kfp_trainjob.contract.log import say
from kfp_trainjob.storage import moves
from kfp_trainjob.storage.aliases import Alias

_SHOWN_MOVES = 10


def run(step: Step) -> tuple[bool, str, str]:
    alias = Alias.named(model.storage(step), step.arguments["alias"])
    with model.source(step, "model") as exported:
        judge = Judge(step, alias, exported)
        move = moves.promote(alias, exported, judge)
    verdict = judge.verdict
    if move:  # Perhaps that of an earlier start of this step.
        verdict = replace(verdict, passed=True, reason=move.reason)
    outcome = f"{'Promoted' if move else 'Not promoted'} to {alias.name}: {verdict.reason}"
    recent = list(filter(None, map(alias.read, alias.numbers()[::-1][:_SHOWN_MOVES])))
    _reports.write(
        step.inputs["report"],
        lambda: _reports.promotion(alias.name, exported.store.uri, judge.rule, verdict, recent),
    )
    if not move and step.arguments.get("fail_if_refused"):
        raise Error(outcome, fix="The alias stays where it was.")
    say(outcome)
    return bool(move), verdict.reason, alias.store.uri
