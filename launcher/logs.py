"""Follows the logs of a job's pods while they exist: Kubernetes deletes them when a job fails."""

import re
import time
from collections.abc import Callable, Iterable

from kfp_trainjob.contract import lines
from kfp_trainjob.launcher.api import PODS, Api, ApiError, backoff
from kfp_trainjob.launcher.pods import Pod
from kfp_trainjob.launcher.watch import Stream

_STAMP = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d+))?(Z|[+-]\d\d:\d\d) ")
# A training may print nothing for hours. Past this, the stream is opened again.
_SILENCE_SECONDS = 1800

OnLine = Callable[[int, str], None]


class Logs:
    def __init__(self, api: Api, on_line: OnLine) -> None:
        self._api, self._on_line = api, on_line
        self._followers: dict[str, _Follower] = {}

    def update(self, pods: Iterable[Pod]) -> None:
        for pod in pods:
            if pod.uid in self._followers:
                self._followers[pod.uid].pod = pod
            elif pod.has_started:
                self._followers[pod.uid] = _Follower(self._api, pod, self._on_line)

    def close(self, patience: float) -> None:
        """Gives the logs of the containers that have ended time to arrive."""
        deadline = time.monotonic() + patience
        for follower in self._followers.values():
            if follower.pod.ended:
                follower.join(deadline - time.monotonic())
            follower.close()


class _Follower(Stream):
    """The first run of a pod's container. One that ends has failed or finished its node."""

    def __init__(self, api: Api, pod: Pod, on_line: OnLine) -> None:
        super().__init__(api)
        self.pod, self._on_line = pod, on_line
        self._seen: re.Match[str] | None = None
        self._thread.start()

    def join(self, timeout: float) -> None:
        self._thread.join(max(timeout, 0))

    def _run(self) -> None:
        pauses = backoff()
        while not self._closed.is_set():
            had_ended = self.pod.ended is not None
            try:
                self._follow()
                # The stream ends with the container, a little before its status says so.
                for _ in range(40):
                    if self.pod.ended or self._closed.wait(0.05):
                        return
            except ApiError as error:
                if error.status == 404 or self._closed.is_set():
                    return
                if error.status == 403 or (had_ended and not error.is_passing):
                    self._on_line(self.pod.node, f"(Its log cannot be read. {error.message})")
                    return
                self._closed.wait(next(pauses))

    def _follow(self) -> None:
        query = {"container": self.pod.container, "timestamps": "true", "follow": "true"}
        if self.pod.status.get("restartCount") and "waiting" not in self.pod.status["state"]:
            query |= {"previous": "true", "follow": "false"}
        # `sinceTime` counts whole seconds, so the first lines of a reopened stream are repeats.
        repeats = _order(self._seen) if self._seen else None
        if self._seen:
            query["sinceTime"] = self._seen[1] + self._seen[3]
        path = f"{self._api.path(PODS, self.pod.name)}/log"
        for line in lines.split(self._read(path, query, _SILENCE_SECONDS)):
            if stamp := _STAMP.match(line):
                if repeats and _order(stamp) <= repeats:
                    continue
                repeats, self._seen, line = None, stamp, line[stamp.end() :]
            self._on_line(self.pod.node, line)


def _order(stamp: re.Match[str]) -> tuple[str, str]:
    return stamp[1], (stamp[2] or "").ljust(9, "0")
