"""Ends a retraining: records it and prunes older ones, or says that there was none."""

import json

from kfp_trainjob.components.config.arguments.retrain import (
    AliasArguments,
    RetrainDoneArguments,
    RetrainRecordArguments,
)
from kfp_trainjob.components.steps import Step
from kfp_trainjob.contract.errors import StorageError, UsageError
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.storage.registry import retrain_history
from kfp_trainjob.storage.registry.aliases import Alias


def record(step: Step[RetrainRecordArguments]) -> tuple[bool, str, str]:
    arguments, storage = step.arguments, open_store(str(step.context.storage))
    alias = Alias.named(storage, arguments.alias)
    finished = retrain_history.RetrainRecord(
        fingerprint=json.loads(arguments.fingerprint),
        promoted=arguments.promoted,
        reason=arguments.reason,
        run_id=step.inputs["run_id"],
    )
    exported = Committed.open(arguments.model)
    retrain_history.record(storage, alias.name, exported, finished)
    try:
        for uri in retrain_history.prune(storage, alias.name, arguments.keep, exported):
            logger.info(f"Pruned {uri}")
    except (StorageError, UsageError) as error:
        logger.warning(f"Older results were not pruned. {error}")
    return arguments.promoted, arguments.reason, _current_model(alias)


def skip(step: Step[AliasArguments]) -> tuple[bool, str, str]:
    storage = open_store(str(step.context.storage))
    alias = Alias.named(storage, step.arguments.alias)
    reason = "Nothing has changed since the last finished run."
    last = retrain_history.ledger_of(storage, alias.name).last()
    if last and not last.promoted:
        reason += f" Its model was refused: {last.reason} To train all the same, set force."
    return False, reason, _current_model(alias)


def finish(step: Step[RetrainDoneArguments]) -> tuple[str]:
    logger.info(f"The retraining has finished. {step.arguments.reason}")
    return (step.arguments.reason,)


def _current_model(alias: Alias) -> str:
    move = alias.last()
    current = alias.uri_of(move) if move else ""
    logger.info(f"{alias.name} names {current or 'nothing yet'}")
    return current
