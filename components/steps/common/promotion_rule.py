"""Whether a model's scores earn it an alias."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kfp_trainjob.components.config.arguments.promote import PromoteArguments
from kfp_trainjob.contract.errors import UsageError, choices

Scores = Mapping[str, float]


@dataclass(frozen=True)
class Verdict:
    passed: bool
    reason: str
    challenger: Scores
    champion: Scores | None = None


@dataclass(frozen=True)
class Rule:
    metric: str
    higher_is_better: bool
    bounds: dict[str, float]  # "at least" and "at most"

    @classmethod
    def read(cls, arguments: PromoteArguments, scores: Scores, main: str | None) -> "Rule":
        only = next(iter(scores)) if len(scores) == 1 else None
        metric = arguments.metric or main or only or "accuracy"
        if metric not in scores:
            general = [name for name in scores if "/" not in name]
            raise UsageError(f"There is no score {metric!r}.", fix=choices(metric, general))
        thresholds = {"at least": arguments.at_least, "at most": arguments.at_most}
        bounds = {words: bound for words, bound in thresholds.items() if bound is not None}
        return cls(metric, arguments.is_higher_better(metric), bounds)

    def alone(self, scores: Scores) -> Verdict:
        score = scores[self.metric]
        said = f"{self.metric} is {score:.6g}"
        if not math.isfinite(score):
            return Verdict(False, f"{said}, which never passes.", scores)
        for words, bound in self.bounds.items():
            if score < bound if words == "at least" else score > bound:
                return Verdict(False, f"{said}, and must be {words} {bound:.6g}.", scores)
        met = " and ".join(f"{words} {bound:.6g}" for words, bound in self.bounds.items())
        return Verdict(True, f"{said}, which is {met}." if met else f"{said}.", scores)

    def against(self, challenger: Scores, champion: Scores) -> Verdict:
        """A tie leaves the alias where it is."""
        own, other = challenger[self.metric], champion[self.metric]
        is_better = own > other if self.higher_is_better else own < other
        beats = math.isfinite(own) and (is_better or math.isnan(other))
        reason = (
            f"{self.metric} is {own:.6g}, which {'beats' if beats else 'does not beat'} "
            f"the current model's {other:.6g} on the same data."
        )
        return Verdict(beats, reason, challenger, champion)


def refused(verdict: Verdict, why: str) -> Verdict:
    return replace(verdict, passed=False, reason=f"{verdict.reason} {why}")
