"""Parses the command line. A command's module, and kfp with it, loads only when it is chosen."""

import argparse
import importlib
import os
import sys
import traceback
from collections.abc import Sequence

from kfp_trainjob import __version__
from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import Error
from kfp_trainjob.contract.log import say

_PIPELINE = "classifier (built in), file.py, file.py:function or a compiled YAML file"


def parser() -> argparse.ArgumentParser:
    # A flag that can be shortened today would break when a later release adds its neighbour.
    root = argparse.ArgumentParser(
        prog="kfp-trainjob",
        description="Run and compile Kubeflow pipelines that train, evaluate and export.",
        allow_abbrev=False,
    )
    root.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    root.add_argument("--debug", action="store_true", help="show our own tracebacks")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.add_argument(
            "--debug",
            action="store_true",
            default=argparse.SUPPRESS,
            help="show our own tracebacks",
        )
        sub.add_argument("--site", metavar="FILE", help=f"the site file (default: ${env.SITE})")
        return sub

    run = command("run", "run a pipeline's steps on this computer")
    run.add_argument("pipeline", metavar="PIPELINE", help=_PIPELINE)
    run.add_argument(
        "-p",
        "--param",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="set a pipeline parameter; lists and dicts are JSON",
    )
    run.add_argument(
        "--storage",
        metavar="DIR|s3://...",
        help="where checkpoints and exports go (default: the site's, else ./kfp-trainjob-runs)",
    )
    run.add_argument(
        "--cluster", action="store_true", help="send the job to the current Kubernetes context"
    )
    run.add_argument("--json", action="store_true", help="print the outputs as one JSON object")

    compile_ = command("compile", "write a pipeline as YAML for a KFP server")
    compile_.add_argument("pipeline", metavar="PIPELINE", help=_PIPELINE)
    compile_.add_argument("-o", "--output", required=True, metavar="FILE", help="the YAML file")
    return root


def main(argv: Sequence[str] | None = None) -> int:
    options = parser().parse_args(argv)
    if options.debug:
        os.environ[env.DEBUG] = "1"
    try:
        importlib.import_module(f"kfp_trainjob.cli.{options.command}").main(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        say("Interrupted.")
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if options.debug:
            traceback.print_exc()
        if not isinstance(error, Error):
            error = Error(f"{type(error).__name__}: {error}", fix="(--debug shows where.)")
        say(error.report())
        return error.exit_status
    return 0
