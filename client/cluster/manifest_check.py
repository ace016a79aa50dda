"""Finds what would make a manifest fail or hang, by its fields and by a dry run."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kfp_trainjob.client.target import Target, kubernetes_api
from kfp_trainjob.contract.errors import Error, UsageError
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.launcher import kinds
from kfp_trainjob.launcher.finding import Finding, Level, Where
from kfp_trainjob.launcher.kube.client import Api
from kfp_trainjob.launcher.kube.errors import ApiError
from kfp_trainjob.launcher.lint import document as reading
from kfp_trainjob.launcher.lint.document import Document
from kfp_trainjob.launcher.manifests import adapt
from kfp_trainjob.launcher.manifests.review import review
from kfp_trainjob.launcher.preflight.checks import ClusterChecks


def check(path: Path, target: Target | None) -> list[Finding]:
    """Without a target, no cluster is asked."""
    documents = reading.parse(reading.load(path), path.name)
    findings = review(documents)
    if target and not any(r.level == Level.ERROR and r.is_certain for r in findings):
        site = target.effective_site()
        try:
            api = kubernetes_api(site)
            api.call("GET", "/version", retry_seconds=0)
            found = [r for document in documents for r in _dry_run(api, document, documents)]
            findings = [*findings, *found] if found else list(map(_accepted, findings))
        except Error as error:
            logger.info(f"note: There was no dry run on a cluster. {error.message}")
    return findings


def _accepted(finding: Finding) -> Finding:
    """Return a finding as it stands once the cluster has accepted the whole file."""
    if finding.level != Level.ERROR:
        return finding
    if finding.breaks_schema:
        message = "This cluster accepts it, though the releases that are known here do not."
        return replace(finding, level=Level.NOTE, message=message, fix="")
    return replace(finding, level=Level.WARNING)


def _dry_run(api: Api, document: Document, beside: list[Document]) -> Iterator[Finding]:
    """Make a dry run of the document as `train` would send it to this cluster."""
    kind, resource = kinds.related_to(document.body), kinds.companions().get(document.kind)
    if kind and document.kind in kind.existing_objects:
        resource = kind.existing_objects[document.kind][0]
        kind = None
    if kind is None and resource is None:
        return
    cluster = ClusterChecks(api, (kind or kinds.DEFAULT).name)
    try:
        if kind:
            cluster.find_kind()
        body = adapt.migrated(document.body, cluster.kind)
        query = {"dryRun": "All", "fieldValidation": "Strict"}
        api.call("POST", api.path(resource or cluster.kind.resource), query, body, retry_seconds=5)
    except UsageError as error:
        yield document.finding(Level.ERROR, ("kind",), error.message, error.fix)
    except ApiError as error:
        is_denied = "denied the request" in error.message
        # A dry run makes nothing, so a webhook misses a runtime that is in the same file.
        has_runtime = any(each.kind in cluster.kind.companions for each in beside)
        if error.status == 409 or (is_denied and "not found" in error.message and has_runtime):
            return
        if error.is_rejection:
            where = _field(error.message)
            yield document.finding(Level.ERROR, where, error.message, "Correct what it names.")
        else:
            yield document.finding(Level.NOTE, ("kind",), f"It had no dry run. {error.message}", "")


def _field(message: str) -> Where:
    found = re.search(r"\b(?:spec|metadata)(?:\.\w+|\[\d+\])+", message)
    parts = re.findall(r"\w+", found[0]) if found else ["spec"]
    return tuple(int(part) if part.isdecimal() else part for part in parts)
