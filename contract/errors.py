"""Errors that say what happened, what was seen and what to change."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any


class Error(Exception):
    """The base of every error that kfp-trainjob raises on purpose."""

    exit_status = 1

    def __init__(self, message: str, *, fix: str = "", evidence: str = "") -> None:
        super().__init__(message)
        self.message, self.fix, self.evidence = message, fix, evidence

    def __str__(self) -> str:
        return f"{self.message} {self.fix}".rstrip() + f"\n{self.evidence}".rstrip()

    def report(self) -> str:
        """For the end of a log, where people look first: the evidence, then the verdict."""
        sentence = f"error: {self.message} {self.fix}".rstrip()
        return f"{self.evidence.rstrip()}\n{sentence}" if self.evidence else sentence

    def as_dict(self) -> dict[str, Any]:
        """For `revive`, in another process."""
        fields = {"message": self.message, "fix": self.fix, "evidence": self.evidence}
        return {**fields, "bad_input": isinstance(self, UsageError)}


class UsageError(Error):
    """Bad input: nothing ran, or what ran cannot succeed until the input changes."""

    exit_status = 2


class JobFailed(Error):
    """A job started and did not finish."""


class StorageError(Error):
    """Storage could not be read or written."""


class IntegrityError(StorageError):
    """What is stored differs from what was committed."""


class Superseded(StorageError):
    """A later attempt writes there now."""


class Stopped(Error):
    """A signal asked this process to stop."""

    exit_status = 143


def revive(fields: Mapping[str, Any]) -> Error:
    kind = UsageError if fields["bad_input"] else Error
    return kind(fields["message"], fix=fields["fix"], evidence=fields["evidence"])


def check_whole(value: object, name: str, *, least: int) -> None:
    if type(value) is not int or value < least:
        raise UsageError(f"{name} is {value!r}.", fix=f"Give a whole number, {least} or more.")


def choices(given: object, known: Iterable[str]) -> str:
    """The fix for an unknown name: the nearest known one, and the full list."""
    names = sorted(known)
    if not names:
        return "There are none to choose from."
    lowered = {name.lower(): name for name in names}
    nearest = difflib.get_close_matches(str(given).lower(), lowered, n=1)
    hint = f"Did you mean {lowered[nearest[0]]!r}? " if nearest else ""
    return f"{hint}Choose from: {', '.join(names)}."
