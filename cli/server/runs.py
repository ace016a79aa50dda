"""Follows a run on the server to its end."""

import re
import time
from typing import Any

from kfp_trainjob.cli.server.connection import Refused, Server, Unreachable
from kfp_trainjob.contract.log import say

ENDED = ("SUCCEEDED", "FAILED", "CANCELED", "SKIPPED")
_PATIENCE_SECONDS = 600
# Argo's own nodes, which the server lists beside the steps.
_PLUMBING = re.compile(r"(-driver|^executor|^root)(\(\d+\))?$")


def follow(server: Server, run_id: str) -> Any:
    states: dict[str, str] = {}
    pause, silent_since = 0.25, None
    while True:
        try:
            run = server.call("show the run", server.client.get_run, run_id)
        except (Unreachable, Refused) as error:
            if isinstance(error, Refused) and error.status < 500 and error.status != 429:
                raise
            if silent_since is None:
                silent_since = time.monotonic()
                say(f"Waiting: {error.message}")
            if time.monotonic() - silent_since > _PATIENCE_SECONDS:
                raise
        else:
            silent_since = None
            for name, state in {**steps(run), "The run": run.state or "PENDING"}.items():
                if states.get(name) != state:
                    states[name] = state
                    say(f"{name}: {state.lower()}")
            if run.state in ENDED:
                return run
        time.sleep(pause)
        pause = min(pause * 1.25, 10)


def steps(run: Any) -> dict[str, str]:
    tasks = (run.run_details and run.run_details.task_details) or []
    known = [task for task in tasks if task.display_name and task.state]
    return {t.display_name: t.state for t in known if not _PLUMBING.search(t.display_name)}
