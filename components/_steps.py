"""Starts a step's body. Compiled pipelines call `run_step`, so its signature is kept."""

import importlib
import json
import os
import signal
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kfp_trainjob import __version__
from kfp_trainjob.components.config import argument_template, step_arguments
from kfp_trainjob.components.steps import Step
from kfp_trainjob.components.steps.common import preflight, subfolder_mounts
from kfp_trainjob.components.steps.common.context import Context
from kfp_trainjob.contract import env, params
from kfp_trainjob.contract.errors import Error, Stopped, UsageError, explaining_full_disk
from kfp_trainjob.contract.pod import step_pod

# Raise this, here and in each step's body, whenever what a compiled step passes changes.
CONTRACT = 2

_MODULES = {
    "fingerprint": "retrain_check",
    "conclude": "retrain_record",
    "trials": "sweep_plan",
    "choose": "sweep_select",
}


def run_step(name: str, inputs: Mapping[str, Any], *, contract: int) -> tuple[Any, ...]:
    # Meant for KFP's executor alone: it hides most of kfp from the processes that we start.
    os.environ.pop("_KFP_RUNTIME", None)
    stop_on_signals()
    try:
        _check_contract(contract)
        step_pod.reveal()
        body = params.decode(inputs["arguments"], "arguments")
        arguments = step_arguments.check(name, argument_template.fill(body, inputs))
        context = Context.read(inputs["site"], os.environ)
        # The step has this process to itself, and the processes that it starts need these too.
        os.environ.update({env.STORAGE: str(context.storage)}, **context.storage_settings.s3)
        folders = subfolder_mounts.of_this_pod() if context.in_pod else []
        with explaining_full_disk(), subfolder_mounts.provided(folders):
            preflight.check(name, arguments, context)
            module = importlib.import_module(
                f"kfp_trainjob.components.steps.{_MODULES.get(name, name)}"
            )
            return tuple(module.run(Step(inputs, arguments, context)))
    except Error as error:
        if os.environ.get(env.DEBUG):
            traceback.print_exc()
        try:
            # `kfp-trainjob run` shows it, as its own last words.
            Path(os.environ[env.ERROR_FILE]).write_text(json.dumps(error.as_dict()))
        except (KeyError, OSError):
            error.log()
        sys.exit(error.exit_status)


def _check_contract(contract: int) -> None:
    if contract != CONTRACT:
        raise UsageError(
            f"This pipeline was compiled by {'a newer' if contract > CONTRACT else 'an older'} "
            f"kfp-trainjob than the {__version__} that runs this step.",
            fix=f"Run `kfp-trainjob compile` again with {__version__}, or set the site's images or "
            "requirement to the version that compiled it.",
        )


def stop_on_signals() -> None:
    signal.signal(signal.SIGTERM, _stop)
    signal.signal(signal.SIGINT, _stop)


def _stop(number: int, _frame: object) -> None:
    # Once is enough: a second signal must not cut the clean-up short.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise Stopped(f"The step was stopped by {signal.Signals(number).name}.")
