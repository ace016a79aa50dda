"""A live copy of some objects, kept by one long request instead of by polling."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterator

import urllib3

from kfp_trainjob.launcher.api import Api, ApiError, Object, Resource, backoff

_WATCH_SECONDS = 600
_POLL_SECONDS = 5.0


class Stream:
    """A thread that reads long replies, and can be stopped in the middle of one."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._closed = threading.Event()
        self._response: urllib3.HTTPResponse | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(ValueError, RuntimeError, OSError):
            if self._response is not None:
                self._response.shutdown()

    def _read(self, path: str, query: dict[str, str], silence: int) -> Iterator[bytes]:
        self._response = self._api.open("GET", path, query, silence=silence)
        if self._closed.is_set():
            self.close()
        return self._api.chunks(self._response)

    def _run(self) -> None:
        raise NotImplementedError


class Watch(Stream):
    def __init__(
        self,
        api: Api,
        resource: Resource,
        keep: Callable[[Object], bool] = lambda _: True,
        **selectors: str,
    ) -> None:
        super().__init__(api)
        self._path, self._selectors, self._keep = api.path(resource), selectors, keep
        # Replaced and never changed, so a reader needs no lock and can tell news by identity.
        self.objects: dict[str, Object] = {}
        self.error: ApiError | None = None  # Why the copy is out of date, while it is.
        self._version = self._list(patience=None)
        self._thread.start()

    def _list(self, patience: float | None) -> str:
        listing = self._api.call("GET", self._path, self._selectors, patience=patience)
        self.objects = {_uid(item): _slim(item) for item in listing["items"] if self._keep(item)}
        self.error = None
        return str(listing["metadata"]["resourceVersion"])

    def _run(self) -> None:
        pauses = backoff()
        while not self._closed.is_set():
            try:
                self._version = self._version or self._list(patience=0)
                self._follow()
                pauses, pause = backoff(), 0.1
            except ApiError as error:
                self._version = ""
                # An account that may list and not watch is served by polling.
                pause = _POLL_SECONDS if error.status == 403 else next(pauses)
                self.error = None if error.status in (403, 410) else error
            self._closed.wait(pause)

    def _follow(self) -> None:
        query = {
            **self._selectors,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version,
            "timeoutSeconds": str(_WATCH_SECONDS),
        }
        pending = b""
        # Bookmarks come about once a minute, so a longer silence is a dead connection.
        for chunk in self._read(self._path, query, silence=150):
            *events, pending = (pending + chunk).split(b"\n")
            for event in map(json.loads, events):
                item = event["object"]
                if event["type"] == "ERROR":
                    raise ApiError(item.get("code", 0), item.get("message", ""))
                self._version = item["metadata"]["resourceVersion"]
                if event["type"] == "DELETED":
                    self.objects = {k: v for k, v in self.objects.items() if k != _uid(item)}
                elif event["type"] != "BOOKMARK" and self._keep(item):
                    self.objects = {**self.objects, _uid(item): _slim(item)}


def _uid(item: Object) -> str:
    return str(item["metadata"]["uid"])


def _slim(item: Object) -> Object:
    item["metadata"].pop("managedFields", None)
    return item
