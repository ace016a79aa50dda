"""Finds what makes a job's manifest fail or hang, without a cluster."""

from dataclasses import replace

from kfp_trainjob.launcher.review import fields, rules, trainer
from kfp_trainjob.launcher.review.document import ERROR, NOTE, Document, Remark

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
        remarks += [*found, *rules.of_text(document)]
        # The rules count on the types, and would only repeat a block that is misplaced.
        if not any(remark.spoils for remark in found):
            sound.append(document)
    runtimes = trainer.runtimes_among(sound)
    return _in_order(remarks + [r for each in sound for r in rules.of_meaning(each, runtimes)])


def _in_order(remarks: list[Remark]) -> list[Remark]:
    return sorted(dict.fromkeys(remarks), key=lambda remark: remark.line)
