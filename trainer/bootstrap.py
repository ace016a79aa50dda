"""The main process of a node, in a pod and on a laptop: prepare, run torchrun, commit, report.

It needs the standard library alone, and installs whatever else the job needs.
"""

import contextlib
import json
import os
import signal
import stat
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from kfp_trainjob.contract import bundle, env, job, params
from kfp_trainjob.contract.errors import Error, Stopped, UsageError
from kfp_trainjob.contract.job import Failure, JobSpec
from kfp_trainjob.contract.log import say
from kfp_trainjob.storage.checkpoints import Committed
from kfp_trainjob.trainer import (
    packages,
    progress,
    provenance,
    scratch,
    surroundings,
    torchrun,
    warm_start,
)
from kfp_trainjob.trainer.gather import Gathering, PeerFailed


def main(argv: list[str]) -> int:
    mode, job_dir = argv
    if mode != "torchrun":
        raise ValueError(f"unknown mode {mode!r}")
    # PID 1 ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, _stop)
    signal.signal(signal.SIGINT, _stop)
    node = int(os.environ.get("PET_NODE_RANK", "0"))
    try:
        failure = _run(Path(job_dir), node)
    except Error as error:
        failure = Failure(
            node,
            error.exit_status,
            time.time(),
            message=f"{error.message} {error.fix}".strip(),
            evidence=error.evidence,
            bad_input=isinstance(error, UsageError),
            followed=isinstance(error, Stopped | PeerFailed),
            preempted=isinstance(error, Stopped),
        )
        if not isinstance(error, Stopped):
            say(error.report())
    if failure is None:
        return 0
    with contextlib.suppress(OSError):
        Path(os.environ.get(env.REPORT_FILE, env.TERMINATION_LOG)).write_text(failure.dumps())
    return failure.exit_code if failure.exit_code > 0 else 128 - failure.exit_code


def _stop(number: int, _frame: object) -> None:
    _finish_undisturbed()
    node = os.environ.get("PET_NODE_RANK", "0")
    raise Stopped(f"Node {node} was stopped by {signal.Signals(number).name}.")


def _finish_undisturbed() -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)


def _run(job_dir: Path, node: int) -> Failure | None:
    spec = JobSpec.loads((job_dir / job.SPEC_FILE).read_text())
    if "PET_NNODES" not in os.environ:
        raise UsageError(
            "Trainer did not set PET_NNODES, so the nodes cannot find each other.",
            fix="Choose a runtime with mlPolicy.torch, such as torch-distributed.",
        )
    _prepare(spec)
    code = job_dir / job.CODE_FILE if (job_dir / job.CODE_FILE).exists() else None
    gathering = Gathering(spec, code, node, int(os.environ["PET_NNODES"]))
    if gathering.has_finished():
        say(f"This job has already finished: {spec.checkpoint_uri}")
        return None
    with tempfile.TemporaryDirectory(dir=scratch.cache_dir() if spec.in_pod else None) as folder:
        work, cwd = Path(folder), Path.cwd()
        output = gathering.begin(work)
        try:
            if spec.in_pod:  # The next attempt may be another user.
                os.umask(os.umask(0o022) & ~stat.S_IMODE(output.path.stat().st_mode))
            if code:
                cwd = work / "code"
                bundle.unpack(code.read_bytes(), cwd)
                # As if the user had started their program there, also for an entry in a subfolder.
                os.environ[torchrun.CODE_PATH] = str(cwd)
            parent = _fetch_warm_start(spec, work / "warm-start")
            surroundings.Job(
                spec.series_uri,
                spec.checkpoint_every,
                spec.keep_checkpoints,
                gathering.identity,
                provenance.with_facts(gathering.details, {"parent": parent}),
                str(code or ""),
                str(cwd) if code else "",
            ).publish(work)
            with progress.published(work, node):
                command = _enter(spec, output.path)
                failure = torchrun.run(command, cwd=cwd, work=work, node=node, output=output)
            if failure is None:
                output.close(finished=True)
                gathering.finish(parent)
                return None
            if not failure.preempted:
                gathering.abandon()
            return failure
        except Stopped:
            raise  # No note: the pod that replaces this one may already have cleared its own.
        except Error:
            gathering.abandon()
            raise
        finally:
            _finish_undisturbed()
            with contextlib.suppress(Error):
                output.close(finished=not output.is_copied or gathering.is_committed())


def _fetch_warm_start(spec: JobSpec, folder: Path) -> dict[str, str] | None:
    if not spec.warm_start:
        return None
    if spec.recipe:  # One that resumes has no use for it, and it may be gone by now.
        with contextlib.suppress(Error):
            saved = Committed.open(spec.series_uri).manifest
            return dict(saved.details["provenance"]["parent"] or {}) or None
    os.environ[env.WARM_START_DIR] = str(folder)
    return warm_start.fetch(spec.warm_start, folder)


def _prepare(spec: JobSpec) -> None:
    scratch.adopt_user()
    os.environ.update({"PYTHONUNBUFFERED": "1", env.STORAGE: spec.storage})
    # `python` in the user's command is the Python that has their packages.
    packages.prepend("PATH", os.path.dirname(sys.executable))
    modules = ["torch", "numpy", "safetensors"] if spec.recipe or spec.warm_start else ["torch"]
    if any(uri.startswith("s3://") for uri in (spec.folder, spec.warm_start)):
        modules.append("boto3")
    packages.provide(
        modules, spec.packages, purpose="Training", in_pod=spec.in_pod, index=spec.pip_index
    )


def _enter(spec: JobSpec, output_dir: Path) -> list[str]:
    """Sets the variables that the user's program reads, and returns its command."""

    def expand(leaf: Any) -> Any:
        is_text = isinstance(leaf, str)
        return leaf.replace(env.OUTPUT_DIR_TOKEN, str(output_dir)) if is_text else leaf

    os.environ.update({name: expand(value) for name, value in os.environ.items()})
    os.environ[env.OUTPUT_DIR] = str(output_dir)
    os.environ[env.PARAMS] = json.dumps(params.map_leaves(spec.params, expand))
    call = [sys.executable, "-m", "kfp_trainjob.trainer.call"]
    if spec.recipe:
        command = [*call, "recipe", spec.recipe]
    elif spec.function:
        command = [*call, "function", spec.function]
    elif spec.script:
        interpreter = "bash" if spec.script.lower().endswith(".sh") else sys.executable
        command = [interpreter, os.path.join(".", spec.script)]
    else:
        command = spec.command
    return [expand(word) for word in [*command, *spec.args]]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
