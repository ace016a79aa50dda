"""Which KFP server a client talks to, and as whom."""

import os
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from kfp.client import (
    KF_PIPELINES_SA_TOKEN_ENV,
    KF_PIPELINES_SA_TOKEN_PATH,
    ServiceAccountTokenVolumeCredentials,
)

from kfp_trainjob.components._dsl import kfp_internals
from kfp_trainjob.contract import env, uris
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.secrets import credential_files, transport

IN_CLUSTER = "http://ml-pipeline.kubeflow.svc.cluster.local:8888"
HOW = (
    f"Give a token in ${env.HOST_TOKEN} or token_file (--token-file), or your browser's session "
    f"cookie in ${env.HOST_COOKIE}."
)


@dataclass(frozen=True)
class Login:
    """What the user gave. The environment supplies the rest."""

    host: str | None = None
    token_file: str = ""
    ca_file: str = ""


def host(login: Login) -> str:
    given = login.host or os.environ.get(kfp_internals.KF_PIPELINES_ENDPOINT_ENV)
    if not given and not os.environ.get("KUBERNETES_SERVICE_HOST"):
        raise UsageError(
            "No KFP server is named.",
            fix=f"Give host (--host), or set ${kfp_internals.KF_PIPELINES_ENDPOINT_ENV}.",
        )
    # As copied from the browser, it ends with the UI's own route.
    url = re.split(r"[#?]", given or IN_CLUSTER)[0].strip().rstrip("/")
    if uris.has_credentials(url):
        raise UsageError("The server's address holds credentials.", fix=HOW)
    if not re.fullmatch(r"(?i)https?://(\[[0-9a-f:]+\]|[\w.-]+)(:\d{1,5})?(/\S*)?", url):
        raise UsageError(
            f"{url!r} is not the address of a KFP server.",
            fix="Write it as http://localhost:8080 or https://kubeflow.example.com/pipeline.",
        )
    scheme, _, rest = url.partition("://")
    return f"{scheme.lower()}://{rest}"


def settings(url: str, login: Login) -> dict[str, object]:
    """Return the arguments with which the kfp client logs in."""
    name = urlsplit(url).hostname or ""
    is_inside = transport.is_service(name)
    found: dict[str, object] = {}
    account = os.environ.get(KF_PIPELINES_SA_TOKEN_ENV)
    if login.token_file:
        found["credentials"] = _TokenFile(login.token_file)
    elif token := os.environ.get(env.HOST_TOKEN):
        found["existing_token"] = credential_files.parse_token(token, f"${env.HOST_TOKEN}")
    elif account or (is_inside and os.path.exists(KF_PIPELINES_SA_TOKEN_PATH)):
        found["credentials"] = _TokenFile(account or KF_PIPELINES_SA_TOKEN_PATH)
    if cookie := os.environ.get(env.HOST_COOKIE, "").strip():
        found["cookies"] = cookie = re.sub(r"(?i)^cookie: *", "", cookie)
        if not re.fullmatch(r"[\w.-]+=[ -~]+", cookie):
            raise UsageError(
                f"${env.HOST_COOKIE} is not a cookie.",
                fix="Write its name and value on one line, as in oauth2_proxy_kubeflow=VALUE.",
            )
    if found:
        transport.check(url, "Your cookie" if found.keys() == {"cookies"} else "Your token")
    if login.ca_file:
        found["ssl_ca_cert"] = credential_files.check_ca(login.ca_file, "ca_file (--ca-file)")
    return found


class _TokenFile(ServiceAccountTokenVolumeCredentials):  # type: ignore[misc]
    """Reads the file for each request, since a projected token is replaced within the hour."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._get_token()

    def _get_token(self) -> str:
        return credential_files.read_token(self._path, HOW)
