"""The bodies of the steps. Compiled pipelines call `run_step`, so its signature is kept."""

import base64
import json
import os
import signal
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kfp_trainjob import __version__
from kfp_trainjob.components import _checks, _pointers, _preflight, _request, _template
from kfp_trainjob.components._context import LOCAL, Context
from kfp_trainjob.contract import env, params
from kfp_trainjob.contract.errors import Error, Stopped, UsageError
from kfp_trainjob.contract.log import say
from kfp_trainjob.launcher import run
from kfp_trainjob.launcher.local import LocalJob
from kfp_trainjob.launcher.request import derive_key
from kfp_trainjob.storage.checkpoints import Committed, read_manifest
from kfp_trainjob.storage.store import open_store
from kfp_trainjob.trainer import packages, scratch, tasks

# Raised when a compiled step needs something that an older package would get wrong.
CONTRACT = 1


@dataclass(frozen=True)
class _Step:
    inputs: Mapping[str, Any]
    arguments: _checks.Arguments
    context: Context


def run_step(name: str, inputs: Mapping[str, Any], *, contract: int) -> tuple[Any, ...]:
    # Meant for KFP's executor alone: it hides most of kfp from the processes that we start.
    os.environ.pop("_KFP_RUNTIME", None)
    signal.signal(signal.SIGTERM, _stop)
    signal.signal(signal.SIGINT, _stop)
    try:
        if contract > CONTRACT or name not in _BODIES:
            raise UsageError(
                f"This pipeline needs a newer kfp-trainjob than its step's {__version__}.",
                fix="Update the site's images or requirement, or compile with that version.",
            )
        body = params.decode(inputs["arguments"], "arguments")
        arguments = _checks.check(name, _template.fill(body, inputs))
        context = Context.read(inputs["site"], os.environ)
        _preflight.check(name, arguments, context)
        return _BODIES[name](_Step(inputs, arguments, context))
    except Error as error:
        if os.environ.get(env.DEBUG):
            traceback.print_exc()
        if path := os.environ.get(env.ERROR_FILE):
            # `kfp-trainjob run` shows it, as its own last words.
            Path(path).write_text(json.dumps(error.as_dict()))
        else:
            say(error.report())
        sys.exit(error.exit_status)


def _stop(number: int, _frame: object) -> None:
    # Once is enough: a second signal must not cut the clean-up short.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise Stopped(f"The step was stopped by {signal.Signals(number).name}.")


def _train(step: _Step) -> tuple[str]:
    output, run_id = step.inputs["checkpoint"], step.inputs["run_id"]
    request = _request.build(
        step.arguments,
        step.context,
        key=derive_key("train", run_id, output.uri),
        run_id=run_id,
        code=base64.b64decode(step.inputs["code"]),
    )
    context, uri = step.context, request.spec.checkpoint_uri

    def is_committed() -> bool:
        return context.reaches_storage and read_manifest(open_store(uri)) is not None

    if context.backend == LOCAL:
        run.run(LocalJob(request), request.limits)
    else:
        from kfp_trainjob.launcher.cluster import ClusterJob

        # KFP may start a step again after it has deleted its job. Without the storage to look
        # at, only the lease can say that the work is done.
        linger = context.in_pod and not context.reaches_storage
        run.run(ClusterJob(request, is_committed, linger=linger), request.limits)
    if context.reaches_storage and not is_committed():
        raise Error(
            f"The job finished, but there is no checkpoint at {uri}.",
            fix="Check that its pods and this step reach the same storage.",
        )
    _pointers.write(output, "checkpoint", uri)
    return (uri,)


def _evaluate(step: _Step) -> tuple[dict[str, float], float]:
    result = _with_model("evaluate", step, {})
    for name, value in result["scores"].items():
        step.inputs["metrics"].log_metric(name, value)
    if confusion := result["confusion"]:
        matrix = step.inputs["confusion_matrix"]
        matrix.log_confusion_matrix(confusion["classes"], confusion["matrix"])
    return result["scores"], result["score"]


def _export(step: _Step) -> tuple[str]:
    output = step.inputs["model"]
    asked = json.dumps([step.arguments, step.inputs["code"]], sort_keys=True)  # For --resume.
    key = derive_key("export", step.inputs["run_id"], f"{output.uri} {asked}")
    uri = str(step.context.storage / "exports" / key)
    # A step that is started again must not write over what it has committed.
    if read_manifest(open_store(uri)) is None:
        _with_model("export", step, {"formats": ["onnx"], "target": uri})
    _pointers.write(output, "export", uri)
    return (uri,)


def _with_model(name: str, step: _Step, defaults: Mapping[str, Any]) -> dict[str, Any]:
    options = {**defaults, **step.arguments}
    if step.inputs["checkpoint"] is not None:
        options["checkpoint"] = _pointers.read(step.inputs["checkpoint"])
    if "checkpoint" not in options:
        raise UsageError(
            f"{name} was given no checkpoint.", fix="Pass the output of train, or a URI."
        )
    trained_with = Committed.open(options["checkpoint"]).manifest.details["provenance"]["packages"]
    scratch.adopt_user()
    packages.provide(
        _preflight.modules_for(name, options),
        options.get("packages", trained_with),
        purpose=f"The {name} step",
        in_pod=step.context.in_pod,
        index=step.context.site.pip_index,
    )
    return tasks.run(name, options, step.inputs["code"])


_BODIES = {"train": _train, "evaluate": _evaluate, "export": _export}
