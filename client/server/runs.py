"""Follows a run on the server to its end."""

import time
from collections.abc import Container
from typing import Any

from kfp_trainjob.client.server.connection import Server, ServerRefused, ServerUnreachable
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.contract.util.retry import backoff

ENDED = ("SUCCEEDED", "FAILED", "CANCELED", "SKIPPED")
_PATIENCE_SECONDS = 600
_WORST_LAST = ("SUCCEEDED", "PENDING", "RUNNING", "FAILED")


def follow(server: Server, run_id: str, names: Container[str]) -> Any:
    """`names` are those of the pipeline's steps."""
    states: dict[str, str] = {}
    pauses, silent_since, is_terminated = backoff(0.25, 10, 1.25), None, False
    while True:
        try:
            run = server.call("show the run", server.client.get_run, run_id)
        except (ServerUnreachable, ServerRefused) as error:
            if isinstance(error, ServerRefused) and error.status < 500 and error.status != 429:
                raise
            if silent_since is None:
                silent_since = time.monotonic()
                logger.info(f"Waiting: {error.message}")
            if time.monotonic() - silent_since > _PATIENCE_SECONDS:
                raise
        else:
            silent_since = None
            # The server ends a terminated run as FAILED.
            is_terminated |= "CANCELING" in [run.state, *(e.state for e in run.state_history or [])]
            if is_terminated and run.state == "FAILED":
                run.state = "CANCELED"
            for name, state in {**steps(run, names), "The run": run.state or "PENDING"}.items():
                if states.get(name) != state:
                    states[name] = state
                    logger.info(f"{name}: {state.lower()}")
            if run.state in ENDED:
                return run
        time.sleep(next(pauses))


def steps(run: Any, names: Container[str]) -> dict[str, str]:
    """The server also lists Argo's own nodes, and a loop's step once for each item."""
    tasks = (run.run_details and run.run_details.task_details) or []
    known = [task for task in tasks if task.display_name in names and task.state]
    known.sort(key=lambda task: _WORST_LAST.index(task.state) if task.state in _WORST_LAST else -1)
    return {task.display_name: task.state for task in known}
