"""The kfp client, with time limits, paging and errors that say what to do."""

from __future__ import annotations

import contextlib
import json
import ssl
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import kfp
import urllib3
from kfp_server_api import ApiException

from kfp_trainjob.client.server import auth
from kfp_trainjob.client.server.releases import Release
from kfp_trainjob.components._dsl import kfp_internals
from kfp_trainjob.contract.errors import Error, UsageError
from kfp_trainjob.contract.util.retry import poll

_TIMEOUT = urllib3.Timeout(connect=5, read=60)
_HEALTH_PAUSES = (0.5, 1, 2, 4)
_FILTERS = threading.Lock()  # The warning filters are global.
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")

# The actions whose refusals have a fix of their own.
ANSWER, TAKE_PIPELINE = "answer", "take the pipeline"


class ServerRefused(Error):
    """The server answered, and did not do it."""

    def __init__(self, status: int, message: str, fix: str) -> None:
        super().__init__(message, fix=fix)
        self.status = status


class ServerUnreachable(Error):
    """There was no answer, so a change may or may not have been made."""


class _Client(kfp.Client):  # type: ignore[misc]
    def get_kfp_healthz(self, sleep_duration: int = 0) -> types.SimpleNamespace:
        """The stock constructor would ask for 25 s with no time limit, and write to ~/.config."""
        return types.SimpleNamespace(multi_user=False)


class Server:
    def __init__(self, login: auth.Login, namespace: str) -> None:
        self.host = auth.host(login)
        with _FILTERS, warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            self.client = _Client(host=self.host, **auth.settings(self.host, login))
        rest = kfp_internals.rest_client(self.client)
        self._pool, rest.pool_manager = rest.pool_manager, self
        self.release_warning = ""  # A feature that the server may lack, to explain a refusal.
        health = self._health()
        self.release = Release.read(health)
        self.namespace = self._choose(namespace) if health.get("multi_user") else None

    def link(self, route: str) -> str:
        query = f"?ns={self.namespace}" if self.namespace else ""
        return f"{kfp_internals.ui_url(self.client)}/{query}#/{route}"

    def call(self, action: str, method: Callable[..., Any], *args: object, **named: object) -> Any:
        try:
            return method(*args, **named)
        except ApiException as error:
            raise self._explain(action, error) from error

    def each(self, what: str, method: Callable[..., Any], **named: object) -> Iterator[Any]:
        """Yield the items of every page. `what` is the reply's field that holds them."""
        token = ""
        while True:
            action = f"list the {what.replace('_', ' ')}"
            page = self.call(action, method, page_token=token, page_size=100, **named)
            yield from getattr(page, what) or []
            if not (token := page.next_page_token):
                return

    def experiment(self, name: str) -> str:
        def find() -> str | None:
            query = {"namespace": self.namespace, "filter": equal("display_name", name)}
            listing = self.client.experiments.experiment_service_list_experiments
            return next((e.experiment_id for e in self.each("experiments", listing, **query)), None)

        create = self.client.experiments.experiment_service_create_experiment
        body = {"display_name": name, **({"namespace": self.namespace} if self.namespace else {})}
        return find_or_make(find, lambda: self.call("add the experiment", create, body))[0]

    def request(self, method: str, url: str, **options: Any) -> urllib3.BaseHTTPResponse:
        """Stands in for the client's pool, which follows redirects and takes any page for JSON."""
        # Only a connection that was never made is tried again: the rest may have had its effect.
        retries = urllib3.Retry(connect=1, read=method == "GET", other=0, redirect=False)
        options |= {"timeout": _TIMEOUT, "retries": retries, "redirect": False}
        try:
            reply: urllib3.BaseHTTPResponse = self._pool.request(method, url, **options)
        except urllib3.exceptions.HTTPError as error:
            raise self._unreachable(getattr(error, "reason", None) or error) from error
        is_page = 200 <= reply.status < 300 and not reply.data.lstrip().startswith(b"{")
        if 300 <= reply.status < 400 or is_page:
            target = urlsplit(reply.headers.get("Location", ""))
            what = f"a redirect to {target.netloc}{target.path}" if not is_page else "a web page"
            raise UsageError(
                f"{self.host} answered with {what}, as a login does, and not as KFP's API.",
                fix=f"{auth.HOW} Behind Kubeflow's dashboard, the address ends with /pipeline.",
            )
        return reply

    def _health(self) -> dict[str, object]:
        """The UI waits a second for the API server, and then answers without what it lacks."""
        api = self.client.healthzs
        for _ in poll(_HEALTH_PAUSES):
            self.call(ANSWER, api.healthz_service_get_healthz)
            # The client's own type drops the release.
            health: dict[str, object] = json.loads(api.api_client.last_response.data)
            if "multi_user" in health or "apiServerReady" not in health:
                return health
        raise ServerUnreachable(
            f"The UI at {self.host} gets no answer from KFP's API server in time.",
            fix="Try again when it is back, or give the API server's own address.",
        )

    def _choose(self, given: str) -> str:
        """Choose a namespace. Without one, the pipeline would be shared with every user."""
        chosen = given or self.client.get_user_namespace()
        if not chosen and _POD_NAMESPACE.exists():
            chosen = _POD_NAMESPACE.read_text().strip()
        if not chosen:
            raise UsageError(
                f"{self.host} is a multi-user installation, and no namespace is given.",
                fix="Name your profile as namespace (-n), or in the site file.",
            )
        return str(chosen)

    def _unreachable(self, cause: Exception) -> Error:
        said = str(cause).rpartition("): ")[2].rstrip(".")
        if any(isinstance(each, ssl.SSLCertVerificationError) for each in cause.args):
            return UsageError(
                f"The certificate of {self.host} is not trusted: {said}.",
                fix="Give its CA as ca_file (--ca-file), and use the certificate's host name.",
            )
        return ServerUnreachable(
            f"The KFP server at {self.host} cannot be reached: {said}.",
            fix="Check the address and its scheme, and that any port-forward is running.",
        )

    def _explain(self, action: str, error: ApiException) -> Error:
        said = error.reason
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            body = json.loads(error.body)
            said = body.get("message") or body.get("error_message") or body.get("error") or said
        said = " ".join(str(said).split()).rstrip(".")[:600]
        failed = "let you in" if error.status == 401 else action
        message = f"The KFP server at {self.host} did not {failed}: {said} ({error.status})."
        if error.status in (502, 503, 504):
            return ServerUnreachable(message, fix="Try again when it is back.")
        access = f"Check that your account may edit that namespace (-n). {auth.HOW}"
        fixes = {401: f"Log in again. {auth.HOW}", 403: access}
        if action == ANSWER:
            fixes[404] = "Give the address of KFP v2's UI. In Kubeflow it ends with /pipeline."
        if action == TAKE_PIPELINE:  # An upload that is not allowed gets a bare 400.
            fixes[400] = f"If that names no fault in the pipeline: {access}"
        hint = self.release_warning if error.status in (400, 500) else ""
        return ServerRefused(error.status, message, f"{hint} {fixes.get(error.status, '')}".strip())


def equal(key: str, value: str) -> str:
    return json.dumps({"predicates": [{"operation": 1, "key": key, "stringValue": value}]})


def find_or_make(find: Callable[[], str | None], make: Callable[[], object]) -> tuple[str, bool]:
    """Return an object's id, and whether this call made it and not a concurrent client."""
    if found := find():
        return found, False
    is_ours = True
    try:
        make()
    except ServerRefused as error:
        if error.status != 409:
            raise
        is_ours, conflict = False, error
    for _ in poll([0.5, 2]):  # KFP's Kubernetes store lists from a cache.
        if found := find():
            return found, is_ours
    if is_ours:
        raise Error("The KFP server does not list what it has just accepted.", fix="Try again.")
    raise Error(conflict.message, fix="Something that you cannot list has that name: use another.")
