"""Turns the options that several commands share into the values that `client/` takes."""

import argparse
import contextlib
import sys

from kfp_trainjob.client.api import Client
from kfp_trainjob.client.target import Target
from kfp_trainjob.contract.errors import UsageError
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
