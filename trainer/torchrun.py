"""Runs a node's torchrun, which reads its wiring from the `PET_*` variables."""

import collections
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from kfp_trainjob.contract import env, lines
from kfp_trainjob.contract.errors import Stopped
from kfp_trainjob.contract.job import Failure, first_failure
from kfp_trainjob.contract.log import say

# The folder that a rank puts on the user's import path. torchrun itself must not see it:
# a user's `random.py` would replace the standard library's.
CODE_PATH = "KFP_TRAINJOB_CODE_PATH"
_MODULE = "torch.distributed.run"


def run(command: list[str], *, cwd: Path, work: Path, node: int) -> Failure | None:
    failures = work / "failures"
    failures.mkdir()
    # In a file, because torchrun would rewrite "${local_rank}" in the user's arguments.
    order = work / "command.json"
    order.write_text(json.dumps({"command": command, "cwd": str(cwd)}))
    argv = [sys.executable, "-m", "kfp_trainjob.trainer.rank", str(order)]
    if not _is_torchrun(command):
        argv = [sys.executable, "-m", _MODULE, "--no-python", *argv]

    stopping = threading.Event()
    tail: collections.deque[str] = collections.deque(maxlen=20)

    def relay(descriptor: int) -> None:
        for line in lines.split(lines.chunks(descriptor)):
            if not is_native_frame(line):
                tail.append(line)
            # After a rank fails, torchrun prints a long traceback of its own that hides it.
            if not stopping.is_set() and not any(failures.iterdir()):
                say(line)

    with subprocess.Popen(
        argv,
        cwd=work,
        env={**os.environ, env.FAILURES_DIR: str(failures)},
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        assert process.stderr is not None
        reader = threading.Thread(target=relay, args=[process.stderr.fileno()], daemon=True)
        reader.start()
        try:
            process.wait()
        except Stopped:
            stopping.set()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.killpg(process.pid, signal.SIGTERM)
            process.wait()
            # A peer's echo can stop this pod before the rank that failed first is reported.
            if (failure := _first(failures)) and not failure.is_follower:
                return failure
            raise
        reader.join(timeout=2)

    if process.returncode == 0:
        return None
    own = Failure(node, process.returncode, time.time(), evidence="\n".join(tail))
    return _first(failures) or own


def _first(failures: Path) -> Failure | None:
    found = (Failure.loads(path.read_text()) for path in failures.glob("*.json"))
    return first_failure(filter(None, found))


def is_native_frame(line: str) -> bool:
    """torch follows a C++ error with dozens of these, which would push its message out of view."""
    return line.lstrip().startswith("frame #")


def _is_torchrun(command: list[str]) -> bool:
    modules = (["-m", _MODULE], ["-m", "torch.distributed.launch"])
    return os.path.basename(command[0]) == "torchrun" or command[1:3] in modules
