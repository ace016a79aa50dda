"""`kfp-trainjob upload`."""

import argparse
import json

from kfp_trainjob.cli.package import Package
from kfp_trainjob.cli.server import uploads
from kfp_trainjob.cli.server.connection import Server


def main(options: argparse.Namespace) -> None:
    package = Package.load(options.pipeline, options.site, options.pipeline_name)
    done = uploads.upload(Server(options, options.namespace or package.site.namespace), package)
    print(json.dumps(vars(done)) if options.json else done.url)
