"""The second half of `doctor --probe`, which uses a job's result as the later steps would."""

import contextlib
import tempfile
import time
from pathlib import Path

from kfp_trainjob.contract import env, job_spec, layout
from kfp_trainjob.contract.errors import Error
from kfp_trainjob.contract.failure import Failure
from kfp_trainjob.contract.pod import step_pod
from kfp_trainjob.storage.backends.base import check_writable, open_store
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.trainer.runtime import pip_install, writable_dirs


def main() -> int:
    spec = job_spec.JobSpec.loads(Path(env.JOB_MOUNT, job_spec.SPEC_FILE).read_text())
    try:
        _probe(spec)
    except Error as error:
        fix = error.fix if spec.folder.startswith("s3://") else step_pod.sharing_fix()
        failure = Failure(0, 1, time.time(), message=f"{error.message} {fix}", part="the pod")
        with contextlib.suppress(OSError):
            Path(env.TERMINATION_LOG).write_text(failure.dumps())
        return 1
    return 0


def _probe(spec: job_spec.JobSpec) -> None:
    step_pod.reveal()
    writable_dirs.adopt_user()
    modules = ["boto3"] if spec.folder.startswith("s3://") else []
    pip_install.provide(modules, [], purpose="The probe", in_pod=True, index=spec.pip_index)
    with tempfile.TemporaryDirectory() as folder:
        Committed.open(spec.checkpoint_uri).verify(Path(folder))
    for name in (layout.EXPORTS, layout.ALIASES):
        check_writable(f"{spec.storage}/{name}")
    parent, _, key = spec.folder.rpartition("/")
    open_store(parent).clear(key)  # Pruning needs this permission too.
