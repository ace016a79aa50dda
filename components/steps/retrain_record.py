"""Ends a retraining: records it and prunes older ones, or says that there was none."""

import json

from kfp_trainjob.components.steps import Step
from kfp_trainjob.contract.errors import StorageError, UsageError
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.storage.registry import retrain_history
from kfp_trainjob.storage.registry.aliases import Alias


def run(step: Step) -> tuple[bool, str, str]:
    arguments, storage = step.arguments, open_store(str(step.context.storage))
    alias = Alias.named(storage, arguments["alias"])
    outcome = False, "Nothing has changed since the last finished run."
    if "model" not in arguments:
        last = retrain_history.of(storage, alias.name).last()
        if last and not last.promoted:
            refusal = f"Its model was refused: {last.reason} To train all the same, set force."
            outcome = False, f"{outcome[1]} {refusal}"
    else:
        outcome = arguments["promoted"], arguments["reason"]
        finished = retrain_history.RetrainRecord(
            fingerprint=json.loads(arguments["fingerprint"]),
            promoted=outcome[0],
            reason=outcome[1],
            run_id=step.inputs["run_id"],
        )
        exported = Committed.open(arguments["model"])
        retrain_history.record(storage, alias.name, exported, finished)
        try:
            for uri in retrain_history.prune(storage, alias.name, arguments["keep"], exported):
                logger.info(f"Pruned {uri}")
        except (StorageError, UsageError) as error:
            logger.warning(f"Older results were not pruned. {error}")
    move = alias.last()
    current = alias.uri_of(move) if move else ""
    logger.info(f"{alias.name} names {current or 'nothing yet'}")
    return *outcome, current
