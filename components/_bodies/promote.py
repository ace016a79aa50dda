"""Moves an alias to an export that has earned it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kfp_trainjob.components import _pointers, _reports, _verdict
from kfp_trainjob.components._bodies import Step, model
from kfp_trainjob.components._verdict import Rule, Verdict
from kfp_trainjob.contract.errors import Error, Stopped, UsageError
from kfp_trainjob.contract.log import say
from kfp_trainjob.storage import moves
from kfp_trainjob.storage.aliases import Alias
from kfp_trainjob.storage.checkpoints import Committed
from kfp_trainjob.storage.ledger import Record
from kfp_trainjob.storage.store import open_store

_SHOWN_MOVES = 10


def run(step: Step) -> tuple[bool, str, str]:
    alias = Alias.named(open_store(str(step.context.storage)), step.arguments["alias"])
    exported = model.source(step, "model")
    judge = _Judge(step, alias, exported)
    move = moves.promote(alias, exported, judge)
    verdict = judge.verdict
    if move:  # Perhaps that of an earlier start of this step.
        verdict = replace(verdict, passed=True, reason=move["reason"])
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


class _Judge:
    def __init__(self, step: Step, alias: Alias, exported: Committed) -> None:
        self._step, self._alias = step, alias
        artifact = step.inputs["evaluation"]
        self._evaluation = _pointers.read_evaluation(artifact) if artifact else {}
        _check_belongs(exported, self._evaluation)
        left_out = dict.fromkeys(self._evaluation.get("left_out", []), math.nan)
        self.scores = {**left_out, **step.arguments["scores"]}
        self.rule = Rule.read(step.arguments, self.scores, self._evaluation.get("main"))
        self._basis = step.arguments.get("scored_on") or self._evaluation.get("basis")
        self.verdict = self.rule.alone(self.scores)

    def __call__(self, last: Record | None) -> Record | None:
        self.verdict = self.rule.alone(self.scores)
        if self.verdict.passed and self._step.arguments.get("beat_current") and last:
            self.verdict = self._duel(last)
        elif last and self._basis and last["basis"] == self._basis:
            self.verdict = replace(self.verdict, champion=last["scores"])
        if not self.verdict.passed:
            return None
        return {
            "reason": self.verdict.reason,
            "metric": self.rule.metric,
            "scores": {name: value for name, value in self.scores.items() if math.isfinite(value)},
            "basis": self._basis,
            "run_id": self._step.inputs["run_id"],
        }

    def _duel(self, last: Record) -> Verdict:
        if self._basis and last["basis"] == self._basis and self.rule.metric in last["scores"]:
            return self.rule.against(self.scores, last["scores"])
        way_out = "To replace it all the same, run once with beat_current=False."
        if not self._evaluation:
            why = f"The current model has no {self.rule.metric} on the same data."
            return _verdict.refused(self.verdict, f"{why} {way_out}")
        champion = Committed.named_by(self._alias, last).store.uri
        say(f"Scoring the current model on the same data: {champion}")
        options = {**self._evaluation["options"], "rival": champion}
        try:
            both = model.work("compare", options, self._evaluation["code"], self._step.context)
        except Stopped:
            raise
        except Error as error:
            why = f"The current model cannot be scored on the same data: {error.message}"
            return _verdict.refused(self.verdict, f"{why} {way_out}")
        verdict = self.rule.against(both["challenger"], both["champion"])
        # Either the world has moved on, or the data is now prepared in a way that it never saw.
        if verdict.passed and not self.rule.against(both["challenger"], last["scores"]).passed:
            then = f"{last['scores'][self.rule.metric]:.6g}"
            reason = f"{verdict.reason} On the data of its own promotion, that one had {then}."
            return replace(verdict, reason=reason)
        return verdict


def _check_belongs(exported: Committed, evaluation: Mapping[str, Any]) -> None:
    if exported.manifest.kind != "export":
        raise UsageError(
            f"{exported.store.uri} is a checkpoint, and an alias names an export.",
            fix='Pass export(...).outputs["model"].',
        )
    if not evaluation or evaluation["source"]["digest"] == exported.manifest.digest:
        return
    scored, made_from = evaluation["source"], exported.manifest.details["source"]
    if any(scored[key] != made_from.get(key, scored[key]) for key in ("digest", "weights")):
        raise UsageError(
            f"The scores are those of {scored['weights']} in {scored['uri']}, and the export was "
            f"made from {made_from.get('weights', 'the weights')} in {made_from['uri']}.",
            fix="Give evaluate and export the same checkpoint and weights.",
        )
