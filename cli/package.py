"""A pipeline as a KFP server gets it: its YAML, its names, and what it lacks to run there."""

import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from kfp import compiler

from kfp_trainjob.cli import loading, plan
from kfp_trainjob.components import _task
from kfp_trainjob.components.site import Site, _from_settings
from kfp_trainjob.contract import params, records, uris
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.log import looks_secret, say


@dataclass(frozen=True)
class Package:
    pipeline: Any
    name: str
    text: str

    @classmethod
    def load(cls, source: str, site: str | None, name: str | None) -> "Package":
        if site and loading.is_compiled(source):
            raise UsageError(
                "A site cannot be added to a pipeline that is already compiled.",
                fix="Name the pipeline's .py file.",
            )
        pipeline = loading.load(source, site)
        name = pipeline.pipeline_spec.pipeline_info.name[:110].strip("-") if name is None else name
        if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,108}[a-z0-9])?", name):
            raise UsageError(
                f"{name!r} cannot be the pipeline's name on a server.",
                fix="Give --pipeline-name up to 110 lower-case letters, digits and dashes.",
            )
        package = cls(pipeline, name, to_yaml(pipeline))
        for gap in sorted(set(_gaps(package.spec))):
            say(f"warning: {gap}")
        return package

    @property
    def spec(self) -> Any:
        return self.pipeline.pipeline_spec

    @property
    def version(self) -> str:
        documents = list(yaml.load_all(self.text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
        return f"{self.name}-{records.digest_of(params.restore_ints(documents))[7:19]}"

    @property
    def site(self) -> Site:
        """The one that is compiled in."""
        return next((_site(step) for step in plan.steps(self.spec, {})), Site())

    def as_manifests(self, namespace: str) -> str:
        options = compiler.compiler_utils.KubernetesManifestOptions(
            pipeline_name=self.name,
            pipeline_display_name=self.spec.pipeline_info.display_name or None,
            pipeline_version_name=self.version,
            namespace=namespace or None,
            include_pipeline_manifest=True,
        )
        return to_yaml(
            self.pipeline, kubernetes_manifest_options=options, kubernetes_manifest_format=True
        )


def to_yaml(pipeline: Any, **options: Any) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "pipeline.yaml")
        compiler.Compiler().compile(pipeline, str(path), **options)
        return path.read_text()


def _site(step: plan.PlannedStep) -> Site:
    return _from_settings(params.decode(step.site or "{}", "site"))


def _gaps(spec: Any) -> Iterator[str]:
    inputs = spec.root.input_definitions
    for name in (name for name, each in inputs.artifacts.items() if not each.is_optional):
        yield f"Nobody can fill in the artifact {name} in the UI. Make it a URI in text."
    exposed = [name for name, each in inputs.parameters.items() if each.default_value.string_value]
    for step in plan.steps(spec, {}):
        site = _site(step)
        if not site.storage or uris.parse(site.storage).scheme == "folder":
            yield "A KFP server needs pvc:// or s3:// storage. Set storage in a --site file."
        own = {site.images.get(_task.image_role(step.kind))}
        own |= {site.images.get("runtime")} if step.kind == "promote" else set()
        if not site.requirement and step.image not in own:
            yield (
                "A step's image may lack kfp-trainjob, and then fails on a KFP server. "
                "Set [images] or requirement in a --site file."
            )
        variables = (step.arguments() or {}).get("env") if step.kind == "train" else None
        exposed += [*site.env, *(variables if isinstance(variables, dict) else ())]
    for name in filter(looks_secret, exposed):
        yield f"{name} looks like a secret, and is readable in the YAML. Use secret_env."
