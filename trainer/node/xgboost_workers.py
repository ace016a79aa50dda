"""Starts a node's XGBoost workers, one for each GPU, as torchrun starts its ranks."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping

from kfp_trainjob.contract.job_spec import JobSpec
from kfp_trainjob.contract.pod import accelerators

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def wire(spec: JobSpec) -> list[str]:
    """Set the job's size, and return the words to put before the command of one worker."""
    # Trainer counts GPUs in its own way, and the tracker waits for as many workers as this says.
    os.environ["DMLC_NUM_WORKER"] = str(spec.nodes * spec.procs)
    if spec.procs == 1:
        return []
    if spec.in_pod and (gpus := accelerators.count(spec.resources)):
        os.environ.setdefault(_VISIBLE, ",".join(map(str, range(gpus))))
    return [sys.executable, "-m", "kfp_trainjob.trainer.node.xgboost_workers", str(spec.procs)]


def variables_of(index: int, procs: int, given: Mapping[str, str]) -> dict[str, str]:
    task = str(int(given["DMLC_TASK_ID"]) * procs + index)
    own = {"DMLC_TASK_ID": task, "RANK": task}
    own |= {"LOCAL_RANK": str(index), "LOCAL_WORLD_SIZE": str(procs)}
    if gpus := list(filter(None, given.get(_VISIBLE, "").split(","))):
        own[_VISIBLE] = ",".join(gpus[index % len(gpus) :: procs])
    return {**given, **own}


def main(procs: int, command: list[str]) -> int:
    signal.signal(signal.SIGTERM, lambda *_: None)  # The workers are in this process group.
    workers = [
        subprocess.Popen(command, env=variables_of(index, procs, os.environ))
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
