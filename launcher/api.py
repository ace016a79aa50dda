"""Calls to the Kubernetes API, as plain JSON, that ride out its bad moments."""

import calendar
import contextlib
import email.utils
import json
import os
import random
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import urllib3
from kubernetes import client, config
from kubernetes.client.exceptions import ApiException

from kfp_trainjob.contract.errors import Error, UsageError

Object = dict[str, Any]

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# Before the first answer, silence means a wrong address. After it, a restart to wait out.
_PATIENCE_AT_FIRST, _PATIENCE_LATER = 8.0, 300.0
_CONNECT_SECONDS, _READ_SECONDS = 5, 30


@dataclass(frozen=True)
class Resource:
    api_version: str
    plural: str
    namespaced: bool = True

    @property
    def root(self) -> str:
        return f"/apis/{self.api_version}" if "/" in self.api_version else "/api/v1"


PODS = Resource("v1", "pods")
CONFIG_MAPS = Resource("v1", "configmaps")
JOBS = Resource("batch/v1", "jobs")


class ApiError(Error):
    def __init__(self, status: int, message: str, *, fix: str = "") -> None:
        super().__init__(message, fix=fix)
        self.status = status  # 0 when there was no answer.

    @property
    def is_passing(self) -> bool:
        return self.status in (0, 408, 429) or self.status >= 500


class Api:
    def __init__(self, namespace: str = "") -> None:
        self._client, own_namespace = _connect()
        self.namespace = namespace or own_namespace
        self._answered = False
        self._clock_offset = 0.0

    def now(self) -> float:
        """The server's time, to within a second. Its clock decides when a lease ends."""
        return time.monotonic() + self._clock_offset

    def path(self, resource: Resource, name: str = "") -> str:
        scope = f"/namespaces/{self.namespace}" if resource.namespaced else ""
        return f"{resource.root}{scope}/{resource.plural}/{name}".rstrip("/")

    def get(self, resource: Resource, name: str) -> Object | None:
        with ignoring(404):
            return self.call("GET", self.path(resource, name))
        return None

    def list(self, resource: Resource, **query: str) -> list[Object]:
        return list(self.call("GET", self.path(resource), query)["items"])

    def create(self, resource: Resource, body: Object) -> Object:
        """Names are derived, so an object that exists already is the one that was asked for."""
        while True:
            with ignoring(409):
                # Without Strict, a field that this server does not know is dropped in silence.
                return self.call("POST", self.path(resource), {"fieldValidation": "Strict"}, body)
            if found := self.get(resource, body["metadata"]["name"]):
                return found

    def patch(self, resource: Resource, name: str, changes: Object) -> Object:
        return self.call("PATCH", self.path(resource, name), body=changes)

    def delete(
        self, resource: Resource, name: str, policy: str = "Background", patience: float = 10
    ) -> None:
        with ignoring(404):
            body = {"propagationPolicy": policy}
            self.call("DELETE", self.path(resource, name), body=body, patience=patience)

    def call(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: Object | None = None,
        patience: float | None = None,
    ) -> Object:
        if patience is None:
            patience = _PATIENCE_LATER if self._answered else _PATIENCE_AT_FIRST
        deadline, pauses = time.monotonic() + patience, backoff()
        while True:
            try:
                response = self.open(method, path, query, body)
                with self._translated():
                    reply: Object = json.loads(response.read())
                return reply
            except ApiError as error:
                if not error.is_passing or time.monotonic() >= deadline:
                    raise
                time.sleep(next(pauses))

    def open(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: Object | None = None,
        silence: int = _READ_SECONDS,
    ) -> urllib3.HTTPResponse:
        """One try, and the reply unread. `silence` is how long it may send nothing."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"

        def send() -> urllib3.HTTPResponse:
            with self._translated():
                response: urllib3.HTTPResponse = self._client.call_api(
                    path,
                    method,
                    query_params=list((query or {}).items()),
                    header_params={"Accept": "application/json, */*", "Content-Type": kind},
                    body=body,
                    auth_settings=["BearerToken"],
                    _return_http_data_only=True,
                    _preload_content=False,
                    _request_timeout=(_CONNECT_SECONDS, silence),
                )
            return response

        try:
            response = send()
        except ApiError as error:
            if error.status != 401:
                raise
            self._client, _ = _connect()  # The token may have been replaced since it was read.
            response = send()
        self._answered = True
        date = response.headers.get("Date")
        now = email.utils.parsedate_to_datetime(date).timestamp() if date else time.time()
        self._clock_offset = now - time.monotonic()
        return response

    def chunks(self, response: urllib3.HTTPResponse) -> Iterator[bytes]:
        with self._translated(), contextlib.closing(response):
            yield from iter(lambda: response.read1(65536), b"")

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        host = self._client.configuration.host
        try:
            yield
        except ApiException as error:
            try:
                message = json.loads(error.body)["message"]
            except (ValueError, KeyError, TypeError):
                message = " ".join(str(error.reason).split())
            fix = "Log in to the cluster again." if error.status == 401 else ""
            raise ApiError(
                error.status, f"Kubernetes answered {error.status}: {message.rstrip('.')}.", fix=fix
            ) from error
        except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
            cause = getattr(error, "reason", None) or error
            raise ApiError(
                0,
                f"Kubernetes at {host} cannot be reached: {str(cause).rpartition(': ')[2]}.",
                fix="Check the current context, as `kubectl cluster-info` does.",
            ) from error


@contextlib.contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise


def backoff() -> Iterator[float]:
    """With jitter, so that the steps of a whole cluster do not return at the same moment."""
    pause = 0.2
    while True:
        yield pause * random.uniform(0.5, 1)
        pause = min(pause * 2, 4)


def timestamp(text: str) -> float:
    return calendar.timegm(time.strptime(text[:19], "%Y-%m-%dT%H:%M:%S"))


def _connect() -> tuple[Any, str]:
    """A kubeconfig if there is one, else this pod's own account."""
    settings = client.Configuration()
    settings.retries = False  # `call` does that, for every kind of trouble.
    files = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
    try:
        if "KUBERNETES_SERVICE_HOST" in os.environ and not any(
            map(os.path.exists, files.split(os.pathsep))
        ):
            config.load_incluster_config(settings)
            namespace = (_ACCOUNT / "namespace").read_text().strip()
        else:
            config.load_kube_config(files, client_configuration=settings, persist_config=False)
            namespace = config.list_kube_config_contexts(files)[1]["context"].get("namespace")
    except Exception as error:  # The loader lets its parsers' errors through, secrets and all.
        detail = str(error) if isinstance(error, config.ConfigException) else "it is not valid"
        raise UsageError(
            f"There is no Kubernetes context in {files}: {detail.rstrip('.')}.",
            fix="Set KUBECONFIG, or leave out --cluster to train on this computer.",
        ) from None
    return client.ApiClient(settings), namespace or "default"
