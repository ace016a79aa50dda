"""The steps of a search for the best parameters."""

import inspect
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from kfp import dsl

from kfp_trainjob import components
from kfp_trainjob.components._dsl import task
from kfp_trainjob.components.config import validators
from kfp_trainjob.components.config.site import Site, choose_site
from kfp_trainjob.components.train import prepare, train_step
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.secrets import secret_guard

__all__ = ["sweep"]


class Best(NamedTuple):
    checkpoint_uri: Any
    params: Any
    score: Any


def trials_step(
    *,
    arguments: str,
    site: str = "",
    run_id: str = "",
) -> NamedTuple("Outputs", [("trials", list)]):  # type: ignore[valid-type]
    """Lists the trials of a grid or a random search."""
    inputs = dict(locals())
    from kfp_trainjob.components._steps import run_step

    return run_step("trials", inputs, contract=2)


def choose_step(
    *,
    arguments: str,
    results: list,  # type: ignore[type-arg]
    report: dsl.Output[dsl.HTML],
    site: str = "",
    run_id: str = "",
) -> NamedTuple("Outputs", [("checkpoint_uri", str), ("params", dict), ("score", float)]):  # type: ignore[valid-type]
    """Chooses the trial with the best validation score."""
    inputs = dict(locals())
    from kfp_trainjob.components._steps import run_step

    return run_step("choose", inputs, contract=2)


def sweep(
    *,
    train: Mapping[str, Any],
    space: Mapping[str, Any],
    trials: int = 0,
    max_parallel: int = 2,
    higher_is_better: bool | None = None,
    seed: int = 0,
    site: Site | str | os.PathLike[str] | None = None,
) -> Best:
    """Adds a job for each trial, and a step that chooses among those that succeed.

    Args:
        train: The arguments of `train`. Each trial's values are added to its `params`.
        space: For each parameter a list of values, or `{"min": ..., "max": ..., "log": ...}`.
        trials: How many points to draw at random. 0 runs the whole grid.
        max_parallel: Jobs at a time. KFP needs a constant.
        higher_is_better: Of the validation score. By default as the job or the score's name says.
        seed: Of the random search.
        site: A `Site` or a site file.

    Returns:
        The winner's `checkpoint_uri`, for `evaluate` and `export`, its `params` and its `score`.
    """
    secret_guard.check(dict(locals()))
    site = choose_site(site)
    validators.table(
        train, "train", inspect.signature(components.train).parameters.keys() - {"site"}
    )
    if type(max_parallel) is not int or max_parallel < 1:
        raise UsageError("max_parallel is no constant above 0.", fix="Give one, such as 2.")
    search = {"space": space, "trials": trials, "seed": seed, "higher_is_better": higher_is_better}
    planned = task.create(trials_step, task.Producer(search, {}, site)).outputs["trials"]
    with dsl.ParallelFor(planned, parallelism=max_parallel) as trial:
        training = prepare({**train, "site": site, "trial": trial})
        result = task.create(train_step, training).outputs["checkpoint_uri"]
    rule = task.Producer({"higher_is_better": higher_is_better}, {}, site)
    chosen = task.create(choose_step, rule, {"results": dsl.Collected(result)})
    task.pass_on(chosen, training)
    return Best(*(chosen.outputs[name] for name in Best._fields))
