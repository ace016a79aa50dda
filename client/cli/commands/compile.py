"""`kfp-trainjob compile`."""

import argparse
from pathlib import Path

from kfp_trainjob.client import load_pipeline, portability_checks
from kfp_trainjob.client.compiled_pipeline import CompiledPipeline
from kfp_trainjob.client.server import releases
from kfp_trainjob.components.config import validators
from kfp_trainjob.components.config.site import kfp_release
from kfp_trainjob.contract.errors import UsageError


def main(options: argparse.Namespace) -> None:
    output = Path(options.output).expanduser()
    if not load_pipeline.is_compiled(output.name):
        raise UsageError(f"{output} is not the name of a YAML file.", fix="End it with .yaml.")
    if not options.manifests and (options.namespace or options.pipeline_name):
        raise UsageError("-n and --pipeline-name are for manifests.", fix="Add --manifests.")
    package = CompiledPipeline.load(options.pipeline, options.site, options.pipeline_name)
    releases.check_declared(package.pipeline, kfp_release(package.site))
    portability_checks.warn(package.pipeline)
    text = package.text
    if options.manifests:
        namespace = validators.object_name(options.namespace or package.site.namespace, "-n")
        text = package.as_manifests(namespace)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(
            f"Cannot write {output}: {error.strerror}.", fix="Choose another file with -o."
        ) from error
    print(output)
