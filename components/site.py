"""What differs between installations, and must be fixed when a pipeline is compiled."""

import codecs
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from kfp_trainjob.components import _values
from kfp_trainjob.contract import env as variables
from kfp_trainjob.contract import uris
from kfp_trainjob.contract.errors import UsageError, choices

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

__all__ = ["Site"]

_FORMAT_VERSION = 1
_MAX_BYTES = 64 * 1024
_MIN_LEASE_SECONDS = 10
_TABLES = {"images": ("launcher", "runtime"), "s3": ("endpoint", "region", "secret")}


@dataclass(frozen=True, kw_only=True)
class Site:
    """An installation's settings, as in a site file (docs/site.md). It holds no secret values."""

    storage: str = ""
    runtime: str = ""
    namespace: str = ""
    queue: str = ""
    lease_seconds: int = 300
    requirement: str = ""
    pip_index: str = ""
    pull_secrets: Sequence[str] = ()
    tolerations: Sequence[Mapping[str, Any]] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    images: Mapping[str, str] = field(default_factory=dict)
    s3: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.storage, os.PathLike):
            object.__setattr__(self, "storage", os.fspath(self.storage))
        for name in ("storage", "requirement", "pip_index"):
            _values.public_text(getattr(self, name), name)
        for name in ("runtime", "namespace", "queue"):
            _values.object_name(getattr(self, name), name)
        for name in _values.sequence(self.pull_secrets, "pull_secrets"):
            _values.object_name(name, "pull_secrets")
        for table, known in _TABLES.items():
            for key, value in _values.table(getattr(self, table), table, known).items():
                _values.public_text(value, f"{table}.{key}")
        _values.object_name(self.s3.get("secret", ""), "s3.secret")
        _values.tolerations(self.tolerations, "tolerations")
        _values.labels(self.labels, "labels")
        object.__setattr__(self, "env", _values.environment(self.env, "env"))
        if self.storage:
            uris.parse(self.storage)
        if not self.s3.get("endpoint", "http://").startswith(("http://", "https://")):
            raise UsageError("s3.endpoint has no scheme.", fix="Start it with http:// or https://.")
        if 0 < _values.whole(self.lease_seconds, "lease_seconds", 0) < _MIN_LEASE_SECONDS:
            raise UsageError(
                f"lease_seconds is {self.lease_seconds}, too short to renew in time.",
                fix=f"Give {_MIN_LEASE_SECONDS} or more, or 0 for no lease.",
            )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Site":
        """Reads a site file."""
        try:
            with Path(path).expanduser().open("rb") as file:
                content = file.read(_MAX_BYTES + 1)
            if len(content) > _MAX_BYTES:
                raise ValueError(f"it is over the limit of {_MAX_BYTES // 1024} KiB")
            settings = tomllib.loads(_decode(content))
        except (OSError, ValueError, RecursionError) as error:
            raise UsageError(
                f"Cannot read the site file {path}: {getattr(error, 'strerror', error)}.",
                fix='Give a TOML file with lines such as storage = "s3://bucket/prefix".',
            ) from error
        try:
            return _from_settings(settings)
        except UsageError as error:
            raise UsageError(f"In the site file {path}: {error.message}", fix=error.fix) from error


def _decode(content: bytes) -> str:
    """As editors save it: PowerShell's `>` writes UTF-16, and older Notepads Windows-1252."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16")
    else:
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = content.decode("cp1252")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _from_settings(settings: Mapping[str, Any]) -> Site:
    given = _lowered(settings)
    for table in _TABLES:
        if isinstance(given.get(table), dict):
            given[table] = _lowered(given[table])
    version = _values.whole(given.pop("version", _FORMAT_VERSION), "version", 1)
    if version > _FORMAT_VERSION:
        raise UsageError(
            f"version is {version}, and this release reads up to {_FORMAT_VERSION}.",
            fix="Upgrade kfp-trainjob.",
        )
    known = [setting.name for setting in fields(Site)]
    for key in given.keys() - set(known):
        homes = [table for table, keys in _TABLES.items() if key in keys]
        fix = f"Put it under [{homes[0]}]." if homes else choices(key, known)
        raise UsageError(f"{key!r} is not a setting.", fix=fix)
    for table, keys in _TABLES.items():
        for key in given[table] if isinstance(given.get(table), dict) else ():
            if key in known and key not in keys:
                raise UsageError(f"{key!r} is under [{table}].", fix="Move it above every [table].")
    return Site(**given)


def _lowered(settings: Mapping[str, Any]) -> dict[str, Any]:
    lowered = {key.lower().replace("-", "_"): value for key, value in settings.items()}
    if len(lowered) < len(settings):
        raise UsageError("A setting is there twice, in two spellings.", fix="Remove one.")
    return lowered


def _settings(site: Site) -> dict[str, Any]:
    """What differs from the defaults, so that an older image meets no key that it need not."""
    defaults = Site()
    return {
        name: value
        for name, value in vars(site).items()
        if value != getattr(defaults, name) and (value or value == 0)
    }


def _choose(site: "Site | str | os.PathLike[str] | None") -> Site:
    if isinstance(site, Site):
        return site
    path = site or os.environ.get(variables.SITE)
    return Site.load(path) if path else Site()
