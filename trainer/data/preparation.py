"""How a built-in recipe prepares its data. A checkpoint records it, to be fed as it was trained."""

import dataclasses
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kfp_trainjob.contract import checkpoint_manifest, env
from kfp_trainjob.contract.errors import IntegrityError, UsageError
from kfp_trainjob.contract.manifest_details import ModelRecord
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.storage.checkpoints import commit_protocol, series
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.trainer.runtime import cache, job_context

VERSION = 2
TOKENIZER_FOLDER = f"{checkpoint_manifest.OWN_FOLDER}/tokenizer"


@dataclass(frozen=True)
class Preparation:
    version: int = VERSION  # Of the code that reads and splits the data.
    ranges: dict[str, list[float]] = field(default_factory=dict)  # Of images with over 8 bits.
    tokenizer: str = ""  # Its digest.
    is_paired: bool | None = None

    @classmethod
    def of(cls, record: ModelRecord) -> "Preparation":
        """Read it from a manifest's `model`. Release 0.1.0 recorded none."""
        stored = record.preparation or {"version": 1}
        if stored["version"] > VERSION:
            raise UsageError(
                f"The model's data is prepared in version {stored['version']}, and this release "
                f"knows those up to {VERSION}.",
                fix="Upgrade kfp-trainjob.",
            )
        return cls(**{f.name: stored[f.name] for f in dataclasses.fields(cls) if f.name in stored})

    def as_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value not in (None, "", {})}

    def stored_tokenizer(self) -> Path | None:
        """Return the folder that `fetch_tokenizer` has filled, if there is one."""
        return cache.existing(_cache_name(self.tokenizer)) if self.tokenizer else None


def of_job() -> Preparation:
    """Return the version to train with: a job that has saved goes on as it began."""
    if job := job_context.job():
        store = open_store(job.series_uri)
        for entry in series.entries(store):
            try:
                manifest = commit_protocol.read_manifest(store.under(entry.name))
            except IntegrityError:  # Resuming skips it too, and says so.
                continue
            if manifest:
                return Preparation(Preparation.of(manifest.details.model).version)
    version = int(os.environ.get(env.PREPARATION, VERSION))
    return Preparation.of(ModelRecord(preparation={"version": version}))


def fetch_tokenizer(source: Committed) -> None:
    """Put a checkpoint's tokenizer in the cache, where the digest in its record finds it."""
    names = [name for name in source.manifest.files if name.startswith(f"{TOKENIZER_FOLDER}/")]

    def fill(folder: Path) -> None:
        source.copy_to(folder / "copy", names)
        for path in (folder / "copy" / TOKENIZER_FOLDER).iterdir():
            path.rename(folder / path.name)

    if names and (digest := Preparation.of(source.manifest.details.model).tokenizer):
        cache.cached(_cache_name(digest), fill)


def _cache_name(digest: str) -> str:
    return f"tokenizers/{checkpoint_manifest.digest_of(digest)[7:39]}"
