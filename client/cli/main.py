"""Runs a command. A command's module, and kfp with it, loads only when it is chosen."""

import contextlib
import importlib
import os
import sys
import traceback
from collections.abc import Sequence

from kfp_trainjob.client.cli.options import parser
from kfp_trainjob.contract.errors import Error, explaining_full_disk
from kfp_trainjob.contract.util import log
from kfp_trainjob.contract.util.log import write_line
from kfp_trainjob.contract.util.subprocesses import importing


def main(argv: Sequence[str] | None = None) -> int:
    options = parser().parse_args(argv)
    options.argv = list(sys.argv[1:] if argv is None else argv)
    try:
        with log.at_level(options.log_level), explaining_full_disk():
            name = f"kfp_trainjob.client.cli.commands.{options.command}"
            # A caller that passes `argv` shares its process, and keeps its garbage collector.
            with importing() if argv is None else contextlib.nullcontext():
                command = importlib.import_module(name)
            command.main(options)
            sys.stdout.flush()
    except KeyboardInterrupt as interrupt:
        write_line(f"Interrupted. {interrupt}".strip())
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if options.debug:
            traceback.print_exc()
        if not isinstance(error, Error):
            error = Error(f"{type(error).__name__}: {error}", fix="(--debug shows where.)")
        error.log()
        return error.exit_status
    return 0
