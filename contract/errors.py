"""Errors that say what happened, what was seen and what to change."""

import contextlib
import difflib
import errno
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping

from kfp_trainjob.contract.util.log import logger

_LEAST_FREE_BYTES = 2**20
_MAX_CHOICES = 200


class Error(Exception):
    """The base of every error that kfp-trainjob raises on purpose."""

    exit_status = 1
    is_cluster_fault = False  # The cause is outside the job's program, as a quota or RBAC is.
    run_id: str | None = None  # Set by `Client.run` once the run has begun.

    def __init__(self, message: str, *, fix: str = "", evidence: str = "") -> None:
        super().__init__(message)
        self.message, self.fix, self.evidence = message, fix, evidence

    def __str__(self) -> str:
        return f"{self.message} {self.fix}".rstrip() + f"\n{self.evidence}".rstrip()

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback through our code."""
        return [f"{type(self).__name__}: {self}"]

    def log(self) -> None:
        """Log the evidence and then the error, as the end of a log."""
        logger.error(f"{self.message} {self.fix}".rstrip(), extra={"evidence": self.evidence})

    def as_dict(self) -> dict[str, str]:
        """Return the fields from which `revive` rebuilds the error in another process."""
        fields = {"message": self.message, "fix": self.fix, "evidence": self.evidence}
        kind = next((each for each in _REVIVED if isinstance(self, each)), Error)
        return {**fields, "type": kind.__name__}


class UsageError(Error):
    """Bad input: nothing ran, or what ran cannot succeed until the input changes."""

    exit_status = 2


class JobFailed(Error):
    """A job started and did not finish."""


class StorageError(Error):
    """Storage could not be read or written."""


class DiskFull(StorageError):
    """A disk has no space left, or its user's quota is used up."""


class IntegrityError(StorageError):
    """What is stored differs from what was committed."""


class Superseded(StorageError):
    """A later attempt of the job has taken over this storage location."""


class Stopped(Error):
    """A signal asked this process to stop."""

    exit_status = 143


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or a notebook's interrupt ended `Client.run`. `except Exception` lets it through."""

    def __init__(self, message: str, run_id: str) -> None:
        super().__init__(message)
        self.run_id = run_id


# The public errors, which keep their type from one process to another.
_REVIVED = (UsageError, JobFailed, StorageError)


@contextlib.contextmanager
def as_cluster_fault() -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.is_cluster_fault = True
        raise


def revive(fields: Mapping[str, str]) -> Error:
    kind = next((each for each in _REVIVED if each.__name__ == fields["type"]), Error)
    return kind(fields["message"], fix=fields["fix"], evidence=fields["evidence"])


@contextlib.contextmanager
def explaining_full_disk(folder: os.PathLike[str] | str = "", fix: str = "") -> Iterator[None]:
    """Turn whatever a full disk makes the block raise into `DiskFull`.

    `folder` is where the block writes, if that is known.
    """
    try:
        yield
    except (StorageError, Stopped):
        raise
    except Exception as error:
        place = os.fspath(folder) if folder and is_full(folder) else ""
        if cause := _space_error(error):
            named = cause.filename2 or cause.filename
            place = named if isinstance(named, str) else place
        # NumPy, torch and safetensors report a failed write without its errno.
        elif isinstance(error, Error) or not place:
            raise
        seen = error.message if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        raise DiskFull(
            f"The disk that holds {place} is full." if place else "A disk is full.",
            fix=fix or "Free some space, or choose a larger disk for the storage or $TMPDIR.",
            evidence=seen[:500],
        ) from error


def is_full(folder: os.PathLike[str] | str) -> bool:
    with contextlib.suppress(OSError):
        usage = shutil.disk_usage(folder)
        # A mounted bucket reports no size at all.
        return usage.total > 0 and usage.free < _LEAST_FREE_BYTES
    return False


def is_out_of_space(error: BaseException) -> bool:
    """Return whether an error, or one that led to it, is that of a full disk."""
    return isinstance(error, DiskFull) or _space_error(error) is not None


def _space_error(error: BaseException | None) -> OSError | None:
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return error
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None


def check_integer(value: object, name: str, *, least: int) -> None:
    if type(value) is not int or value < least:
        raise UsageError(f"{name} is {value!r}.", fix=f"Give an integer, {least} or more.")


def did_you_mean(given: object, known: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest known name, or an empty string."""
    lowered = {name.lower(): name for name in sorted(known)}
    nearest = difflib.get_close_matches(str(given).lower(), lowered, n=1)
    return f"Did you mean {lowered[nearest[0]]!r}? " if nearest else ""


def choices(given: object, known: Iterable[str]) -> str:
    """Return the fix for an unknown name: the nearest known name, and then all of them."""
    names = sorted(known)
    if not names:
        return "There are none to choose from."
    rest = f" and {len(names) - _MAX_CHOICES:,} more" if len(names) > _MAX_CHOICES else ""
    return f"{did_you_mean(given, names)}Choose from: {', '.join(names[:_MAX_CHOICES])}{rest}."
