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
    if (main := model_key(items)) is None:
        raise UsageError("warm_start has no model to load into.", fix="Put one in state.")
    source = Committed.open(folder)
    stored = (source.manifest.details.get("resume") or {}).get("modules", [])
    for key in (key for key, item in items.items() if isinstance(item, nn.Module)):
        outcome = "is left as it is, since the source has no such model"
        if key == main or key in stored:
            try:
                name = weights.load(objects.bare(items[key]), source, folder, key * (key in stored))
            except UsageError as error:
                error.fix = "The warm start must be of the same model. Else, start without it."
                raise
            outcome = f"is loaded from the source's {name}"
        if is_first:
            say(f"Warm start: {key} {outcome}.")


def leave_weights(store: Store, items: Mapping[str, Any], *, best: bool) -> None:
    """From the storage, where a sharded model is whole without any rank gathering it."""
    if (key := model_key(items)) is None:
        return
    folder = Path(os.environ[env.OUTPUT_DIR])
    (folder / records.LAST_WEIGHTS).mkdir(parents=True, exist_ok=True)
    for source in archive.by_preference(store, best=best):
        details = source.manifest.details
        try:
            weights.save(Reader(source).weights(key), folder / records.LAST_WEIGHTS)
        except IntegrityError as error:
            if not best:
                raise
            say(f"Skipped: {error.message}")
            continue
        if best and details["score"] is not None:
            say(f"The best weights are those of step {details['step']}: {details['score']:.4f}")
        (folder / records.FACTS).write_text(json.dumps(provenance.facts_of(details)))
        return
    raise IntegrityError(f"{store.uri} has no checkpoint that verifies.", fix="Check the storage.")
