"""`kfp-trainjob upload`."""

import argparse
import json

from kfp_trainjob.client.cli import common


def main(options: argparse.Namespace) -> None:
    with common.only_results_on_stdout():
        done = common.client(options).upload(options.pipeline, pipeline_name=options.pipeline_name)
    print(json.dumps(vars(done)) if options.json else done.url)
