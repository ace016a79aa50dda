"""The main process of a node, in a pod and on a laptop: prepare, run, commit, report.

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
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kfp_trainjob.contract import bundle, catalog, env, job_spec, params
from kfp_trainjob.contract.errors import (
    Error,
    Stopped,
    Superseded,
    UsageError,
    explaining_full_disk,
)
from kfp_trainjob.contract.failure import Failure
from kfp_trainjob.contract.job_spec import JobSpec
from kfp_trainjob.contract.manifest_details import Reference
from kfp_trainjob.contract.pod import env_references
from kfp_trainjob.contract.util import log, processes
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.storage.registry import holds
from kfp_trainjob.trainer.node import (
    mpi,
    ray_driver,
    status_reporter,
    supervisor,
    topology,
    warm_start,
    xgboost_workers,
)
from kfp_trainjob.trainer.node.output import commit_external, leftover_processes, working_folder
from kfp_trainjob.trainer.node.output.commit_output import OutputCommit, PeerFailed
from kfp_trainjob.trainer.node.output.output_dir import OutputFolder
from kfp_trainjob.trainer.node.output.working_folder import WorkingFolder
from kfp_trainjob.trainer.node.topology import Topology
from kfp_trainjob.trainer.runtime import job_context, pip_install, provenance, writable_dirs
from kfp_trainjob.trainer.tracking.session import track_job


def main(argv: list[str]) -> int:
    mode, job_dir = argv[0], Path(argv[1]).absolute()
    # PID 1 ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, _stop)
    signal.signal(signal.SIGINT, _stop)
    here = Topology(0, 1)
    try:
        spec = JobSpec.loads((job_dir / job_spec.SPEC_FILE).read_text())
        os.environ[env.LOG_LEVEL] = spec.log_level
        log.set_level(spec.log_level)
        here = topology.find(mode, spec)
        with explaining_full_disk():
            failure = _run(mode, job_dir, spec, here)
    except Error as error:
        who = f"{here.title or f'node {here.node}'} ".capitalize()
        failure = Failure(
            here.node,
            error.exit_status,
            time.time(),
            message=f"{who * isinstance(error, Stopped)}{error.message} {error.fix}".strip(),
            evidence=error.evidence,
            bad_input=isinstance(error, UsageError),
            followed=isinstance(error, Stopped | PeerFailed),
            preempted=isinstance(error, Stopped),
        )
        if not isinstance(error, Stopped):
            error.log()
    if failure is None:
        return 0
    if mode != "mpirun":  # There, it is another node's.
        failure = replace(failure, node=here.node, part=here.title)
    if mode == "mpi-rank":
        mpi.report(failure)
    else:
        with contextlib.suppress(OSError):
            Path(os.environ.get(env.REPORT_FILE, env.TERMINATION_LOG)).write_text(failure.dumps())
    return failure.exit_code if failure.exit_code > 0 else 128 - failure.exit_code


def _stop(number: int, _frame: object) -> None:
    _finish_undisturbed()
    raise Stopped(f"was stopped by {signal.Signals(number).name}.")


def _finish_undisturbed() -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)


def _run(mode: str, job_dir: Path, spec: JobSpec, here: Topology) -> Failure | None:
    code = job_dir / job_spec.CODE_FILE if (job_dir / job_spec.CODE_FILE).exists() else None
    writable_dirs.adopt_user()
    env_references.apply()
    processes.adopt_orphans()
    if mode == "commit":
        commit_external.commit(spec, code)
        return None
    if mode == "mpirun" and not supervisor.starts_ranks(spec.command):
        return mpi.launch(job_dir, spec)
    crew = mpi.NodeRanks(spec, here.node) if mode == "mpi-rank" else None
    with (
        tempfile.TemporaryDirectory(
            dir=writable_dirs.cache_dir() if spec.in_pod else None
        ) as folder,
        explaining_full_disk(folder),
    ):
        if crew and crew.index:
            command, cwd = crew.await_order()
            failure = supervisor.run(command, cwd=cwd, work=Path(folder)) if command else None
            if failure is None:
                leftover_processes.end()
                crew.sign_off()
            return failure
        _prepare(spec, mode)
        return _Node(mode, spec, code, here, Path(folder), crew).run()


@dataclass
class _Node:
    mode: str
    spec: JobSpec
    code: Path | None
    here: Topology
    work: Path
    crew: mpi.NodeRanks | None

    @property
    def _code_folder(self) -> Path:
        return working_folder.for_code(self.work)

    def run(self) -> Failure | None:
        spec, here = self.spec, self.here
        gathering = OutputCommit(spec, self.code, here.node, here.nodes)
        if gathering.has_finished():
            logger.info(f"This job has already finished: {spec.checkpoint_uri}")
            if self.crew:
                self.crew.announce([], self.work)
                self.crew.await_others()
            return None
        if spec.manifest:  # As its pods would, all write to one place, which the step commits.
            shared = open_store(spec.output_uri).local_folder("") or spec.output_uri
            os.environ[env.OUTPUT_URI] = str(shared)
            return self._work(gathering, shared, None, self._warm_start())
        working = self._working_folder()
        if not here.stores:
            (self.work / "output").mkdir()
            failure = self._work(gathering, self.work / "output", None, self._warm_start())
            if failure is None:
                gathering.set_aside(working, here.title.replace(" ", "-"))
            return failure
        output = gathering.begin(self.work)
        try:
            if spec.in_pod:  # The next attempt may be another user.
                os.umask(os.umask(0o022) & ~stat.S_IMODE(output.path.stat().st_mode))
            with gathering.watching_files(), self._offering_warm_start(gathering) as parent:
                failure = self._work(gathering, output.path, output, parent)
            if failure is None:
                output.close(finished=True)
                if here.is_elastic and not supervisor.had_first_rank(self.work):
                    gathering.set_aside(working, f"node-{here.node}")
                    gathering.await_commit()
                else:
                    _commit(gathering, working)
            elif not failure.preempted:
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

    def _working_folder(self) -> WorkingFolder | None:
        """Return None where the job's files outlive it, or it is a built-in recipe."""
        if self.code:
            return WorkingFolder(self._code_folder, self.code, self.spec)
        if self.spec.in_pod and not self.spec.recipe and working_folder.goes_with_pod(Path.cwd()):
            return WorkingFolder(Path.cwd(), None, self.spec)
        return None

    @property
    def _warm_start_folder(self) -> Path:
        return self.work / "warm-start"

    def _warm_start(self) -> Reference | None:
        return _fetch_warm_start(self.spec, self._warm_start_folder)

    @contextlib.contextmanager
    def _offering_warm_start(self, gathering: OutputCommit) -> Iterator[Reference | None]:
        """Record the warm start as the parent, and take that back if the program left it unread."""
        if (offered := self._warm_start()) is None:
            yield None
            return
        earlier = gathering.parent()
        # Ahead, since a node that is killed cannot say whether its program had read it.
        gathering.set_parent(earlier or offered)
        try:
            yield offered
        finally:
            parent = offered if warm_start.was_used(self._warm_start_folder) else earlier
            if parent != (earlier or offered):
                gathering.set_parent(parent)

    def _work(
        self,
        gathering: OutputCommit,
        folder: Path | str,
        output: OutputFolder | None,
        parent: Reference | None,
    ) -> Failure | None:
        """Runs the user's program."""
        spec, code, work, cwd = self.spec, self.code, self.work, Path.cwd()
        if code:
            cwd = self._code_folder
            bundle.unpack(code.read_bytes(), cwd)
            # As if the user had started their program there, also for an entry in a subfolder.
            os.environ[supervisor.CODE_PATH] = str(cwd)
        job_context.JobContext(
            spec.series_uri,
            spec.checkpoint_every,
            spec.keep_checkpoints,
            gathering.identity,
            provenance.with_parent(gathering.details, parent),
            str(code or ""),
            str(cwd) if code else "",
            spec.expected_data,
        ).publish(work)
        os.environ[env.SHARED_URI] = gathering.shared()
        with contextlib.ExitStack() as stack:
            stack.enter_context(status_reporter.published(work, self.here.node if output else 1))
            outcome = stack.enter_context(track_job(spec, work, self.here))
            command = _enter(spec, folder)
            if self.crew:
                command = mpi.aborting(command)
                self.crew.announce(command, cwd)
            if self.mode == "ray":
                stack.enter_context(ray_driver.surrounded(spec, cwd if code else None))
            under = self.here if self.mode == "torchrun" and not spec.own_launcher else None
            starter = xgboost_workers.wire(spec) if self.mode == "xgboost" else []
            failure = supervisor.run(
                command, cwd=cwd, work=work, output=output, under=under, starter=starter
            )
            outcome.status = "FAILED" if failure else "FINISHED"
        if failure is None:
            leftover_processes.end()
        if self.crew and failure is None:
            self.crew.await_others()
        return failure


def _commit(gathering: OutputCommit, working: WorkingFolder | None) -> None:
    try:
        with explaining_full_disk():
            gathering.finish(gathering.parent(), working)
    except (Stopped, Superseded):
        raise
    except Error:
        _finish_undisturbed()  # The other nodes are about to fail, which stops this one.
        gathering.abandon()
        gathering.rescue()
        raise


def _fetch_warm_start(spec: JobSpec, folder: Path) -> Reference | None:
    if not spec.warm_start:
        return None
    own = open_store(spec.folder)
    saved = warm_start.newest_save(own)
    if saved and spec.recipe:  # It has no use for it. A script may load it in any case.
        return saved.provenance.parent
    try:
        source = holds.warm_start_of(own, spec.warm_start)
    except UsageError as error:
        if saved is None:
            raise
        logger.info(f"The job resumes from its own save, without its warm start. {error.message}")
        return saved.provenance.parent
    os.environ[env.WARM_START_DIR] = str(folder)
    if not spec.recipe:
        logger.info(
            f"The warm start is in ${env.WARM_START_DIR}, for your code or a Checkpointer to load."
        )
    parent = warm_start.fetch(source, folder)
    warm_start.watch(folder)
    return parent


def _prepare(spec: JobSpec, mode: str) -> None:
    os.environ.update({"PYTHONUNBUFFERED": "1", env.STORAGE: spec.storage})
    # `python` in the user's command is the Python that has their packages.
    pip_install.prepend("PATH", os.path.dirname(sys.executable))
    modules = ["torch"] if mode == "torchrun" or spec.recipe else []
    modules += ["numpy", "safetensors"] if modules and (spec.recipe or spec.warm_start) else []
    modules += catalog.modules_of(spec.recipe, spec.params)
    modules += ["ray"] if mode == "ray" else []
    if any(uri.startswith("s3://") for uri in (spec.folder, spec.warm_start)):
        modules.append("boto3")
    pip_install.provide(
        modules, spec.packages, purpose="Training", in_pod=spec.in_pod, index=spec.pip_index
    )


def _enter(spec: JobSpec, output_dir: Path | str) -> list[str]:
    """Sets the variables that the user's program reads, and returns its command."""

    def expand(leaf: Any) -> Any:
        is_text = isinstance(leaf, str)
        return leaf.replace(env.OUTPUT_DIR_TOKEN, str(output_dir)) if is_text else leaf

    os.environ.update({name: expand(value) for name, value in os.environ.items()})
    os.environ[env.OUTPUT_DIR] = str(output_dir)
    os.environ[env.PARAMS] = json.dumps(params.map_leaves(spec.params, expand))
    call = [sys.executable, "-m", "kfp_trainjob.trainer.node.entrypoint"]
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
