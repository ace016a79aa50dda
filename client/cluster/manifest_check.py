"""Finds what would make a manifest fail or hang, by its fields and by a dry run."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kfp_trainjob.client.target import Target, kubernetes_api
from kfp_trainjob.contract.errors import Error, UsageError
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.launcher import kinds
from kfp_trainjob.launcher.kinds.rayjob import CLUSTERS
from kfp_trainjob.launcher.kube.client import Api, ApiError
from kfp_trainjob.launcher.kube.objects import BESIDE
from kfp_trainjob.launcher.manifests import lint, migrate
from kfp_trainjob.launcher.manifests.lint import document as reading
from kfp_trainjob.launcher.manifests.lint.document import (
    ERROR,
    NOTE,
    WARNING,
    Document,
    Remark,
    Where,
)
from kfp_trainjob.launcher.preflight.checks import ClusterChecks


def check(path: Path, target: Target | None) -> list[Remark]:
    """Without a target, no cluster is asked."""
    documents = reading.parse(reading.load(path), path.name)
    remarks = lint.review(documents)
    if target and not any(r.level == ERROR and r.is_certain for r in remarks):
        site = target.effective_site()
        try:
            api = kubernetes_api(site)
            api.call("GET", "/version", patience=0)
            found = [r for document in documents for r in _dry_run(api, document, documents)]
            remarks = [*remarks, *found] if found else list(map(_accepted, remarks))
        except Error as error:
            logger.info(f"note: There was no dry run on a cluster. {error.message}")
    return remarks


def _accepted(remark: Remark) -> Remark:
    """Return a finding as it stands once the cluster has accepted the whole file."""
    if remark.level != ERROR:
        return remark
    if remark.spoils:
        message = "This cluster accepts it, though the releases that are known here do not."
        return replace(remark, level=NOTE, message=message, fix="")
    return replace(remark, level=WARNING)


def _dry_run(api: Api, document: Document, beside: list[Document]) -> Iterator[Remark]:
    """Make a dry run of the document as `train` would send it to this cluster."""
    resource = {**BESIDE, "RayCluster": CLUSTERS}.get(document.kind)
    is_job = kinds.of(document.body) is not None
    if not is_job and resource is None:
        return
    cluster = ClusterChecks(api, document.kind if is_job else "TrainJob")
    try:
        if is_job or document.kind.endswith("Runtime"):
            cluster.find_kind()
        body = migrate.for_cluster(document.body, cluster.kind, cluster.facts.schema)
        query = {"dryRun": "All", "fieldValidation": "Strict"}
        api.call("POST", api.path(resource or cluster.kind.resource), query, body, patience=5)
    except UsageError as error:
        yield document.remark(ERROR, ("kind",), error.message, error.fix)
    except ApiError as error:
        is_denied = "denied the request" in error.message
        # A dry run makes nothing, so a webhook misses a runtime that is in the same file.
        if error.status == 409 or (
            is_denied
            and "not found" in error.message
            and any(d.kind.endswith("Runtime") for d in beside)
        ):
            return
        if error.status in (400, 422) or is_denied:
            yield document.remark(
                ERROR, _field(error.message), error.message, "Correct what it names."
            )
        else:
            yield document.remark(NOTE, ("kind",), f"It had no dry run. {error.message}", "")


def _field(message: str) -> Where:
    found = re.search(r"\b(?:spec|metadata)(?:\.\w+|\[\d+\])+", message)
    parts = re.findall(r"\w+", found[0]) if found else ["spec"]
    return tuple(int(part) if part.isdecimal() else part for part in parts)
