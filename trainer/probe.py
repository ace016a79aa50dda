"""The second half of `doctor --probe`: does with a job's result what the later steps would."""

import contextlib
import tempfile
import time
from pathlib import Path

from kfp_trainjob.contract import env, job, layout, step_pod
from kfp_trainjob.contract.errors import Error
from kfp_trainjob.contract.failure import Failure
from kfp_trainjob.storage.checkpoints import Committed
from kfp_trainjob.storage.store import check_writable, open_store
from kfp_trainjob.trainer import packages, scratch


def main() -> int:
    spec = job.JobSpec.loads(Path(env.JOB_MOUNT, job.SPEC_FILE).read_text())
    try:
        _probe(spec)
    except Error as error:
        fix = error.fix if spec.folder.startswith("s3://") else step_pod.sharing_fix()
        failure = Failure(0, 1, time.time(), message=f"{error.message} {fix}", part="the pod")
        with contextlib.suppress(OSError):
            Path(env.TERMINATION_LOG).write_text(failure.dumps())
        return 1
    return 0


def _probe(spec: job.JobSpec) -> None:
    step_pod.reveal()
    scratch.adopt_user()
    modules = ["boto3"] if spec.folder.startswith("s3://") else []
    packages.provide(modules, [], purpose="The probe", in_pod=True, index=spec.pip_index)
    with tempfile.TemporaryDirectory() as folder:
        Committed.open(spec.checkpoint_uri).verify(Path(folder))
    for name in (layout.EXPORTS, layout.ALIASES):
        check_writable(f"{spec.storage}/{name}")
    parent, _, key = spec.folder.rpartition("/")
    open_store(parent).clear(key)  # As pruning does.
