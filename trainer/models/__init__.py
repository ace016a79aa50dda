"""A model of any framework, as `evaluate` and `export` see it. One module for each family."""

import contextlib
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from kfp_trainjob.contract.models.options import ModelOptions
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed

if TYPE_CHECKING:
    from kfp_trainjob.trainer.models.base import LoadedModel

__all__: list[str] = []

KERAS_FILES = (".keras", ".h5", "saved_model.pb")


def framework_of(source: Committed, options: ModelOptions) -> str:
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
    """With the stored code importable for as long as it is in use."""
    module = importlib.import_module(f"{__name__}.{framework_of(source, options)}")
    with module.open_model(source, options, scratch, step_code) as found:
        found.export = source if source.manifest.kind == "export" else None
        yield found
