"""Finds what makes a job's manifest fail or hang, without a cluster."""

from kfp_trainjob.launcher.review import fields, rules
from kfp_trainjob.launcher.review.document import Document, Remark

__all__: list[str] = []


def review(documents: list[Document]) -> list[Remark]:
    shapes = [list(fields.check(document)) for document in documents]
    # The rules count on the types, and would only repeat a block that is misplaced.
    sound = [
        d for d, found in zip(documents, shapes, strict=True) if not any(r.spoils for r in found)
    ]
    remarks = [remark for found in shapes for remark in found]
    remarks += [remark for document in documents for remark in rules.of_text(document)]
    remarks += [remark for document in sound for remark in rules.of_meaning(document, sound)]
    return sorted(dict.fromkeys(remarks), key=lambda remark: remark.line)
