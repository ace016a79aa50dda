"""Limits the number of scores, and selects those that fit in KFP's outputs and in an alias."""

import json
from collections.abc import Collection, Mapping

from kfp_trainjob.contract.errors import UsageError

MAX_SCORES, MAX_SCORES_A_CLASS = 10_000, 10
MAX_NAME_CHARS = 2000
# All inputs of a step share one command-line argument of 128 KiB.
MAX_CARRIED_BYTES = 48 * 1024


def check(names: Collection[object], classes: int) -> None:
    limit = MAX_SCORES + MAX_SCORES_A_CLASS * classes
    if len(names) > limit:
        raise UsageError(
            f"The metric function gave {len(names):,} scores, and the limit is {MAX_SCORES:,} and "
            f"{MAX_SCORES_A_CLASS} more for each class, which is {limit:,} for this model.",
            fix="Return summaries, such as a mean or the worst value, and write details to a file.",
        )
    if len(longest := max(map(str, names), key=len, default="")) > MAX_NAME_CHARS:
        raise UsageError(
            f"The name of the score {longest[:40]!r}... has {len(longest):,} characters, and the "
            f"limit is {MAX_NAME_CHARS:,}.",
            fix="Give it a shorter name.",
        )


def carried(scores: Mapping[str, float], main: str) -> dict[str, float]:
    """Return the scores that fit: `main`, then the general ones, then those of single classes."""
    room, fitting = MAX_CARRIED_BYTES, set()
    for name in sorted(scores, key=lambda name: (name != main, "/" in name)):
        # KFP's Go code escapes each of these as six characters.
        escaped = 5 * sum(map(name.count, "<>&"))
        if (room := room - len(json.dumps({name: scores[name]})) - escaped) < 0:
            break
        fitting.add(name)
    return {name: value for name, value in scores.items() if name in fitting}
