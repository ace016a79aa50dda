"""Where a step runs and stores: what was compiled in, unless its environment says otherwise."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kfp_trainjob.components.config import validators
from kfp_trainjob.components.config.site import Site, from_settings, from_variable
from kfp_trainjob.contract import env, params, uris
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.storage.settings import StorageSettings

LOCAL, KUBERNETES = "local", "kubernetes"


@dataclass(frozen=True)
class Context:
    site: Site
    backend: str
    in_pod: bool  # This step is a pod of a KFP run. Never inferred: a notebook is a pod too.
    storage: uris.Location

    @classmethod
    def read(cls, compiled_site: str, environ: Mapping[str, str]) -> "Context":
        asked = environ.get(env.BACKEND)
        in_pod = not asked
        backend = validators.one_of(asked or KUBERNETES, "backend", (LOCAL, KUBERNETES))
        if environ.get(env.SITE) and (not in_pod or not compiled_site):
            site = from_variable(environ[env.SITE])
        else:
            site = from_settings(params.decode(compiled_site or "{}", "site"))
        if not in_pod and environ.get(env.NAMESPACE):
            site = replace(site, namespace=environ[env.NAMESPACE])

        storage = environ.get(env.STORAGE) or site.storage
        on_pvc = bool(site.storage) and uris.parse(site.storage).scheme == "pvc"
        if backend == LOCAL and not environ.get(env.STORAGE) and (on_pvc or not storage):
            storage = uris.DEFAULT_STORAGE
        if not storage:
            raise UsageError(
                "No storage is set, so the job's checkpoint has nowhere to go.",
                fix='Set storage = "pvc://claim/path" or "s3://bucket/prefix" in a site file, and '
                "pass that with --site. To train on this computer, use `kfp-trainjob run`.",
            )
        return cls(site, backend, in_pod, uris.parse_storage(storage))

    @property
    def reaches_storage(self) -> bool:
        """Whether the step that waits for a job can open the storage. That step mounts no PVC."""
        return self.backend == LOCAL or self.storage.scheme == "s3"

    @property
    def tracking(self) -> dict[str, object]:
        settings = {"mlflow": dict(self.site.mlflow), "tensorboard": self.site.tensorboard}
        return {name: value for name, value in settings.items() if value}

    @property
    def storage_settings(self) -> StorageSettings:
        return StorageSettings(self.storage, self.s3_variables(for_pods=False))

    def s3_variables(self, *, for_pods: bool) -> dict[str, str]:
        """This computer may reach the server by another address, such as a forwarded port."""
        own = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        endpoints = [self.site.s3.get("endpoint"), own]
        endpoint = next(filter(None, endpoints if for_pods or self.in_pod else endpoints[::-1]), "")
        settings = {env.S3_ENDPOINT: endpoint, env.S3_REGION: self.site.s3.get("region", "")}
        return {name: value for name, value in settings.items() if value}
