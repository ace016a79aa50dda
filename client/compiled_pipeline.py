"""A pipeline as a KFP server gets it: its YAML and its names."""

import functools
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import yaml
from kfp import compiler
from kfp.components import BaseComponent
from kfp.pipeline_spec.pipeline_spec_pb2 import PipelineSpec

from kfp_trainjob.client import load_pipeline
from kfp_trainjob.client.target import Target
from kfp_trainjob.components._dsl import inspect_pipeline, kfp_internals
from kfp_trainjob.components.config.site import Site
from kfp_trainjob.contract import checkpoint_manifest, params
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.launcher.kube import yaml_output


@dataclass(frozen=True)
class CompiledPipeline:
    pipeline: BaseComponent
    name: str
    text: str

    @classmethod
    def load(
        cls, source: load_pipeline.PipelineSource, target: Target, name: str | None
    ) -> "CompiledPipeline":
        if target.site and not callable(source) and load_pipeline.is_compiled(str(source)):
            raise UsageError(
                "A site cannot be added to a pipeline that is already compiled.",
                fix="Name the pipeline's .py file.",
            )
        pipeline = load_pipeline.load(source, target)
        name = pipeline.pipeline_spec.pipeline_info.name[:110].strip("-") if name is None else name
        if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,108}[a-z0-9])?", name):
            raise UsageError(
                f"{name!r} cannot be the pipeline's name on a server.",
                fix="Give pipeline_name (--pipeline-name) up to 110 lower-case letters, digits "
                "and dashes.",
            )
        return cls(pipeline, name, to_yaml(pipeline))

    @property
    def spec(self) -> PipelineSpec:
        return self.pipeline.pipeline_spec

    @functools.cached_property
    def version(self) -> str:
        documents = list(yaml.load_all(self.text, load_pipeline.YAML_LOADER))
        return f"{self.name}-{checkpoint_manifest.digest_of(params.restore_ints(documents))[7:19]}"

    @functools.cached_property
    def site(self) -> Site:
        """The site that is compiled into the steps."""
        steps = inspect_pipeline.steps(self.spec, {})
        return steps[0].compiled_site() if steps else Site()

    @functools.cached_property
    def steps(self) -> set[str]:
        """The names that a server may show for the pipeline's steps."""
        parts = self.spec.components
        return {
            name
            for each in (self.spec.root, *parts.values())
            for key, task in each.dag.tasks.items()
            if parts[task.component_ref.name].executor_label
            for name in (key, task.task_info.name)
        }

    def as_manifests(self, namespace: str) -> str:
        options = kfp_internals.KubernetesManifestOptions(
            pipeline_name=self.name,
            pipeline_display_name=self.spec.pipeline_info.display_name or None,
            pipeline_version_name=self.version,
            namespace=namespace or None,
            include_pipeline_manifest=True,
        )
        text = to_yaml(
            self.pipeline, kubernetes_manifest_options=options, kubernetes_manifest_format=True
        )
        # The compiler leaves a default such as "1e-4" unquoted, which kubectl reads as a number.
        return yaml_output.as_yaml(yaml.load_all(text, load_pipeline.YAML_LOADER))


def to_yaml(pipeline: BaseComponent, **options: object) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "pipeline.yaml")
        compiler.Compiler().compile(pipeline, str(path), **options)
        return path.read_text()
