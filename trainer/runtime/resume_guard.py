"""Refuses to resume stored work that belongs to another training."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.manifest_details import Details
from kfp_trainjob.contract.util.log import logger

# No user's config has this key, and release 0.1.0 did not write it.
_INPUTS = "kfp-trainjob.inputs"


@dataclass(frozen=True)
class Identity:
    """What tells one training from another. It is stored as one flat JSON object."""

    settings: Mapping[str, object] = field(default_factory=dict)  # A job's, or the user's config.
    input_digests: Mapping[str, str] | None = None  # These cover variables, mounts and the like.
    data: Mapping[str, object] = field(default_factory=dict)  # A recipe adds what it has loaded.

    def to_json(self) -> dict[str, object]:
        inputs = {} if self.input_digests is None else {_INPUTS: self.input_digests}
        return {**self.settings, **inputs, **self.data}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any] | None) -> "Identity | None":
        if stored is None:
            return None
        return cls({k: v for k, v in stored.items() if k != _INPUTS}, stored.get(_INPUTS))


def of_job(details: Details) -> Identity:
    """Leave out the nodes, the resources and the image, since a job may move or be resized."""
    made = details.provenance
    params = {f"params.{name}": value for name, value in made.params.items()}
    return Identity({"code": made.code_digest, **made.work, **params}, details.input_digests)


def changes(stored: Identity | None, own: Identity | None) -> list[str]:
    """Return a clause for each difference."""
    if stored is None or own is None:
        return []
    old, new = ({**each.settings, **each.data} for each in (stored, own))
    found = [
        f"{name} has changed" if name in ("code", "data") else f"{name} was {then}, and is {now}"
        for name in sorted({*old, *new})
        if (then := _shown(old, name)) != (now := _shown(new, name))
    ]
    if stored.input_digests is not None and own.input_digests is not None:
        labels = {label for label, _ in stored.input_digests.items() ^ own.input_digests.items()}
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


def _shown(fields: Mapping[str, object], name: str) -> str:
    return json.dumps(fields[name], sort_keys=True) if name in fields else "not set"
