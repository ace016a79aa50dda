"""`kfp-trainjob compile`."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from kfp import compiler

from kfp_trainjob.cli import loading, plan
from kfp_trainjob.components import _task
from kfp_trainjob.components.site import _from_settings
from kfp_trainjob.contract import params, uris
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.log import say


def main(options: argparse.Namespace) -> None:
    output = Path(options.output).expanduser()
    if not loading.is_compiled(output.name):
        raise UsageError(f"{output} is not the name of a YAML file.", fix="End it with .yaml.")
    if options.site and loading.is_compiled(options.pipeline):
        raise UsageError(
            "A site cannot be added to a pipeline that is already compiled.",
            fix="Name the pipeline's .py file.",
        )
    pipeline = loading.load(options.pipeline, options.site)
    text = to_yaml(pipeline)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(
            f"Cannot write {output}: {error.strerror}.", fix="Choose another file with -o."
        ) from error
    for gap in _gaps(pipeline):
        say(f"warning: {gap}")
    print(output)


def to_yaml(pipeline: Any) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "pipeline.yaml")
        compiler.Compiler().compile(pipeline, str(path))
        return path.read_text()


def _gaps(pipeline: Any) -> list[str]:
    """What the YAML lacks to run on a KFP server."""
    gaps = set()
    for step in plan.steps(pipeline.pipeline_spec, {}):
        site = _from_settings(params.decode(step.site or "{}", "site"))
        if not site.storage or uris.parse(site.storage).scheme == "folder":
            gaps.add("A KFP server needs pvc:// or s3:// storage. Set storage in a --site file.")
        if not site.requirement and step.image != site.images.get(_task.image_role(step.kind)):
            gaps.add(
                "A step's image may lack kfp-trainjob, and then fails on a KFP server. "
                "Set [images] or requirement in a --site file."
            )
    return sorted(gaps)
