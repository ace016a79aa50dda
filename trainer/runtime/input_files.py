"""Notices that a file which a job's arguments name has changed between two of its attempts.

An argument may also name a place that the job writes to. Whatever changes while the job runs is
taken for such a place, and has None for its digest from then on.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from kfp_trainjob.contract.errors import StorageError
from kfp_trainjob.contract.job_spec import JobSpec
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.storage import named_files

Digests = Mapping[str, str | None]

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30.0
_PAUSE_PER_LISTING = 200  # Listing takes at most one part in this many of the job's time.
_LAST_LISTING_SECONDS = 5.0  # A longer listing would use up the grace period of a stopped job.


class InputFiles:
    def __init__(self, spec: JobSpec, stored: Digests) -> None:
        """`stored` is what the last attempt recorded."""
        self._spec, self._stored = spec, stored
        self.digests: dict[str, str | None] = {k: None for k, v in stored.items() if v is None}
        self._stamps: dict[str, str | None] = {}
        self._listing_seconds = 0.0
        for label, word in spec.paths.items():
            if label in self.digests:
                continue
            try:
                began, stamp = time.monotonic(), named_files.mtime_digest(word, spec.storage)
                self._listing_seconds += time.monotonic() - began
                # A pod may get a new copy of its data at each start, with new times.
                digest = named_files.sampled_digest(word, spec.storage, with_times=not spec.in_pod)
            except StorageError as error:
                logger.info(
                    f"note: What {label} names cannot be read, so it is not compared. {error}"
                )
                continue
            self._stamps[label] = stamp
            if digest:
                self.digests[label] = digest

    def changes(self) -> list[str]:
        """A file that is gone counts as unchanged, since a job that needs it fails by itself."""
        return [
            f"what {label} names has changed"
            for label, digest in self.digests.items()
            if digest and (old := self._stored.get(label)) and named_files.differ(old, digest)
        ]

    @contextlib.contextmanager
    def watched(self, store: Callable[[], None]) -> Iterator[None]:
        """Call `store` whenever the digests change, so that a hard kill loses little of that."""
        done = threading.Event()

        def poll() -> None:
            pause, least = _FIRST_PAUSE_SECONDS, self._listing_seconds * _PAUSE_PER_LISTING
            while self._stamps and not done.wait(max(pause, least)):
                self._check_for_writes(store)
                pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)

        thread = threading.Thread(target=poll, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            if self._listing_seconds < _LAST_LISTING_SECONDS:
                thread.join()
                self._check_for_writes(store)

    def _check_for_writes(self, store: Callable[[], None]) -> None:
        written = [label for label in self._stamps if self._is_written(label)]
        if written:
            self.digests.update(dict.fromkeys(written))
            with contextlib.suppress(StorageError):  # The next poll tries again.
                store()
                self._stamps = {k: v for k, v in self._stamps.items() if k not in written}

    def _is_written(self, label: str) -> bool:
        try:
            now = named_files.mtime_digest(self._spec.paths[label], self._spec.storage)
        except StorageError:
            return False
        return now != self._stamps[label]
