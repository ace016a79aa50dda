"""What must be the same for stored work to be continued."""

import json
import os
from collections.abc import Mapping
from typing import Any

from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.log import say


def of_job(provenance: Mapping[str, Any]) -> dict[str, Any]:
    """Not the nodes, the resources or the image: a job may move and be resized."""
    params = {f"params.{name}": value for name, value in provenance["params"].items()}
    return {"code": provenance["code_digest"], **provenance["work"], **params}


def check(uri: str, stored: Mapping[str, Any] | None, own: Mapping[str, Any] | None) -> None:
    if stored is None or own is None:
        return
    changes = [
        f"{name} has changed" if name in ("code", "data") else f"{name} was {then}, and is {now}"
        for name in sorted({*stored, *own})
        if (then := _shown(stored, name)) != (now := _shown(own, name))
    ]
    if not changes:
        return
    message = f"{uri} is from another training: {'; '.join(changes[:5])}."
    if os.environ.get(env.RESUME_CHANGED, "").lower() in ("", "0", "false"):
        raise UsageError(
            message,
            fix="Undo that, or start a new run, perhaps with warm_start. "
            f"To continue this one all the same, set {env.RESUME_CHANGED}=1.",
        )
    say(f"warning: {message} It is continued, as {env.RESUME_CHANGED} is set.")


def _shown(fields: Mapping[str, Any], name: str) -> str:
    return json.dumps(fields[name], sort_keys=True) if name in fields else "not set"
