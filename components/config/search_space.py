"""The trials of a grid or a random search."""

import itertools
import math
import random

from kfp_trainjob.components.config import validators
from kfp_trainjob.components.config.validators import LATER
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.params import Object

MAX_TRIALS = 100
_FORM = 'Give a list of values, or a range such as {"min": 0.001, "max": 0.1, "log": true}.'


@validators.when_known
def check(value: object, argument: str = "space") -> Object:
    if not (space := validators.table(value, argument)):
        raise UsageError("The space to search is empty.", fix=f"For each parameter: {_FORM}")
    for name, values in space.items():
        if not (values is LATER or (isinstance(values, list) and values) or _is_range(values)):
            raise UsageError(f"In space, {name} is {values!r}.", fix=_FORM)
    return dict(space)


def _is_range(given: object) -> bool:
    if not isinstance(given, dict) or given.keys() - {"log"} != {"min", "max"}:
        return False
    low, high = given["min"], given["max"]
    if LATER in (low, high):
        return True
    are_numbers = all(type(end) in (int, float) for end in (low, high))
    return are_numbers and low < high and (low > 0 or not given.get("log"))


def draw(space: Object, trials: int, seed: int) -> list[Object]:
    """Return the whole grid, or `trials` different points."""
    space = dict(sorted(space.items()))  # KFP does not keep a dict's order.
    size = math.prod(len(each) if isinstance(each, list) else math.inf for each in space.values())
    wanted = min(trials or size, size)
    if wanted > MAX_TRIALS:
        what = "a range" if wanted == math.inf else f"{wanted:,} trials"
        fix = f"Set trials to a number up to {MAX_TRIALS}, for a random search."
        raise UsageError(f"The sweep has {what}.", fix=fix)
    if wanted == size:
        grid = itertools.product(*space.values())
        return [dict(zip(space, point, strict=True)) for point in grid]
    rng, points = random.Random(seed), {}
    for _ in range(100 * trials):  # A range of integers may hold fewer.
        point = {name: _one_of(values, rng) for name, values in space.items()}
        points[repr(point)] = point
    return list(points.values())[:trials]


def _one_of(values: list[object] | Object, rng: random.Random) -> object:
    if isinstance(values, list):
        return rng.choice(values)
    low, high = values["min"], values["max"]
    value = low * (high / low) ** rng.random() if values.get("log") else rng.uniform(low, high)
    # KFP makes 0.0 and 1.0 integers, so a range that narrow is never taken for those.
    if isinstance(low, int) and isinstance(high, int) and high - low > 1:
        return round(value)
    return min(max(float(f"{value:.4g}"), low), high)
