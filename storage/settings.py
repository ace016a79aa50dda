"""The settings with which the current thread opens storage.

One process may serve several sites, so a site's settings are never written to `os.environ`. A step
or a job serves one site, and gets them in its environment from the process that starts it.
"""

import contextlib
import contextvars
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from kfp_trainjob.contract import uris


@dataclass(frozen=True)
class StorageSettings:
    storage: uris.Location | None = None  # Where an `alias://` is looked up.
    # Each replaces the environment variable of that name. It may hold keys, so it is not shown.
    s3: Mapping[str, str] = field(default_factory=dict, repr=False)

    def s3_value(self, *names: str) -> str | None:
        """Return the first of these S3 variables that has a value."""
        values = (self.s3.get(name, os.environ.get(name, "")).strip() for name in names)
        return next(filter(None, values), None)


_CURRENT = contextvars.ContextVar[StorageSettings]("storage settings")


def current() -> StorageSettings:
    return _CURRENT.get(StorageSettings())


@contextlib.contextmanager
def using(settings: StorageSettings) -> Iterator[None]:
    """Apply the settings to every store that the block opens. A store keeps them afterwards."""
    token = _CURRENT.set(settings)
    try:
        yield
    finally:
        _CURRENT.reset(token)
