"""The validation scores of a sweep's trials, and whether the highest or the lowest wins."""

from collections.abc import Sequence
from dataclasses import dataclass

from kfp_trainjob.components.config.arguments.sweep import Trial
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed

_WAYS = {True: "higher is better", False: "lower is better", None: "no direction"}


@dataclass(frozen=True)
class Score:
    trial: int
    uri: str
    value: float
    metric: str | None
    higher_is_better: bool | None

    def __str__(self) -> str:
        shown = f"{self.metric or 'score'} {self.value:.6g} ({_WAYS[self.higher_is_better]})"
        return f"Trial {self.trial}: {shown} in {self.uri}"


def read(trial: Trial) -> Score | None:
    details = Committed.open(trial.uri).manifest.details
    if details.score is None:
        return None
    return Score(trial.number, trial.uri, details.score, details.metric, details.direction)


def direction(scores: Sequence[Score]) -> bool:
    """Return whether higher is better, where the user has not said and the trials agree."""
    unknown = next((each for each in scores if each.higher_is_better is None), None)
    metrics = sorted({each.metric for each in scores if each.metric})
    if unknown:
        name = f"score {unknown.metric!r}" if unknown.metric else "score, which has no name,"
        why = f"Nothing says whether trial {unknown.trial}'s {name} is better high or low."
    elif len(metrics) > 1:
        why = f"The trials report different metrics: {', '.join(metrics)}."
    elif len({each.higher_is_better for each in scores}) > 1:
        why = "The trials disagree on whether a higher or a lower score is better."
    else:
        return bool(scores[0].higher_is_better)
    raise UsageError(
        why,
        fix="Give sweep higher_is_better=True or False, or have every trial report one metric "
        'whose name says it, as in {"loss": 0.3}. The finished trials are kept, and `run --resume` '
        "does not train them again.",
        evidence="\n".join(map(str, scores)),
    )
