"""Runs the job, and gives its checkpoint and its report to KFP."""

import base64
import os
import time

from kfp_trainjob.components import _job, _pointers, _reports, _request
from kfp_trainjob.components._bodies import Step
from kfp_trainjob.contract import params
from kfp_trainjob.contract.errors import Error, Stopped
from kfp_trainjob.contract.log import say
from kfp_trainjob.launcher.request import derive_key


def run(step: Step) -> tuple[str]:
    if "trial" not in step.arguments:
        return (_train(step),)
    # A failed step would sink the sweep, so a trial's outcome travels in place of its URI.
    trial = params.decode(step.arguments["trial"], "trial")
    try:
        trial["uri"] = _train(step)
    except Stopped:
        raise
    except Error as error:
        say(f"{error.report()}\nTrial {trial['number']} has failed, and the sweep goes on.")
        trial["error"] = " ".join([error.message, *error.evidence.splitlines()[-1:]])[:400]
    return (params.encode(trial),)


def _train(step: Step) -> str:
    output, run_id, began = step.inputs["checkpoint"], step.inputs["run_id"], time.monotonic()
    request = _request.build(
        step.arguments,
        step.context,
        key=derive_key("train", run_id, output.uri),
        run_id=run_id,
        code=base64.b64decode(step.inputs["code"]),
    )
    history = _job.perform(request, step.context)
    _pointers.write(output, "checkpoint", request.spec.checkpoint_uri)
    report = step.inputs["report"]
    # A resumed run finds its job finished, and the report from that time has the curves.
    if history.points or not os.path.exists(report.path):
        _reports.write(report, lambda: _reports.training(request, history, began))
    return request.spec.checkpoint_uri
