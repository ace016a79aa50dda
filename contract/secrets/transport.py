"""Allows a credential to be sent without TLS only to this computer or within a cluster."""

import ipaddress
import os
import re
import socket
from pathlib import Path
from urllib.parse import urlsplit

from kfp_trainjob.contract.errors import UsageError

_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
# No public name ends with one of these.
_SERVICE = re.compile(r"([\w-]+\.)+(svc|svc\.cluster\.local)|[\w-]+\.kubeflow")


def check(url: str, what: str) -> None:
    """Refuse to send `what`, such as "Your token", where others could read it on the way."""
    parts = urlsplit(url)
    name = (parts.hostname or "").removesuffix(".")
    if parts.scheme == "https" or _is_loopback(name) or is_service(name) or _leads_to_service(name):
        return
    raise UsageError(
        f"{what} would be sent to {name or 'that server'} without TLS.",
        fix="Use https://, a port-forward to localhost, or in a cluster NAME.NAMESPACE.svc.",
    )


def is_service(name: str) -> bool:
    return _SERVICE.fullmatch(name) is not None


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def _leads_to_service(name: str) -> bool:
    """`mlflow.tools` may be a service or a public name, so a pod asks its cluster's DNS."""
    if not name or "KUBERNETES_SERVICE_HOST" not in os.environ:
        return False
    try:
        short = name.partition(".svc.")[0]
        if "." not in short:
            short += f".{_NAMESPACE.read_text().strip()}"
        return socket.gethostbyname(f"{short}.svc") == socket.gethostbyname(name)
    except (OSError, UnicodeError):
        return False
