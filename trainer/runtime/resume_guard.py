"""What must be the same for stored work to be continued."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.manifest_details import Details
from kfp_trainjob.contract.util.log import logger

# Digests of the variables, mounts and so on. No user's config has this key, and 0.1.0 lacks it.
INPUTS = "kfp-trainjob.inputs"

Identity = Mapping[str, Any]


def of_job(details: Details) -> dict[str, Any]:
    """From a manifest's details. Not the nodes, resources or image: a job may move or resize."""
    made = details.provenance
    params = {f"params.{name}": value for name, value in made.params.items()}
    inputs = {} if details.input_digests is None else {INPUTS: details.input_digests}
    return {"code": made.code_digest, **made.work, **params, **inputs}


def changes(stored: Identity | None, own: Identity | None) -> list[str]:
    """Return a clause for each difference."""
    if stored is None or own is None:
        return []
    found = [
        f"{name} has changed" if name in ("code", "data") else f"{name} was {then}, and is {now}"
        for name in sorted({*stored, *own} - {INPUTS})
        if (then := _shown(stored, name)) != (now := _shown(own, name))
    ]
    if INPUTS in stored and INPUTS in own:
        labels = {label for label, _ in stored[INPUTS].items() ^ own[INPUTS].items()}
        found += [f"{label} has changed" for label in sorted(labels)]
    return found


def refuse(uri: str, differences: Sequence[str]) -> None:
    """Raise an error if there are any differences, unless the user has allowed them."""
    if not differences:
        return
    message = f"{uri} is from another training: {'; '.join(differences[:5])}."
    if os.environ.get(env.RESUME_CHANGED, "").lower() in ("", "0", "false"):
        raise UsageError(
            message,
            fix="Undo that, or start a new run, perhaps with warm_start. "
            f"To continue this one all the same, set {env.RESUME_CHANGED}=1.",
        )
    logger.warning(f"{message} It is continued, as {env.RESUME_CHANGED} is set.")


def _shown(fields: Identity, name: str) -> str:
    return json.dumps(fields[name], sort_keys=True) if name in fields else "not set"
