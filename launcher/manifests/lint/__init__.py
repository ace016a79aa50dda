"""Finds what makes a job's manifest fail or hang, without a cluster."""

import copy
from dataclasses import replace
from typing import Any

from kfp_trainjob.launcher.manifests.lint import fields, rules, trainjob
from kfp_trainjob.launcher.manifests.lint.document import ERROR, NOTE, Document, Remark

__all__: list[str] = []


def review(documents: list[Document]) -> list[Remark]:
    remarks: list[Remark] = []
    sound, faults = [], 0
    for document in documents:
        found = []
        for remark in fields.check(document):
            found.append(remark)
            if (faults := faults + (remark.level == ERROR and remark.spoils)) == fields.MAX_FAULTS:
                message = f"The check ends here, after {fields.MAX_FAULTS} errors."
                last = replace(remark, level=NOTE, message=message, fix="")
                return [*_in_order(remarks + found), last]
        spoilers = [remark for remark in found if remark.spoils]
        # The rules count on the types, and would only repeat a block that is misplaced.
        if not spoilers:
            sound.append(document)
        elif not any(each.is_certain for each in spoilers) and _fails_without(document, spoilers):
            found = [replace(remark, is_certain=True) for remark in found]
        remarks += [*found, *rules.of_text(document)]
    runtimes = trainjob.runtimes_among(sound)
    return _in_order(remarks + [r for each in sound for r in rules.of_meaning(each, runtimes)])


def _fails_without(document: Document, unknown: list[Remark]) -> bool:
    """Return whether the document lacks something, so that its unknown fields are not new ones."""
    body = copy.deepcopy(document.body)
    for *path, key in {remark.where for remark in unknown}:
        holder: Any = body
        for part in path:
            holder = holder[part]
        if isinstance(holder, dict):
            del holder[key]
    found = rules.of_meaning(replace(document, body=body), {})
    return any(each.level == ERROR and each.is_certain and not each.is_mended for each in found)


def _in_order(remarks: list[Remark]) -> list[Remark]:
    return sorted(dict.fromkeys(remarks), key=lambda remark: remark.line)
