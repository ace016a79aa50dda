"""`kfp-trainjob upload`."""

import argparse
import json

from kfp_trainjob.cli import gaps
from kfp_trainjob.cli.package import Package
from kfp_trainjob.cli.server import uploads
from kfp_trainjob.cli.server.connection import Server


def main(options: argparse.Namespace) -> None:
    package = Package.load(options.pipeline, options.site, options.pipeline_name)
    gaps.warn(package.pipeline)
    server = Server(options, options.namespace or package.site.namespace)
    done = uploads.upload(server, package, as_latest=True)
    print(json.dumps(vars(done)) if options.json else done.url)
