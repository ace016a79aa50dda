"""Evaluates an expression in a process that the kernel ends if it takes too much memory or CPU."""

import json
import math
import re
import resource
import subprocess
import sys
from pathlib import Path

from kfp_trainjob.contract.errors import Error, revive

_STATUS = Path("/proc/self/status")


def capped(setup, expression, *, megabytes, seconds=10, **values):
    """Return the expression's value, or raise its error. The caps leave out what `setup` takes."""
    import pytest

    if not _STATUS.exists():
        pytest.skip("Only Linux caps a process's memory.")
    order = json.dumps([setup, expression, megabytes, seconds, values], default=str)
    done = subprocess.run(
        [sys.executable, "-m", __name__],
        cwd=Path(__file__).parents[1],
        input=order,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, f"It ended with {done.returncode}:\n{done.stderr[-3000:]}"
    reply = json.loads(done.stdout.splitlines()[-1])
    if "error" in reply:
        raise revive(reply["error"])
    return reply["value"]


def _evaluate(setup, expression, megabytes, seconds, values):
    exec(setup, values)
    held = int(re.search(r"VmData:\s*(\d+)", _STATUS.read_text())[1]) << 10
    spent = math.ceil(sum(resource.getrusage(resource.RUSAGE_SELF)[:2]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (held + (megabytes << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (spent + seconds,) * 2)
    try:
        return {"value": eval(expression, values)}
    except Error as error:
        return {"error": error.as_dict()}


if __name__ == "__main__":
    print(json.dumps(_evaluate(*json.load(sys.stdin))))
