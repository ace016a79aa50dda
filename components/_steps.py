"""Starts a step's body. Compiled pipelines call `run_step`, so its signature is kept."""

import json
import os
import pkgutil
import signal
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path

from kfp_trainjob import __version__
from kfp_trainjob.components.config import argument_template, step_table
from kfp_trainjob.components.config.step_table import CONTRACT
from kfp_trainjob.components.steps import Step
from kfp_trainjob.components.steps.common import preflight, subfolder_mounts
from kfp_trainjob.components.steps.common.context import Context
from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import Error, Stopped, UsageError, explaining_full_disk
from kfp_trainjob.contract.pod import step_pod


def run_step(name: str, inputs: Mapping[str, object], *, contract: int) -> tuple[object, ...]:
    # Meant for KFP's executor alone: it hides most of kfp from the processes that we start.
    os.environ.pop("_KFP_RUNTIME", None)
    signal.signal(signal.SIGTERM, _stop)
    signal.signal(signal.SIGINT, _stop)
    try:
        _check_contract(contract)
        step_pod.reveal()
        step = step_table.named(name)
        arguments = step.parse(argument_template.read_arguments(step, inputs))
        context = Context.read(argument_template.read_site(inputs), os.environ)
        # The step has this process to itself, and the processes that it starts need these too.
        os.environ.update({env.STORAGE: str(context.storage)}, **context.storage_settings.s3)
        folders = subfolder_mounts.of_this_pod() if context.in_pod else []
        with explaining_full_disk(), subfolder_mounts.provided(folders):
            arguments = preflight.check(name, arguments, context)
            return tuple(pkgutil.resolve_name(step.body)(Step(inputs, arguments, context)))
    except Error as error:
        if os.environ.get(env.DEBUG):
            traceback.print_exc()
        try:
            # `kfp-trainjob run` shows it, as its own error.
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


def _stop(number: int, _frame: object) -> None:
    # Once is enough: a second signal must not cut the clean-up short.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise Stopped(f"The step was stopped by {signal.Signals(number).name}.")
