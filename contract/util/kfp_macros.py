"""Finds macros, such as [[ScheduledTime]], in places where KFP does not expand them."""

import re

from kfp_trainjob.contract.errors import UsageError

_MACRO = re.compile(
    r"(?i)\[\[ *(ScheduledTime|CurrentTime|Index|RunUUID)\b[^\]]*\]\]"
    r"|\{\{ *(\$|workflow\.|pod\.|inputs\.|channel:)[^{}]*\}\}"
)
_PATH_NAME = re.compile(r"(?i)(^|_)(dir|directory|folder|path|uri|url|file|prefix|root|storage)$")


def find(text: str) -> str | None:
    match = _MACRO.search(text)
    return match[0] if match else None


def refuse(path: str, name: str) -> None:
    """Refuse a path with a macro, since every run would share one folder of that literal name."""
    if macro := find(path):
        raise UsageError(
            f"{name} holds {macro}, which KFP does not expand there.",
            fix="Remove it: each run's checkpoints and exports get a folder of their own. For a "
            "path of yours, write an f-string with dsl.PIPELINE_JOB_ID_PLACEHOLDER in the step.",
        )


def refuse_in_path(value: object, name: str) -> None:
    """Refuse a macro in a value whose text or name shows that it is a path."""
    if isinstance(value, str) and ("/" in _MACRO.sub("", value) or _PATH_NAME.search(name)):
        refuse(value, name)
