"""`kfp-trainjob compile`."""

import argparse
from pathlib import Path

from kfp_trainjob.cli import gaps, loading
from kfp_trainjob.cli.package import Package
from kfp_trainjob.cli.server import releases
from kfp_trainjob.components import _values
from kfp_trainjob.components.site import kfp_release
from kfp_trainjob.contract.errors import UsageError


def main(options: argparse.Namespace) -> None:
    output = Path(options.output).expanduser()
    if not loading.is_compiled(output.name):
        raise UsageError(f"{output} is not the name of a YAML file.", fix="End it with .yaml.")
    if not options.manifests and (options.namespace or options.pipeline_name):
        raise UsageError("-n and --pipeline-name are for manifests.", fix="Add --manifests.")
    package = Package.load(options.pipeline, options.site, options.pipeline_name)
    releases.check_declared(package.pipeline, kfp_release(package.site))
    gaps.warn(package.pipeline)
    text = package.text
    if options.manifests:
        namespace = _values.object_name(options.namespace or package.site.namespace, "-n")
        text = package.as_manifests(namespace)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(
            f"Cannot write {output}: {error.strerror}.", fix="Choose another file with -o."
        ) from error
    print(output)
