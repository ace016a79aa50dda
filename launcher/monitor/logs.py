"""Follows the logs of a job's pods while they exist: Kubernetes deletes them when a job fails."""

import re
import time
from collections.abc import Callable, Iterable

from kfp_trainjob.contract.util import line_reader
from kfp_trainjob.contract.util.retry import backoff
from kfp_trainjob.launcher.kube.client import Api
from kfp_trainjob.launcher.kube.errors import ApiError
from kfp_trainjob.launcher.kube.objects import PODS
from kfp_trainjob.launcher.kube.pod_status import Pod
from kfp_trainjob.launcher.kube.watch import Stream

_STAMP = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d+))?(Z|[+-]\d\d:\d\d) ")
# A training may print nothing for hours. Past this, the stream is opened again.
_SILENCE_SECONDS = 1800
# The rest of a finished job's log is awaited while it flows, up to a limit.
_IDLE_SECONDS, _DRAIN_SECONDS = 10.0, 300.0
# A server that has just started refuses everything for a moment.
_REFUSALS = 6
_REFUSED_SECONDS = 300

OnLines = Callable[[str, list[str]], None]


class Logs:
    def __init__(self, api: Api, on_lines: OnLines, *, follow: bool = True) -> None:
        self._api, self._on_lines, self._follow = api, on_lines, follow
        self._followers: dict[str, _Follower] = {}

    def update(self, pods: Iterable[Pod]) -> None:
        for pod in pods:
            if pod.uid in self._followers:
                self._followers[pod.uid].pod = pod
            elif pod.has_started:
                self._followers[pod.uid] = _Follower(self._api, pod, self._on_lines, self._follow)

    def drain(self, *, everything: bool) -> None:
        """Wait for the logs of the containers that have ended or, with `everything`, of all."""
        began = time.monotonic()
        awaited = [each for each in self._followers.values() if everything or each.pod.is_over]
        while awaited := [each for each in awaited if each.is_alive]:
            now, heard = time.monotonic(), max(each.heard_at for each in awaited)
            if now - max(heard, began) > _IDLE_SECONDS or now - began > _DRAIN_SECONDS:
                for each in awaited:
                    self._on_lines(each.pod.display_name, ["(The end of its log did not arrive.)"])
                return
            time.sleep(0.01)

    def close(self) -> None:
        for follower in self._followers.values():
            follower.close()


class _Follower(Stream):
    """Follows the first run of a pod's container, whose end is the node's success or failure."""

    def __init__(self, api: Api, pod: Pod, on_lines: OnLines, follow: bool) -> None:
        super().__init__(api)
        self.pod, self._on_lines, self._keep_following = pod, on_lines, follow
        self.heard_at = 0.0
        self._seen: re.Match[str] | None = None
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def _run(self) -> None:
        pauses, refusals = backoff(), 0
        while not self._closed.is_set():
            had_ended, heard_at, opened = self.pod.is_over, self.heard_at, time.monotonic()
            try:
                self._follow()
                if had_ended or not self._keep_following:
                    return
                # A stream also ends when the server restarts or the log is rotated. So it is
                # opened again, and only one that was opened after the container's end is the last.
                pauses = backoff() if self.heard_at != heard_at else pauses
                # A stream that ends at once and empty is over, and the pod's status lags.
                is_quick = time.monotonic() - opened < _IDLE_SECONDS
                is_exhausted = is_quick and self.heard_at == heard_at
                self._pause(max(next(pauses), _IDLE_SECONDS if is_exhausted else 1))
            except ApiError as error:
                if error.status == 404 or self._closed.is_set():
                    return
                refusals += not error.is_transient
                if refusals == _REFUSALS or (error.status == 403 and not self.heard_at):
                    note = f"(Its log cannot be read. {error.message})"
                    self._on_lines(self.pod.display_name, [note])
                    if self.pod.is_over or not self._keep_following:
                        return
                    self._pause(_REFUSED_SECONDS)
                self._closed.wait(max(next(pauses), error.retry_after))

    def _pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not (self.pod.is_over or self._closed.wait(0.02) or time.monotonic() > deadline):
            pass

    def _follow(self) -> None:
        follow = str(self._keep_following).lower()
        query = {"container": self.pod.container, "timestamps": "true", "follow": follow}
        has_restarted = self.pod.status.get("restartCount") and not self.pod.is_retried
        if has_restarted and "waiting" not in self.pod.status["state"]:
            query |= {"previous": "true", "follow": "false"}
        # `sinceTime` counts whole seconds, so the first lines of a reopened stream are repeats.
        repeats = _order(self._seen) if self._seen else None
        if self._seen:
            query["sinceTime"] = self._seen[1] + self._seen[3]
        path = f"{self._api.path(PODS, self.pod.name)}/log"
        for batch in line_reader.batches(self._read(path, query, _SILENCE_SECONDS)):
            fresh = []
            for line in batch:
                if stamp := _STAMP.match(line):
                    if repeats and _order(stamp) <= repeats:
                        continue
                    repeats, self._seen, line = None, stamp, line[stamp.end() :]
                elif repeats:  # The rest of a long line that was a repeat.
                    continue
                fresh.append(line)
            if fresh and not self._closed.is_set():
                self.heard_at = time.monotonic()
                self._on_lines(self.pod.display_name, fresh)


def _order(stamp: re.Match[str]) -> tuple[str, str]:
    return stamp[1], (stamp[2] or "").ljust(9, "0")
