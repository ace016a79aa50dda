"""Starts, follows and lists runs on a KFP server."""

import datetime
import time
from collections.abc import Container, Mapping
from dataclasses import replace

from kfp_server_api import V2beta1PipelineVersionReference, V2beta1Run, V2beta1RuntimeConfig

from kfp_trainjob.client.compiled_pipeline import CompiledPipeline
from kfp_trainjob.client.results import CANCELED, FAILED, Run, RunFailed
from kfp_trainjob.client.server import uploads
from kfp_trainjob.client.server.connection import Server, ServerRefused, ServerUnreachable
from kfp_trainjob.contract.errors import Error, Interrupted
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.contract.util.retry import backoff

ENDED = ("SUCCEEDED", "FAILED", "CANCELED", "SKIPPED")
_NEWEST = "created_at desc"
_PATIENCE_SECONDS = 600
_WORST_LAST = ("SUCCEEDED", "PENDING", "RUNNING", "FAILED")


def run(
    server: Server,
    compiled: CompiledPipeline,
    values: Mapping[str, object],
    experiment: str | None,
    service_account: str | None,
) -> Run:
    """Upload the pipeline, start a run of it, and wait for that run to succeed."""
    uploaded = uploads.upload(server, compiled)
    body = V2beta1Run(
        experiment_id=server.experiment(experiment or compiled.name),
        display_name=f"{compiled.name} {datetime.datetime.now():%Y-%m-%d %H:%M:%S}",
        pipeline_version_reference=V2beta1PipelineVersionReference(
            pipeline_id=uploaded.pipeline_id, pipeline_version_id=uploaded.version_id
        ),
        runtime_config=V2beta1RuntimeConfig(parameters=dict(values)),
        service_account=service_account,
    )
    made = server.call("start the run", server.client.runs.run_service_create_run, body)
    started = _as_run(server, made, compiled.name)
    logger.info(f"Run {started.url}")
    goes_on = f"The run goes on, and can be terminated on its page: {started.url}"
    try:
        ended = _follow(server, started.id, compiled.steps)
    except KeyboardInterrupt:
        raise Interrupted(goes_on, started.id) from None
    except Error as error:
        error.fix, error.run_id = f"{error.fix} {goes_on}".strip(), started.id
        raise
    result = replace(started, state=_state(ended))
    if result.state == CANCELED:
        raise RunFailed(result, "The run was terminated.")
    if result.state == FAILED:
        failed = [name for name, state in _steps(ended, compiled.steps).items() if state == FAILED]
        raise RunFailed(
            result,
            f"The run failed in {', '.join(failed)}." if failed else "The run failed.",
            fix=f"The step's log ends with the reason: {result.url}",
            evidence=ended.error.message if ended.error and ended.error.message else "",
        )
    return result


def list_runs(server: Server) -> list[Run]:
    """Return the runs of the server's namespace, the newest first."""
    scope, api = {"namespace": server.namespace}, server.client
    pipelines = server.each("pipelines", api.pipelines.pipeline_service_list_pipelines, **scope)
    names = {each.pipeline_id: each.name or each.display_name for each in pipelines}
    found = []
    for each in server.each("runs", api.runs.run_service_list_runs, sort_by=_NEWEST, **scope):
        reference = each.pipeline_version_reference
        found.append(_as_run(server, each, names.get(reference and reference.pipeline_id, "")))
    return found


def _as_run(server: Server, run: V2beta1Run, pipeline: str) -> Run:
    url = server.link(f"runs/details/{run.run_id}")
    return Run(id=run.run_id, state=_state(run), pipeline=pipeline, started=run.created_at, url=url)


def _state(run: V2beta1Run) -> str:
    """The server ends a terminated run as FAILED."""
    is_terminated = any(each.state == "CANCELING" for each in run.state_history or [])
    return CANCELED if is_terminated and run.state == FAILED else run.state or "PENDING"


def _follow(server: Server, run_id: str, names: Container[str]) -> V2beta1Run:
    """Log each change of the run and of the steps with these names, until the run ends."""
    states: dict[str, str] = {}
    pauses, silent_since, is_terminated = backoff(0.25, 10, 1.25), None, False
    while True:
        try:
            run = server.call("show the run", server.client.get_run, run_id)
        except (ServerUnreachable, ServerRefused) as error:
            if isinstance(error, ServerRefused) and error.status < 500 and error.status != 429:
                raise
            if silent_since is None:
                silent_since = time.monotonic()
                logger.info(f"Waiting: {error.message}")
            if time.monotonic() - silent_since > _PATIENCE_SECONDS:
                raise
        else:
            silent_since = None
            is_terminated |= run.state == "CANCELING"
            run.state = CANCELED if is_terminated and run.state == FAILED else _state(run)
            for name, state in {**_steps(run, names), "The run": run.state}.items():
                if states.get(name) != state:
                    states[name] = state
                    logger.info(f"{name}: {state.lower()}")
            if run.state in ENDED:
                return run
        time.sleep(next(pauses))


def _steps(run: V2beta1Run, names: Container[str]) -> dict[str, str]:
    """The server also lists Argo's own nodes, and a loop's step once for each item."""
    tasks = (run.run_details and run.run_details.task_details) or []
    known = [task for task in tasks if task.display_name in names and task.state]
    known.sort(key=lambda task: _WORST_LAST.index(task.state) if task.state in _WORST_LAST else -1)
    return {task.display_name: task.state for task in known}
