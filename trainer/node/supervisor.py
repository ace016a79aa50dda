"""Runs a node's program: under torchrun, which reads the `PET_*` variables, or alone."""

import collections
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import Stopped
from kfp_trainjob.contract.failure import Failure, first_failure
from kfp_trainjob.contract.pod import exit_hook
from kfp_trainjob.contract.util import line_reader
from kfp_trainjob.contract.util.formatting import duration
from kfp_trainjob.contract.util.log import logger, write_line

if TYPE_CHECKING:  # Every rank imports this module, and has no use for the storage.
    from kfp_trainjob.trainer.node.output.output_dir import OutputFolder
    from kfp_trainjob.trainer.node.topology import Topology

# The folder that a rank puts on the user's import path. torchrun itself must not see it:
# a user's `random.py` would replace the standard library's.
CODE_PATH = "KFP_TRAINJOB_CODE_PATH"
FIRST_RANK = "first-rank"
# After one rank has failed, the others would wait in a collective for the whole grace period.
_STRAGGLER_SECONDS = 10
# Of the grace period. The rest is for copying the output folder.
_SCRIPT_SHARE = 2 / 3


def run(
    command: list[str],
    *,
    cwd: Path,
    work: Path,
    output: "OutputFolder | None" = None,
    under: "Topology | None" = None,
    starter: Sequence[str] = (),
) -> Failure | None:
    """`under` is the node's place among those of torchrun, if that is to start the ranks.

    `starter` is the command of another program that starts them.
    """
    # Each rank leaves PID.started here, RANK.json if it fails, and PID.listening if it can save.
    notes = work / "failures"
    notes.mkdir()
    # In a file, because torchrun would rewrite "${local_rank}" in the user's arguments.
    order = work / "command.json"
    order.write_text(json.dumps({"command": command, "cwd": str(cwd)}))
    argv = [*starter, sys.executable, "-m", "kfp_trainjob.trainer.node.rank_wrapper", str(order)]
    is_elastic = bool(under and under.is_elastic)
    if under and is_elastic:
        # Waiting for another node must not end sooner than startup_timeout does.
        limits = r"join_timeout=\1,read_timeout=\1"
        given = re.sub(r"\btimeout=(\d+)", limits, os.environ.get("PET_RDZV_CONF", ""))
        own_conf = f"is_host={int(under.node == 0)},last_call_timeout=15"
        os.environ["PET_RDZV_CONF"] = ",".join(filter(None, [own_conf, given]))
        # In the rendezvous's own store, a new round would find the last one's addresses.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    if under and not starts_ranks(command):
        argv = [
            sys.executable,
            "-m",
            "kfp_trainjob.trainer.node.torchrun_main",
            "--no-python",
            *argv,
        ]

    stopping, signalled = threading.Event(), threading.Event()
    tail: collections.deque[str] = collections.deque(maxlen=20)

    def relay(descriptor: int) -> None:
        for line in line_reader.split(line_reader.chunks(descriptor)):
            if "death signal" in line:
                signalled.set()
            if not is_native_frame(line):
                tail.append(line)
            # After a rank fails, torchrun prints a long traceback of its own that hides it.
            if not stopping.is_set() and not signalled.is_set() and not any(notes.glob("*.json")):
                write_line(line)

    grace = int(os.environ.get(env.GRACE_SECONDS, "30"))
    own = {env.FAILURES_DIR: str(notes), "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(grace)}
    # torchrun would otherwise leave a temporary folder behind.
    variables = {"PET_LOG_DIR": str(work / "torchrun"), **os.environ, **own}
    exit_hook.install(work / "exit-hook", variables)
    with subprocess.Popen(
        argv,
        cwd=work,
        env=variables,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        assert process.stderr is not None
        reader = threading.Thread(target=relay, args=[process.stderr.fileno()], daemon=True)
        try:
            reader.start()
            _wait(process, notes, output, 0 if is_elastic else _STRAGGLER_SECONDS)
        except Stopped:
            stopping.set()
            if output:
                output.announce_stop()
            if under and is_elastic:
                _leave_for_good(process, notes, grace, holds_store=under.node == 0)
            _wind_down(process, notes, grace, bool(output and output.is_copied))
            # A peer's echo can stop this pod before the rank that failed first is reported.
            if (failure := _first(notes)) and not failure.is_follower:
                return failure
            raise
        reader.join(timeout=2)

    if output and output.superseded:
        raise output.superseded
    if process.returncode == 0:
        return None
    failure = _first(notes)
    if signalled.is_set() and (failure is None or failure.is_follower):
        raise Stopped("was stopped: its torchrun got a signal.")
    return failure or Failure(0, process.returncode, time.time(), evidence="\n".join(tail))


def _wait(
    process: "subprocess.Popen[bytes]", notes: Path, output: "OutputFolder | None", patience: float
) -> None:
    """An elastic torchrun would start a failed rank again, so there the patience is none."""
    troubled_at = None
    while not _ends_within(process, 0.5):
        if troubled_at is None and (failure := _first(notes)) and not failure.is_follower:
            troubled_at = time.monotonic()
        is_late = troubled_at and time.monotonic() - troubled_at >= patience
        if is_late or (output and output.superseded):
            _kill(process, notes)


def _wind_down(process: "subprocess.Popen[bytes]", notes: Path, grace: float, copies: bool) -> None:
    if process.returncode is not None:
        return
    if listeners := _pids(notes, "listening"):
        # Those alone: torchrun would signal the data loader's workers too, and their death raises.
        _terminate(listeners)
    elif _pids(notes, "started"):
        grace = float(
            os.environ.get(env.SCRIPT_GRACE_SECONDS) or grace * (_SCRIPT_SHARE if copies else 1)
        )
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
    else:
        grace = 0  # In the rendezvous, torchrun hears no signal and has nothing to lose.
    if not _ends_within(process, grace):
        if grace:
            logger.warning(f"It is killed, after a grace_period of {duration(grace)}.")
        _kill(process, notes)


def _leave_for_good(
    process: "subprocess.Popen[bytes]", notes: Path, grace: float, *, holds_store: bool
) -> None:
    """Its ranks' stop would make an elastic torchrun join the next round.

    A signal to torchrun itself would, in torch 2.6, close the rendezvous for all nodes.
    """
    ranks, deadline = list(notes.glob("*.started")), time.monotonic() + grace
    if not holds_store:
        process.send_signal(signal.SIGSTOP)
    _terminate(_pids(notes, "listening") or [-group for group in _pids(notes, "started")])
    while any(rank.exists() for rank in ranks) and time.monotonic() < deadline:
        time.sleep(0.05)
    _kill(process, notes)


def _terminate(pids: list[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)


def _ends_within(process: "subprocess.Popen[bytes]", seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _kill(process: "subprocess.Popen[bytes]", notes: Path) -> None:
    for pid in [process.pid, *_pids(notes, "started")]:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
    process.wait()


def _pids(notes: Path, kind: str) -> list[int]:
    return [int(path.stem) for path in notes.glob(f"*.{kind}")]


def _first(failures: Path) -> Failure | None:
    found = []
    for path in failures.glob("*.json"):
        with contextlib.suppress(FileNotFoundError):  # An elastic job's next round clears them.
            found.append(Failure.loads(path.read_text()))
    return first_failure(filter(None, found))


def is_native_frame(line: str) -> bool:
    """torch follows a C++ error with dozens of these, which would push its message out of view."""
    return line.lstrip().startswith("frame #")


def starts_ranks(command: list[str]) -> bool:
    """Whether it is a launcher itself, and so runs once and not as every rank."""
    if len(command) > 2 and os.path.basename(command[0]) in ("sh", "bash") and "c" in command[1]:
        lines = re.split(r"[\n;&|]+", command[2])
        return any(starts_ranks(re.sub(r"^\s*(exec |\w+=\S* )*", "", x).split()) for x in lines)
    modules = (["-m", "torch.distributed.run"], ["-m", "torch.distributed.launch"])
    launchers = ("torchrun", "tune", "mpirun", "mpiexec", "horovodrun")
    return bool(command) and (os.path.basename(command[0]) in launchers or command[1:3] in modules)


def had_first_rank(work: Path) -> bool:
    """In the last round of an elastic job."""
    return (work / "failures" / FIRST_RANK).exists()
