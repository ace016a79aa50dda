"""Finds what would make a job's manifest fail or hang, without a cluster."""

import copy
from dataclasses import replace
from typing import Any

from kfp_trainjob.launcher import kinds
from kfp_trainjob.launcher.finding import Finding, Level
from kfp_trainjob.launcher.lint import fields, rules
from kfp_trainjob.launcher.lint.document import Document


def review(documents: list[Document]) -> list[Finding]:
    """Apply the general lint rules and those of each document's adapter."""
    findings: list[Finding] = []
    valid, faults = [], 0
    for document in map(_with_rules, documents):
        found = []
        for finding in fields.check(document):
            found.append(finding)
            faults += finding.level is Level.ERROR and finding.breaks_schema
            if faults == fields.MAX_FAULTS:
                message = f"The check ends here, after {fields.MAX_FAULTS} errors."
                last = replace(finding, level=Level.NOTE, message=message, fix="")
                return [*_in_order(findings + found), last]
        breaking = [finding for finding in found if finding.breaks_schema]
        # The spec's rules rely on its types, and would only report a misplaced block again.
        if not breaking:
            valid.append(document)
        elif not any(each.is_certain for each in breaking) and _fails_without(document, breaking):
            found = [replace(finding, is_certain=True) for finding in found]
        findings += [*found, *rules.check_text(document)]
    return _in_order(findings + [f for each in valid for f in rules.check_spec(each, valid)])


def _with_rules(document: Document) -> Document:
    if (kind := kinds.related_to(document.body)) is None:
        return document
    is_job = document.kind == kind.name
    return replace(document, rules=kind.lint_rules(document.kind), is_job=is_job)


def _fails_without(document: Document, unknown: list[Finding]) -> bool:
    """Return whether the document is invalid without its unknown fields, so they are misplaced."""
    body = copy.deepcopy(document.body)
    for *path, key in {finding.where for finding in unknown}:
        holder: Any = body
        for part in path:
            holder = holder[part]
        if isinstance(holder, dict):
            del holder[key]
    found = rules.check_spec(replace(document, body=body), [])
    return any(f.level is Level.ERROR and f.is_certain and not f.is_auto_fixed for f in found)


def _in_order(findings: list[Finding]) -> list[Finding]:
    return sorted(dict.fromkeys(findings), key=lambda finding: finding.line)
