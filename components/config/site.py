"""What differs between installations, and must be fixed when a pipeline is compiled."""

import contextvars
import dataclasses
import json
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kfp_trainjob.components.config import fields, validators
from kfp_trainjob.components.config.job_options import JobSettings
from kfp_trainjob.contract import env as variables
from kfp_trainjob.contract import params, uris
from kfp_trainjob.contract.errors import UsageError, choices
from kfp_trainjob.contract.params import Object
from kfp_trainjob.contract.pod.stock_images import STOCK_IMAGES
from kfp_trainjob.contract.secrets import secret_guard
from kfp_trainjob.contract.util import decoding

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

__all__ = ["Site"]

_FORMAT_VERSION = 1
_MAX_BYTES = 64 * 1024
_MIN_LEASE_SECONDS = 10
_GROUP = 1000  # That of our images.
# tomllib takes quadratic time and memory for one.
_DEEP_KEY = re.compile(
    rf"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){{{params.MAX_DEPTH}}}"""
)
_TABLES = {
    "images": ("launcher", "runtime", "tensorflow", "mpi", "ray"),
    "s3": ("endpoint", "region", "secret"),
    "mlflow": ("uri", "experiment"),
    "api": ("url", "token_file", "ca_file", "secret", "insecure_skip_tls_verify"),
}
_KEYS = {"secret": validators.object_name, "insecure_skip_tls_verify": validators.switch}


@dataclass(frozen=True, kw_only=True)
class Site(JobSettings):
    """An installation's settings, as in a site file (docs/site.md). It holds no secret values."""

    storage: str = ""
    namespace: str = ""
    lease_seconds: int = 300
    requirement: str = ""
    pip_index: str = ""
    kfp_version: str = ""
    group: int | bool | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    images: Mapping[str, str] = field(default_factory=dict)
    s3: Mapping[str, str] = field(default_factory=dict)
    api: Object = field(default_factory=dict)
    mlflow: Mapping[str, str] = field(default_factory=dict)
    tensorboard: bool = False

    def __post_init__(self) -> None:
        secret_guard.check(vars(self))
        if isinstance(self.storage, os.PathLike):
            object.__setattr__(self, "storage", os.fspath(self.storage))
        for name in ("storage", "requirement", "pip_index"):
            validators.public_text(getattr(self, name), name)
        validators.object_name(self.namespace, "namespace")
        kfp_release(self)
        if self.group is not None and self.group is not False:
            validators.whole(self.group, "group", 0)
        for name in fields.rules(JobSettings):
            object.__setattr__(self, name, fields.check_one(JobSettings, name, getattr(self, name)))
        object.__setattr__(self, "env", validators.environment(self.env, "env"))
        for table, known in _TABLES.items():
            for key, value in validators.table(getattr(self, table), table, known).items():
                _KEYS.get(key, validators.public_text)(value, f"{table}.{key}")
        if self.storage:
            uris.parse_storage(self.storage)
        if not self.s3.get("endpoint", "http://").startswith(("http://", "https://")):
            raise UsageError("s3.endpoint has no scheme.", fix="Start it with http:// or https://.")
        if self.mlflow and not self.mlflow.get("uri", "").startswith(("http://", "https://")):
            raise UsageError("[mlflow] has no uri.", fix='Set uri = "https://host" there.')
        validators.switch(self.tensorboard, "tensorboard")
        _check_api(self.api)
        if 0 < validators.whole(self.lease_seconds, "lease_seconds", 0) < _MIN_LEASE_SECONDS:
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
            text = decoding.decode(content, str(path), among=decoding.WESTERN)
            if _DEEP_KEY.search(text):
                raise ValueError(f"a key in it has over the limit of {params.MAX_DEPTH} parts")
            settings = tomllib.loads(re.sub(r"\r\n?", "\n", text))
        except (OSError, ValueError, RecursionError) as error:
            raise UsageError(
                f"Cannot read the site file {path}: {getattr(error, 'strerror', error)}.",
                fix='Give a TOML file with lines such as storage = "s3://bucket/prefix".',
            ) from error
        try:
            return from_settings(settings)
        except UsageError as error:
            raise UsageError(f"In the site file {path}: {error.message}", fix=error.fix) from error


# While a `Client` builds a pipeline, this is the site of the steps that name none.
DEFAULT_SITE = contextvars.ContextVar[Site | None]("default site", default=None)


def _check_api(api: Object) -> None:
    if api.keys() - {"insecure_skip_tls_verify"} and not api.get("url", "").startswith("https://"):
        raise UsageError(
            "[api] has no https:// url, and a token is never sent without TLS.",
            fix='Set url = "https://host:port" there, or remove [api] to use a kubeconfig.',
        )
    if api.get("ca_file") and api.get("insecure_skip_tls_verify"):
        raise UsageError("[api] has a ca_file, and also skips the TLS check.", fix="Remove one.")


def from_settings(settings: Object) -> Site:
    given = _lowered(settings)
    secret_guard.check({name: value for name, value in given.items() if name != "api"})
    for table in _TABLES:
        if isinstance(given.get(table), dict):
            given[table] = _lowered(given[table])
    version = validators.whole(given.pop("version", _FORMAT_VERSION), "version", 1)
    if version > _FORMAT_VERSION:
        message = f"version is {version}, and this release reads up to {_FORMAT_VERSION}."
        raise UsageError(message, fix="Upgrade kfp-trainjob.")
    known = [setting.name for setting in dataclasses.fields(Site)]
    if unknown := given.keys() - set(known):
        key = min(unknown)
        homes = [table for table, keys in _TABLES.items() if key in keys]
        fix = f"Put it under [{homes[0]}]." if homes else choices(key, known)
        raise UsageError(f"{key!r} is not a setting.", fix=fix)
    for table, keys in _TABLES.items():
        if table == "api" and isinstance(given.get(table), dict) and "token" in given[table]:
            raise UsageError(
                "[api] holds a token, which would be compiled into the YAML.",
                fix=f"Use token_file or secret there, or set ${variables.API_TOKEN}.",
            )
        for key in given[table] if isinstance(given.get(table), dict) else ():
            if key in known and key not in keys:
                raise UsageError(f"{key!r} is under [{table}].", fix="Move it above every [table].")
    return Site(**given)


def encode_site(site: Site) -> str:
    """Return the settings that differ from the defaults as JSON, or an empty string for none."""
    defaults = vars(Site())
    changed = {
        name: value
        for name, value in vars(site).items()
        if value != defaults[name] or type(value) is not type(defaults[name])
    }
    return params.encode(params.plain(changed, "site")) if changed else ""


def _lowered(settings: Object) -> Object:
    lowered = {key.lower().replace("-", "_"): value for key, value in settings.items()}
    if len(lowered) < len(settings):
        raise UsageError("A setting is there twice, in two spellings.", fix="Remove one.")
    return lowered


def choose_site(site: "Site | str | os.PathLike[str] | None") -> Site:
    if isinstance(site, Site):
        return site
    if site:
        return Site.load(site)
    return DEFAULT_SITE.get() or from_variable(os.environ.get(variables.SITE, ""))


def to_variable(site: Site) -> str:
    """Return a value of $KFP_TRAINJOB_SITE for a site that has no file."""
    return json.dumps(params.plain(vars(site), "site"))


def from_variable(value: str) -> Site:
    if value.startswith('{"'):
        return from_settings(params.decode(value, "site"))
    return Site.load(value) if value else Site()


def kfp_release(site: Site) -> tuple[int, int] | None:
    if site.kfp_version == "":
        return None
    # As a number, 2.20 would be 2.2.
    text = site.kfp_version.strip() if isinstance(site.kfp_version, str) else ""
    if not (found := re.fullmatch(r"v?(2)\.(\d+)(\.\S+)?", text)):
        fix = 'Give a release of KFP 2 in quotes, such as "2.15".'
        raise validators.wrong("kfp_version", site.kfp_version, fix)
    return int(found[1]), int(found[2])


def is_older_than(site: Site, release: tuple[int, int]) -> bool:
    """Say whether the site declares a KFP that is older."""
    return (kfp_release(site) or release) < release


def group_of(site: Site) -> int | None:
    """Return the group through which pods share a PVC, or None to leave their ids alone."""
    if site.group is False:
        return None
    return _GROUP if site.group is None else int(site.group)


def image_for(site: Site, role: str) -> str:
    return site.images.get(role) or STOCK_IMAGES[role]
