"""A job's first weights, from a warm start, and its last, for the steps that follow."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from kfp_trainjob.contract import env, records
from kfp_trainjob.contract.errors import IntegrityError, UsageError
from kfp_trainjob.contract.log import say
from kfp_trainjob.storage.checkpoints import Committed
from kfp_trainjob.storage.store import Store
from kfp_trainjob.trainer import provenance, weights
from kfp_trainjob.trainer.resume import archive, objects
from kfp_trainjob.trainer.resume.reading import Reader


def model_key(items: Mapping[str, Any]) -> str | None:
    keys = [key for key, item in items.items() if isinstance(item, nn.Module)]
    return "model" if "model" in keys else next(iter(keys), None)


def warm_start(items: Mapping[str, Any], folder: Path, *, is_first: bool) -> None:
    if (key := model_key(items)) is None:
        raise UsageError("warm_start has no model to load into.", fix="Put one in state.")
    name = weights.load(objects.bare(items[key]), Committed.open(folder), folder)
    if is_first:
        say(f"Warm start: {key} has the weights of {name}.")


def leave_weights(store: Store, items: Mapping[str, Any], *, best: bool | None) -> None:
    """From the storage, where a sharded model is whole without any rank gathering it."""
    folder, key = Path(os.environ[env.OUTPUT_DIR]), model_key(items)
    has_own = any(weights.may_hold_weights(path.name) for path in folder.rglob("*"))
    # Ours, from an attempt that was stopped just before its end, are written again.
    if key is None or (best is None and has_own and not (folder / records.FACTS).exists()):
        return
    for source in archive.by_preference(store, best=bool(best)):
        details = source.manifest.details
        try:
            weights.save(Reader(source).weights(key), folder)
        except IntegrityError as error:
            if not best:
                raise
            say(f"Skipped: {error.message}")
            continue
        if best:
            say(f"The best weights are those of step {details['step']}, scored {details['score']}.")
        (folder / records.FACTS).parent.mkdir(exist_ok=True)
        (folder / records.FACTS).write_text(json.dumps(provenance.facts_of(details)))
        return
    raise IntegrityError(f"{store.uri} has no checkpoint that verifies.", fix="Check the storage.")
