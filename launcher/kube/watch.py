"""Keeps a live copy of some objects with a watch request, instead of polling."""

import collections
import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator

import urllib3

from kfp_trainjob.contract.util.retry import backoff
from kfp_trainjob.launcher.kube.client import Api
from kfp_trainjob.launcher.kube.errors import ApiError
from kfp_trainjob.launcher.kube.objects import Object, Resource

_WATCH_SECONDS = 600
_POLL_SECONDS = 5.0
_REFUSED_SECONDS = 300.0
_MAX_DEPARTED = 1024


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

    def _read(self, path: str, query: dict[str, str], read_timeout: int) -> Iterator[bytes]:
        self._response = self._api.open("GET", path, query, read_timeout=read_timeout)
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
        # It is replaced and never mutated, so a reader needs no lock and can compare by identity.
        self.objects: dict[str, Object] = {}
        # The last state of each deleted object is put here before it leaves `objects`.
        self.departed: collections.deque[Object] = collections.deque(maxlen=_MAX_DEPARTED)
        self.error: ApiError | None = None  # It is set while the copy is out of date.
        self.tried = threading.Event()  # `objects` or `error` holds a first answer.
        self._version = ""
        self._thread.start()

    def _list(self) -> None:
        listing = self._api.call("GET", self._path, self._selectors, retry_seconds=0)
        objects = {_uid(item): _slim(item) for item in listing["items"] if self._keep(item)}
        self.departed.extend(item for uid, item in self.objects.items() if uid not in objects)
        self.objects, self.error = objects, None
        self._version = listing["metadata"]["resourceVersion"]

    def _run(self) -> None:
        pauses, has_listed = backoff(), False
        while not self._closed.is_set():
            began = time.monotonic()
            try:
                if not self._version:
                    self._list()
                    has_listed = True
                    self.tried.set()
                self._follow()
                pause = 0.0
            except ApiError as error:
                pause = error.retry_after
                if self._version and error.status == 403:
                    pause = _POLL_SECONDS  # The account may list, and may not watch.
                elif error.status != 410:
                    self.error = error
                    if not has_listed and not error.is_transient:
                        pause = _REFUSED_SECONDS
                self._version = ""
                self.tried.set()
            # A proxy that cuts every watch short must not make this a busy loop.
            if time.monotonic() - began > _POLL_SECONDS:
                pauses = backoff()
            self._closed.wait(max(pause, next(pauses)))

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
        for chunk in self._read(self._path, query, read_timeout=150):
            *events, pending = (pending + chunk).split(b"\n")
            for event in map(_parse, events):
                item = event["object"]
                if event["type"] == "ERROR":
                    raise ApiError(item.get("code", 0), item.get("message", ""))
                self._version = item["metadata"]["resourceVersion"]
                if event["type"] == "DELETED":
                    if self._keep(item):
                        self.departed.append(_slim(item))
                    self.objects = {k: v for k, v in self.objects.items() if k != _uid(item)}
                elif event["type"] != "BOOKMARK" and self._keep(item):
                    self.objects = {**self.objects, _uid(item): _slim(item)}


def _parse(line: bytes) -> Object:
    try:
        return dict(json.loads(line))
    except (ValueError, TypeError) as error:  # This happens when `close` cuts into a TLS record.
        raise ApiError(410, "The watch sent something other than an event.") from error


def _uid(item: Object) -> str:
    return str(item["metadata"]["uid"])


def _slim(item: Object) -> Object:
    item["metadata"].pop("managedFields", None)
    return item
