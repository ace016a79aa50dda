"""`kfp-trainjob run`: the steps on this computer, and the job here or on a cluster."""

import argparse
import datetime
import json
import os
import secrets
import shlex
import signal
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kfp import dsl

from kfp_trainjob.client import load_pipeline, parameters
from kfp_trainjob.client.cli import common
from kfp_trainjob.client.cli.options import FOR_HOST
from kfp_trainjob.client.local.runner import Runner
from kfp_trainjob.components._dsl import inspect_pipeline
from kfp_trainjob.components.steps.common import preflight
from kfp_trainjob.components.steps.common.context import Context
from kfp_trainjob.contract import env, layout, params, uris
from kfp_trainjob.contract.errors import Error, Stopped, UsageError
from kfp_trainjob.contract.util.log import logger, write_line
from kfp_trainjob.trainer.runtime.writable_dirs import cache_dir


def main(options: argparse.Namespace) -> None:
    if options.host is not None:
        from kfp_trainjob.client.cli.commands import run_remote

        run_remote.main(options)
        return
    for name in FOR_HOST:
        if getattr(options, name):
            raise UsageError(
                f"--{name.replace('_', '-')} needs --host.", fix="Add it, or leave this out."
            )
    started = time.monotonic()
    common.tell_steps(options, on_cluster=options.cluster)
    spec = load_pipeline.load(options.pipeline, options.site).pipeline_spec
    values = parameters.resolve(spec, options.param)
    storage = _check_ahead(spec, values, is_new=not options.resume)

    # KFP's own artifacts need a folder, whatever the storage is.
    home = Path(storage.path) if storage.scheme == "folder" else cache_dir()
    run_id = _choose_id(home / layout.RUNS, options.resume)
    root = home / layout.RUNS / run_id
    # Said first too, since a run that is killed can say nothing.
    logger.info(f"Run {run_id}")
    words = options.argv if options.resume else [*options.argv, "--resume", run_id]
    how = f"To continue it: {shlex.join(['kfp-trainjob', *words])}"
    runner = Runner(root, run_id)
    received = _stop_on_signals(runner)
    try:
        outputs = params.map_leaves(runner.run(spec, values), _shown)
    except Stopped:
        if received[0] == signal.SIGINT:
            raise KeyboardInterrupt(how) from None
        raise Stopped(f"The run was stopped by {received[0].name}.", fix=how) from None
    except Error as error:
        if not isinstance(error, UsageError):
            write_line(how)
        raise
    finally:
        for report in runner.reports:
            logger.info(f"Report: {report}")
    outputs = _with_declared_types(spec, outputs)

    logger.info(f"\n{spec.pipeline_info.name} finished in {time.monotonic() - started:.0f} s")
    logger.info(f"Checkpoints and exports are in {storage}")
    logger.info(f"The steps' logs and KFP artifacts are in {root}")
    if options.json:
        print(json.dumps(outputs, sort_keys=True))
        return
    width = max(map(len, outputs), default=0)
    for name, value in sorted(outputs.items()):
        print(f"{name:<{width}}  {value if isinstance(value, str) else json.dumps(value)}")


def _stop_on_signals(runner: Runner) -> list[signal.Signals]:
    """Make signals stop the run. The returned list collects those that arrive."""
    received: list[signal.Signals] = []

    def stop(number: int, _frame: object) -> None:
        is_second = number == signal.SIGINT and received[:1] == [signal.SIGINT]
        if number == signal.SIGINT and not received:
            logger.info("Stopping. A second Ctrl-C ends it at once, without saving.")
        received.append(signal.Signals(number))
        runner.stop(force=is_second)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGINT:  # Spare nohup.
            signal.signal(number, stop)
    return received


def _choose_id(runs: Path, resumed: str | None) -> str:
    if resumed is None:
        return f"{datetime.datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
    known = sorted(os.listdir(runs)) if runs.is_dir() else []
    if resumed not in known:
        latest = f" The latest there: {', '.join(known[-3:])}." if known else ""
        raise UsageError(
            f"There is no run {resumed!r} in {runs}.",
            fix=f"Use the working folder and the storage that it was started with.{latest}",
        )
    return resumed


def _check_ahead(spec: Any, values: Mapping[str, Any], *, is_new: bool) -> uris.Location:
    """Refuses now what a later step would refuse after the training. Returns the storage."""
    steps = inspect_pipeline.steps(spec, values)
    if not steps:
        return uris.parse(os.environ.get(env.STORAGE) or uris.DEFAULT_STORAGE)
    # Every argument first: that is instant, where the checks below may fetch data.
    checked = [
        (step, step.definition.arguments_type() if step.conditional else step.arguments())
        for step in steps
    ]
    contexts = [Context.read(step.site, os.environ) for step in steps]
    for (step, arguments), context in reversed(list(zip(checked, contexts, strict=True))):
        preflight.check(step.kind, arguments, context)
        if is_new:
            preflight.check_warm_start(arguments, context)
    return contexts[0].storage


def _shown(value: Any) -> Any:
    return value.metadata.get("location", value.uri) if isinstance(value, dsl.Artifact) else value


def _with_declared_types(spec: Any, outputs: dict[str, Any]) -> dict[str, Any]:
    declared = spec.root.output_definitions.parameters
    return {
        name: value if name in declared and isinstance(value, float) else params.restore_ints(value)
        for name, value in outputs.items()
    }
