"""However the command ends, no process of the job is left."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from helpers import COMMAND, pipeline_file, write
from kfp_trainjob.contract.util.processes import descendants
from testbed.servers import until

pytestmark = [
    pytest.mark.process,
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
]

STUBBORN = """
    import os, signal, subprocess, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    daemon = subprocess.Popen(["sleep", "300"], start_new_session=True)
    print("running as", os.getpid(), "with", daemon.pid)
    time.sleep(300)
"""


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    ("victim", "number", "status"),
    [
        ("command", signal.SIGINT, 130),
        ("command", signal.SIGKILL, -9),
        ("torchrun", signal.SIGKILL, 1),
    ],
)
def test_no_process_is_left(victim, number, status, start, tmp_path):
    write(tmp_path, "train.py", STUBBORN)
    pipeline_file(tmp_path, "@dsl.pipeline\ndef p():\n    train(code='train.py', num_nodes=2)")
    running = start(COMMAND, "run", "pipe.py")
    running.expect("running as", times=2)
    family = descendants(running.process.pid)
    named = {int(pid) for pair in re.findall(r"as (\d+) with (\d+)", running.log) for pid in pair}
    assert named < set(family)

    if victim == "command":
        os.killpg(running.process.pid, number)
    else:
        commands = {pid: Path(f"/proc/{pid}/cmdline").read_text() for pid in family}
        os.kill(
            next(pid for pid in family if "trainer.node.torchrun_main" in commands[pid]), number
        )
    log = running.finish(status, seconds=25)

    until(
        lambda: not any(map(is_alive, family)), 15 if status < 0 else 1, what="every process to end"
    )
    assert "Traceback" not in log
    assert not list(tmp_path.rglob("manifest.json"))
