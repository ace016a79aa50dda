"""A model of any framework, which a function of the user's loads from the checkpoint's folder."""

import contextlib
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kfp_trainjob.contract import records
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.storage.checkpoints import Committed
from kfp_trainjob.trainer import usercode
from kfp_trainjob.trainer.families.subject import Array, Format, Predict, Subject


@contextlib.contextmanager
def opened(
    source: Committed, options: Mapping[str, Any], scratch: Path, step_code: bytes | None
) -> Iterator["Loaded"]:
    record = dict(source.manifest.details.get("model") or {})
    record["load"] = options.get("load") or record["load"]
    record["params"] = {**record.get("params", {}), **(options.get("model_args") or {})}
    folder = scratch / "files"
    source.copy_to(folder, [name for name in source.manifest.files if name != records.CODE])
    (folder / records.MANIFEST).unlink()
    own_code = step_code if options.get("model_in_step_code") else None
    with usercode.of_checkpoint(source, scratch, record["load"], own_code) as code:
        yield Loaded(record, source, "its files", code, folder, _load(record, folder))


@dataclass
class Loaded(Subject):
    folder: Path
    function: Callable[[Any], Any]

    def predict(self, inputs: Any) -> Array:
        return self.as_array(self.function(inputs))

    def formats(self) -> Mapping[str, Format]:
        def write(_: Array, folder: Path) -> None:
            shutil.copytree(self.folder, folder, dirs_exist_ok=True)

        def read(folder: Path) -> Predict:
            function = _load(self.record, folder)
            return lambda batch: [self.as_array(function(batch))]

        return {"native": Format(write, read, tolerance=1e-6)}


def _load(record: Mapping[str, Any], folder: Path) -> Callable[[Any], Any]:
    loaded = usercode.resolve(record["load"])(folder, **record["params"])
    for candidate in (
        loaded,
        *(getattr(loaded, name, None) for name in ("predict_proba", "predict")),
    ):
        if callable(candidate):
            function: Callable[[Any], Any] = candidate
            return function
    raise UsageError(
        f"{record['load']} returned a {type(loaded).__name__}.",
        fix="Return a function from a batch of inputs to their outputs, or a model with predict.",
    )
