"""`kfp-trainjob compile`."""

import argparse
from pathlib import Path

from kfp_trainjob.client.api import Client
from kfp_trainjob.client.cli import common
from kfp_trainjob.contract.errors import UsageError


def main(options: argparse.Namespace) -> None:
    if not options.manifests and (options.namespace or options.pipeline_name):
        raise UsageError("-n and --pipeline-name are for manifests.", fix="Add --manifests.")
    with common.only_results_on_stdout():
        Client(options.site, namespace=options.namespace).compile(
            options.pipeline,
            options.output,
            manifests=options.manifests,
            pipeline_name=options.pipeline_name,
        )
    print(Path(options.output).expanduser())
