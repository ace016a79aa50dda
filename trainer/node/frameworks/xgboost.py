"""Starts a node's XGBoost workers, one for each GPU, as torchrun starts its ranks."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from kfp_trainjob.contract.pod import accelerators
from kfp_trainjob.trainer.node.frameworks.base import Framework
from kfp_trainjob.trainer.node.rank_wrapper import RankCommand
from kfp_trainjob.trainer.node.supervisor import Launch
from kfp_trainjob.trainer.runtime.topology import Topology

_VISIBLE = "CUDA_VISIBLE_DEVICES"


class XGBoost(Framework):
    def find_topology(self) -> Topology:
        return Topology(int(self.operator_variable("DMLC_TASK_ID")), self.spec.nodes)

    @contextlib.contextmanager
    def launching(self, command: RankCommand, code_folder: Path | None) -> Iterator[Launch]:
        spec, prefix = self.spec, []
        # Trainer counts GPUs in its own way, and the tracker waits for this many workers.
        os.environ["DMLC_NUM_WORKER"] = str(spec.nodes * spec.procs)
        if spec.procs > 1:
            if spec.in_pod and (gpus := accelerators.count(spec.resources)):
                os.environ.setdefault(_VISIBLE, ",".join(map(str, range(gpus))))
            prefix = [sys.executable, "-m", __name__, str(spec.procs)]
        yield Launch(command, prefix)


def _worker_variables(index: int, procs: int, given: Mapping[str, str]) -> dict[str, str]:
    task = str(int(given["DMLC_TASK_ID"]) * procs + index)
    own = {"DMLC_TASK_ID": task, "RANK": task}
    own |= {"LOCAL_RANK": str(index), "LOCAL_WORLD_SIZE": str(procs)}
    if gpus := list(filter(None, given.get(_VISIBLE, "").split(","))):
        own[_VISIBLE] = ",".join(gpus[index % len(gpus) :: procs])
    return {**given, **own}


def main(procs: int, command: list[str]) -> int:
    signal.signal(signal.SIGTERM, lambda *_: None)  # The workers are in this process group.
    workers = [
        subprocess.Popen(command, env=_worker_variables(index, procs, os.environ))
        for index in range(procs)
    ]
    has_stopped = False
    while None in (statuses := [worker.poll() for worker in workers]):
        if any(statuses) and not has_stopped:
            has_stopped = True
            os.killpg(0, signal.SIGTERM)
        time.sleep(0.05)
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
