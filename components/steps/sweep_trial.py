"""Runs a `train` step as a trial, whose failure is an outcome and does not end the sweep."""

from collections.abc import Callable
from dataclasses import replace

from kfp_trainjob.components.config.arguments.sweep import Trial
from kfp_trainjob.components.config.arguments.train import TrainArguments
from kfp_trainjob.components.steps import Step
from kfp_trainjob.components.steps.common import trial_scores
from kfp_trainjob.contract import layout
from kfp_trainjob.contract.checkpoint_manifest import MAX_MANIFEST_BYTES, digest_of
from kfp_trainjob.contract.errors import Error, Stopped, StorageError, UsageError
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.storage.backends.base import Store, open_store


def run(step: Step[TrainArguments], train: Callable[[Step[TrainArguments]], str]) -> Trial:
    trial = Trial.decode(step.arguments.trial)
    # Without a direction no trial can win, so none starts once the first score has shown that.
    is_checked = trial.needs_direction and step.context.reaches_storage
    if is_checked and (earlier := _runs(step).read(_mark(step), MAX_MANIFEST_BYTES)):
        _check_direction(Trial.decode(earlier.decode()))
    try:
        trial = replace(trial, uri=train(step))
    except Stopped:
        raise
    except Error as error:
        if error.is_cluster_fault or isinstance(error, StorageError):
            error.message = f"Trial {trial.number} could not be run. {error.message}"
            error.fix = f"{error.fix} The sweep fails, since this trial might have won.".strip()
            raise
        error.log()
        logger.info(f"Trial {trial.number} has failed, and the sweep goes on.")
        summary = " ".join([error.message, *error.evidence.splitlines()[-1:]])
        return replace(trial, error=summary[:400])
    if is_checked:
        try:
            _check_direction(trial)
        except UsageError:
            _runs(step).write(_mark(step), trial.encode().encode())
            raise
    return trial


def _check_direction(trial: Trial) -> None:
    if score := trial_scores.read(trial):
        trial_scores.direction([score])


def _runs(step: Step[TrainArguments]) -> Store:
    return open_store(str(step.context.storage / layout.RUNS))


def _mark(step: Step[TrainArguments]) -> str:
    """Return a name that the trials of one sweep share, since a failed one stops no other."""
    sweep = digest_of([step.inputs["arguments"], step.inputs["code"]])
    return f"{step.inputs['run_id']}/no-direction-{sweep[-16:]}"
