"""`kfp-trainjob upload`."""

import argparse
import json

from kfp_trainjob.client import portability_checks
from kfp_trainjob.client.compiled_pipeline import CompiledPipeline
from kfp_trainjob.client.server import uploads
from kfp_trainjob.client.server.connection import Server


def main(options: argparse.Namespace) -> None:
    package = CompiledPipeline.load(options.pipeline, options.site, options.pipeline_name)
    portability_checks.warn(package.pipeline)
    server = Server(options, options.namespace or package.site.namespace)
    done = uploads.upload(server, package, as_latest=True)
    print(json.dumps(vars(done)) if options.json else done.url)
