"""The steps of a retraining, which trains only when something has changed."""

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kfp import dsl

from kfp_trainjob import components
from kfp_trainjob.components._dsl import bundle_files, bundle_functions, task
from kfp_trainjob.components.config import job_options, validators
from kfp_trainjob.components.config.site import Site, choose_site
from kfp_trainjob.components.train import prepare
from kfp_trainjob.contract import bundle, checkpoint_manifest
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.secrets import secret_guard

__all__ = ["retrain"]

# The arguments that `retrain` sets itself.
_OWN = {"warm_start", "checkpoint", "scores", "alias", "site"}
# The limits and the cluster settings, less those that decide what the job sees.
_NO_BEARING = {*job_options.CHECKS, "resources"} - {"mounts", "secret_env", "patch", "runtime"}


class Retraining(NamedTuple):
    trained: Any
    promoted: Any
    reason: Any
    model_uri: Any


def fingerprint_step(
    *,
    arguments: str,
    site: str = "",
    run_id: str = "",
) -> NamedTuple("Outputs", [("changed", bool), ("fingerprint", str), ("warm_start", str)]):  # type: ignore[valid-type]
    """Compares code, parameters and data with those of the last finished run."""
    inputs = dict(locals())
    from kfp_trainjob.components._steps import run_step

    return run_step("fingerprint", inputs, contract=2)


def conclude_step(
    *,
    arguments: str,
    site: str = "",
    run_id: str = "",
) -> NamedTuple("Outputs", [("promoted", bool), ("reason", str), ("model_uri", str)]):  # type: ignore[valid-type]
    """Records the run, prunes older ones, and says what the alias names."""
    inputs = dict(locals())
    from kfp_trainjob.components._steps import run_step

    return run_step("conclude", inputs, contract=2)


def retrain(
    *,
    data: str | os.PathLike[str] | Sequence[str],
    train: Mapping[str, Any],
    promote: Mapping[str, Any],
    evaluate: Mapping[str, Any] | None = None,
    export: Mapping[str, Any] | None = None,
    alias: str = "production",
    warm_start: bool = True,
    force: bool = False,
    keep: int = 3,
    site: Site | str | os.PathLike[str] | None = None,
) -> Retraining:
    """Adds steps that train, evaluate, export, promote and prune, unless nothing has changed.

    Args:
        data: The files or folders whose change calls for a training: paths, `pvc://` or `s3://`.
        train: The arguments of `train`.
        promote: Those of `promote`.
        evaluate: Those of `evaluate`.
        export: Those of `export`.
        alias: The alias to start from and to move. Each has its own record of runs.
        warm_start: False always trains from scratch.
        force: Trains although nothing has changed.
        keep: How many runs' results stay, beside those that an alias has lately named.
        site: A `Site` or a site file.

    Returns:
        The outputs `trained`, `promoted`, `reason`, and `model_uri`: what the alias names now.
    """
    secret_guard.check(dict(locals()))
    site = choose_site(site)
    steps = {"train": train, "evaluate": evaluate or {}, "export": export or {}, "promote": promote}
    for step, given in steps.items():
        known = inspect.signature(getattr(components, step)).parameters.keys() - _OWN
        validators.table(given, step, known - ({"model"} if step == "promote" else set()))
    if data is None:
        raise UsageError("retrain was given no data.", fix="Name its folder, or give [] for none.")

    training = prepare({**train, "site": site})
    code, settings = _identity(training, steps)
    asked: dict[str, Any] = {"alias": alias, "data": data, "force": force, "warm_start": warm_start}
    asked |= {"code": code, "settings": settings}
    checked = task.create(
        fingerprint_step, task.Producer(asked, {}, site, None, {}, training.arguments)
    ).outputs

    # Without names: before KFP 2.14, the outputs of a named group are not found.
    with dsl.If(checked["changed"] == True):  # noqa: E712
        trained = components.train(**train, warm_start=checked["warm_start"], site=site).outputs
        scored = components.evaluate(**steps["evaluate"], checkpoint=trained["checkpoint"]).outputs
        exported = components.export(**steps["export"], checkpoint=trained["checkpoint"]).outputs
        judged = components.promote(
            **promote, model=exported["model"], scores=scored["scores"], alias=alias
        ).outputs
        result = {name: judged[name] for name in ("promoted", "reason")}
        result |= {"alias": alias, "keep": keep, "model": exported["model_uri"]}
        result["fingerprint"] = checked["fingerprint"]
        done = task.create(conclude_step, task.Producer(result, {}, site)).outputs
    with dsl.Else():
        skipped = task.create(conclude_step, task.Producer({"alias": alias}, {}, site)).outputs
    either = (dsl.OneOf(done[name], skipped[name]) for name in Retraining._fields[1:])
    return Retraining(checked["changed"], *either)


def _identity(
    training: task.Producer, steps: Mapping[str, Mapping[str, Any]]
) -> tuple[str, dict[str, Any]]:
    """The code's digest, and the arguments that bear on the result. A queue or a limit does not."""
    files, settings = [training.files], {}
    for step, given in {**steps, "train": training.arguments}.items():
        own = {name: given[name] for name in given.keys() - _NO_BEARING}
        if (code := own.pop("code", None)) is not None:
            files.append(bundle_files.from_path(bundle_files.locate(code)))
        files.append(bundle_functions.collect(own, ["model", "load", "data", "metrics"]))
        settings[step] = {name: own[name] for name in sorted(own) if own[name] is not None}
    return checkpoint_manifest.digest_of(
        [bundle.digest(bundle.pack(each)) for each in files]
    ), settings
