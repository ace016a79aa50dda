"""Turns the options that several commands share into the values that `client/` takes."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Iterator

from kfp_trainjob.client.api import Client
from kfp_trainjob.client.target import Target
from kfp_trainjob.contract.errors import Stopped, UsageError
from kfp_trainjob.contract.secrets import secret_guard


def target(options: argparse.Namespace) -> Target:
    return Target.of(options.site, options.namespace)


def client(options: argparse.Namespace) -> Client:
    files = {"token_file": options.token_file, "ca_file": options.ca_file}
    return Client(options.site, options.host, options.namespace, **files, debug=options.debug)


def parameters(options: argparse.Namespace) -> dict[str, str]:
    """Return the text of each `-p NAME=VALUE`."""
    given = {}
    for assignment in options.param:
        name, found, text = assignment.partition("=")
        if not found:
            secret_guard.check({"-p": assignment})
            raise UsageError(f"-p {assignment} has no value.", fix="Write it as -p NAME=VALUE.")
        given[name] = text
    return given


def only_results_on_stdout() -> contextlib.AbstractContextManager[object]:
    """Send what a pipeline file prints to the log."""
    return contextlib.redirect_stdout(sys.stderr)


@contextlib.contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Raise on the first signal, so that cleanup runs. Only a second Ctrl-C cuts that short."""
    received: list[int] = []

    def stop(number: int, _frame: object) -> None:
        received.append(number)
        if number == received[0] == signal.SIGINT:
            raise KeyboardInterrupt
        if len(received) == 1:
            raise Stopped(f"The command was stopped by {signal.Signals(number).name}.")

    previous = {
        number: signal.signal(number, stop)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGINT  # Spare nohup.
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
