"""The loop that the stand-in controllers share."""

import datetime
import json
import threading
import traceback

import requests


class Controller:
    """Calls `reconcile` whenever one of `watched` changes, and once a second."""

    watched = ()

    def __init__(self, api):
        self.api = api
        self.errors = []
        self.wake = threading.Event()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self):
        for path in self.watched:
            threading.Thread(target=self._watch, args=[path], daemon=True).start()
        self._thread.start()
        return self

    def stop(self):
        self._stopped.set()
        self.wake.set()
        self._thread.join()

    def observe(self, event):
        """Sees every event, also of objects that are gone before the next `reconcile`."""

    def _watch(self, path):
        while not self._stopped.is_set():
            try:
                with self.api.request("GET", path, stream=True, watch="true") as reply:
                    reply.raise_for_status()
                    for line in reply.iter_lines(chunk_size=None):
                        self.observe(json.loads(line))
                        self.wake.set()
            except (requests.RequestException, ValueError):
                self._stopped.wait(0.5)

    def _run(self):
        while not self._stopped.wait(0.03):
            self.wake.clear()
            try:
                self.reconcile()
            except requests.RequestException as error:
                # A conflict, an object that has gone or a restarting server: the next pass retries.
                if error.response is not None and error.response.status_code in (400, 422):
                    self.errors.append(str(error))
            except Exception:
                self.errors.append(traceback.format_exc())
            self.wake.wait(1)


def now():
    return datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def held(item):
    conditions = item.get("status", {}).get("conditions", [])
    return {condition["type"] for condition in conditions if condition["status"] == "True"}


def with_condition(item, kind, status, reason, message):
    """The patch of its status. The other conditions stay."""
    others = [c for c in item.get("status", {}).get("conditions", []) if c["type"] != kind]
    new = {"type": kind, "status": status, "reason": reason, "message": message}
    return {"status": {"conditions": [*others, {**new, "lastTransitionTime": now()}]}}


def set_condition(api, path, item, kind, status, reason, message):
    if (kind in held(item)) != (status == "True"):
        changes = with_condition(item, kind, status, reason, message)["status"]
        api.patch(f"{path}/status", {"status": {**changes, "replicaStatuses": {}}})


def owned_by(owner):
    reference = {key: owner["metadata"][key] for key in ("name", "uid")}
    reference |= {key: owner[key] for key in ("apiVersion", "kind")}
    return [{**reference, "controller": True, "blockOwnerDeletion": True}]
