"""Runs a compiled pipeline on this computer.

`kfp.local` decides what runs when. The steps are started here, because its own runner rewrites
"python3" inside values, installs into the user's environment, and leaves a step running when it
is interrupted.
"""

import contextlib
import json
import os
import shutil
import sys
import threading
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from google.protobuf import json_format
from kfp import local
from kfp.local import executor_input_utils, executor_output_utils, placeholder_utils, status, utils
from kfp.local import task_dispatcher as dispatcher
from kfp.local.orchestrator import enhanced_dag_orchestrator as orchestrator
from kfp.pipeline_spec.pipeline_spec_pb2 import ParameterType

from kfp_trainjob.client.local import control_flow, step_process
from kfp_trainjob.client.local.step_log import StepLog
from kfp_trainjob.components._dsl import inspect_pipeline
from kfp_trainjob.contract import env, params
from kfp_trainjob.contract.errors import DiskFull, Error, Stopped, is_full, revive
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.launcher.local.process_guard import GuardedProcess

# A train step gets as long as it needs: its nodes keep to their own grace period.
_GRACE_SECONDS, _TRAIN_GRACE_SECONDS = 20.0, 86400.0


class Runner:
    """Runs one pipeline once, and keeps its steps' logs and artifacts under `root`.

    Each step gets this process's environment, with `env` on top.
    """

    def __init__(self, root: Path, run_id: str, *, env: Mapping[str, str] | None = None) -> None:
        self._root, self._run_id, self._env = root, run_id, dict(env or {})
        self._lock = threading.RLock()
        self._running: set[GuardedProcess] = set()
        self._stopped = False
        self._errors: list[Error] = []
        self.reports: list[Path] = []

    def run(self, spec: Any, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the pipeline's outputs, or raise the error of the step that failed last.

        It raises `Stopped` after `stop`. A KeyboardInterrupt stops the steps and is raised again.
        """
        executors = {
            name: utils.struct_to_executor_spec(entry)
            for name, entry in spec.deployment_spec["executors"].items()
        }
        for name, entry in executors.items():
            if entry.HasField("container"):
                step_process.check_runnable(
                    name.removeprefix("exec-"), list(entry.container.command)
                )
        workspace = self._root / "workspace"
        workspace.mkdir(parents=True, exist_ok=True)
        runner = local.SubprocessRunner(use_venv=False)
        local.init(runner, pipeline_root=str(self._root.parent), workspace_root=str(workspace))

        with (
            mock.patch.object(dispatcher, "run_single_task_implementation", self._step),
            control_flow.corrected(spec) as spec,
            contextlib.redirect_stdout(sys.stderr),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", message=".*no effect in the current local runner")
            outputs, result = orchestrator.run_enhanced_dag(
                pipeline_resource_name=self._run_id,
                dag_component_spec=spec.root,
                executors=executors,
                components=dict(spec.components.items()),
                dag_arguments=dict(values),
                pipeline_root=str(self._root.parent),
                runner=runner,
                unique_pipeline_id=self._run_id,
                fail_stack=[],
            )
        if self._stopped:
            raise Stopped("The run was stopped.")
        if result != status.Status.SUCCESS:
            *earlier, last = self._errors or [Error("The pipeline failed.", fix="See above.")]
            for error in earlier:
                error.log()
            raise last
        return dict(outputs)

    def stop(self, force: bool = False) -> None:
        """Ask the running steps to save and end, or kill them if `force`, and start no others.

        It returns at once. Any thread may call it, and so may a signal handler.
        """
        with self._lock:
            self._stopped = True
            for process in self._running:
                process.kill() if force else process.terminate()

    def _step(
        self,
        *,
        pipeline_resource_name: str,
        component_name: str,
        component_spec: Any,
        executor_spec: Any,
        arguments: Mapping[str, Any],
        pipeline_root: str,
        **_: Any,
    ) -> tuple[dict[str, Any], Any]:
        task = component_name.removeprefix("comp-")
        folder = Path(pipeline_root, pipeline_resource_name, task)
        folder.mkdir(parents=True, exist_ok=True)
        container = executor_spec.container
        kind = inspect_pipeline.kind_of({"command": container.command})
        try:
            if kind:  # An earlier step's output is known only now, and step.json would keep it.
                given = params.restore_ints(dict(arguments))
                inspect_pipeline.PlannedStep(
                    task, kind, given, container.image, False
                ).check_values()
        except Error as refusal:
            self._errors.append(refusal)
            return {}, status.Status.FAILURE
        message, inputs = _executor_input(component_spec, arguments, folder)
        step_arguments = placeholder_utils.replace_placeholders(
            full_command=list(container.args),
            executor_input_dict=inputs,
            pipeline_resource_name=self._run_id,
            task_resource_name=task,
            pipeline_root=pipeline_root,
            unique_pipeline_id=self._run_id,
        )
        command = step_process.prepare(folder, list(container.command), step_arguments)
        variables = {v.name: v.value for v in container.env if v.name != env.S3_SECRET}
        name = folder.relative_to(self._root).as_posix()
        grace = _TRAIN_GRACE_SECONDS if kind == "train" else _GRACE_SECONDS
        error = self._execute(name, command, variables, folder, grace)
        self._collect_reports(message)
        if error:
            if threading.current_thread() is not threading.main_thread() and not self._stopped:
                # The loop's other items may run for hours yet.
                error.message = f"In {name}: {error.message}"
                error.log()
            self._errors.append(error)
            return {}, status.Status.FAILURE
        outputs = executor_output_utils.get_outputs_for_task(message, component_spec)
        return outputs, status.Status.SUCCESS

    def _collect_reports(self, message: Any) -> None:
        """KFP gives an artifact no suffix, and a browser needs one."""
        for artifact in (a for each in message.outputs.artifacts.values() for a in each.artifacts):
            if artifact.type.schema_title == "system.HTML" and os.path.isfile(artifact.uri):
                self.reports.append(Path(shutil.copyfile(artifact.uri, f"{artifact.uri}.html")))

    def _execute(
        self,
        name: str,
        command: list[str],
        variables: Mapping[str, str],
        folder: Path,
        grace: float,
    ) -> Error | None:
        error_file = folder / "error.json"
        error_file.unlink(missing_ok=True)
        own = {"PYTHONUNBUFFERED": "1", env.EVENTS: "1", env.ERROR_FILE: str(error_file)}
        # Parallel iterations run in threads, and their lines need telling apart.
        in_loop = threading.current_thread() is not threading.main_thread()
        with contextlib.closing(StepLog(name, folder / "step.log", prefixed=in_loop)) as display:
            with self._lock:
                if self._stopped:
                    return Stopped(f"Step {name} was not started.")
                logger.info(f"==> {name}")
                process = GuardedProcess(
                    command,
                    env={**os.environ, **self._env, **variables, **own},
                    grace=grace,
                    on_line=display.show,
                )
                self._running.add(process)
                if self._stopped:  # The handler runs on this thread, so the lock lets it in.
                    process.terminate()
            exit_code = process.wait()
        with self._lock:
            self._running.discard(process)
        if exit_code == 0:
            return None
        with contextlib.suppress(OSError, ValueError):  # A full disk leaves it empty.
            return revive(json.loads(error_file.read_text()))
        if is_full(folder):
            return DiskFull(f"The disk that holds {folder} is full.", fix="Free some space there.")
        return Error(f"Step {name} failed with exit code {exit_code}.", fix="Its output is above.")


def _executor_input(
    component: Any, arguments: Mapping[str, Any], folder: Path
) -> tuple[Any, dict[str, Any]]:
    """As a backend builds it: an unset input is left out, and 3 is written as 3."""
    given = {name: value for name, value in arguments.items() if value is not None}
    declared = component.input_definitions
    trimmed = type(component)()
    trimmed.CopyFrom(component)
    trimmed.input_definitions.ClearField("parameters")
    artifacts = {name: value for name, value in given.items() if name in declared.artifacts}
    message = executor_input_utils.construct_executor_input(trimmed, artifacts, str(folder), False)
    inputs = json_format.MessageToDict(message)
    values = {}
    for name in given.keys() - artifacts.keys():
        kind = declared.parameters[name].parameter_type if name in declared.parameters else None
        is_double = kind == ParameterType.NUMBER_DOUBLE
        values[name] = given[name] if is_double else params.restore_ints(given[name])
    inputs.setdefault("inputs", {})["parameterValues"] = values
    return message, inputs
