"""Loads a stored model for `evaluate` and `export`, through one adapter for each framework."""

import contextlib
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from kfp_trainjob.contract.models.options import ModelOptions
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed

if TYPE_CHECKING:
    from kfp_trainjob.trainer.models.base import LoadedModel

KERAS_FILES = (".keras", ".h5", "saved_model.pb")


def framework_of(source: Committed, options: ModelOptions) -> str:
    """Return the name of the adapter module that can load this checkpoint or export."""
    record = source.manifest.details.model
    if options.load or (record.load and not options.model):
        return "custom"
    if record.recipe == "text" and not options.model:
        return "transformers"
    if options.model or record.factory or record.recipe:
        return "torch"
    has_keras = any(name.lower().endswith(KERAS_FILES) for name in source.manifest.files)
    return "keras" if has_keras or record.family == "keras" else "torch"


@contextlib.contextmanager
def open_model(
    source: Committed, options: ModelOptions, scratch: Path, step_code: bytes | None = None
) -> Iterator["LoadedModel"]:
    """Yield the loaded model, and keep its stored code importable meanwhile."""
    module = importlib.import_module(f"{__name__}.{framework_of(source, options)}")
    with module.open_model(source, options, scratch, step_code) as model:
        model.export = source if source.manifest.kind == "export" else None
        yield model
