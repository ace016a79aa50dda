"""What `evaluate` and `export` share: both rebuild a model from a checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from kfp import dsl

from kfp_trainjob.components._dsl import inheritance, kfp_internals, lineage, task, template_builder
from kfp_trainjob.components._dsl.bundle import bundle_files, bundle_functions
from kfp_trainjob.components.config import fields, validators
from kfp_trainjob.components.config.arguments.model import EvaluateArguments
from kfp_trainjob.components.config.site import choose_site
from kfp_trainjob.components.config.validators import LATER
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.params import Object
from kfp_trainjob.contract.secrets import secret_guard
from kfp_trainjob.contract.slicing.stored import Stored

if TYPE_CHECKING:
    from kfp.dsl.pipeline_channel import PipelineChannel

_TARGETS = fields.names(EvaluateArguments, lambda rule: rule.is_definition)


def create(step: str, arguments: Object, needs: Mapping[str, str]) -> "dsl.PipelineTask":
    """Add the task. `needs` has the arguments that only a recipe can omit, each with its fix."""
    checkpoint, code, image, resources, site = (
        arguments.pop(name) for name in ("checkpoint", "code", "image", "resources", "site")
    )
    artifacts = take_source(arguments, "checkpoint", "train", checkpoint)

    if callable(arguments["model"]) or callable(arguments["load"]):
        arguments["model_in_step_code"] = True
    files = {} if code is None else bundle_files.from_path(bundle_files.locate(code))
    files |= bundle_functions.collect(arguments, _TARGETS)
    if code is not None and isinstance(arguments["model"] or arguments["load"], str):
        arguments["model_in_step_code"] = True

    found = lineage.origins(checkpoint)
    trainings = [made for made in found if made]
    for upstream in found:
        _check_ahead(upstream, step, arguments, files, needs)
    heir = inheritance.InheritedSettings(step, trainings)
    pod = heir.pod()
    arguments |= heir.variables(
        is_complete=all(found), has_pointer=bool(artifacts), has_own=arguments["env"] is not None
    )
    site = heir.site() if trainings and site is None else choose_site(site)
    image = heir.image() if trainings and image is None else image
    named = [*site.secret_env, *pod["secret_env"]]
    secret_guard.check_files(files, named, way_out="Keep the file out of code= with .gitignore")
    made = task.Producer(arguments, files, site, image, {} if resources is None else resources, pod)
    return task.create(step, made, artifacts)


def _check_ahead(
    upstream: task.Producer | None,
    step: str,
    arguments: Object,
    files: bundle_files.Files,
    needs: Mapping[str, str],
) -> None:
    """Say now what the step would otherwise find out after the training."""
    trained = upstream.arguments if upstream else {}
    if upstream and inheritance.is_torch(upstream) and arguments["load"] is None:
        _check_against(upstream, step, arguments, needs)
    elif arguments["model"] is None and trained.get("model") is None:
        arguments["any_framework"] = True  # Only the checkpoint will tell.
    shipped = (upstream.files if upstream else {}) | files
    for name in _TARGETS:
        bundle_files.check_defined(shipped, arguments.get(name), name)
    if upstream and upstream.step == "train":
        _check_importable(upstream, files, arguments)


def _check_importable(
    upstream: task.Producer, files: bundle_files.Files, arguments: Mapping[str, object]
) -> None:
    trained = upstream.arguments
    given = {name: template_builder.constant_or_later(arguments.get(name)) for name in _TARGETS}
    given["model"] = given["model"] or (None if given["load"] else trained.get("model"))
    targets = {name: validators.target(v, name) for name, v in given.items() if isinstance(v, str)}
    stored = Stored(upstream.files, trained, files)
    stored.cuts(targets.values())
    if "data" in targets and trained.get("recipe") is None:
        stored.seeds(targets["data"], targets.values())


def evaluation_behind(
    scores: "PipelineChannel",
) -> "tuple[task.Producer, PipelineChannel, PipelineChannel] | None":
    """Return what `evaluate` was given, and its outputs `scores` and `evaluation`."""
    if not lineage.is_evaluation(found := lineage.origins(scores)):
        return None
    made = inheritance.InheritedSettings("promote", [each for each in found if each]).evaluation()
    if scores.channel_type in ("Dict", "dict"):
        return made, scores, lineage.beside(scores, "evaluation")
    return made, lineage.beside(scores, "scores"), lineage.beside(scores, "evaluation")


def export_behind(model: object) -> task.Producer | None:
    """Return what `export` was given. Of several, the formats of all count."""
    found = lineage.origins(model)
    if not all(found):
        return None
    exports = [each for each in found if each]
    lists = [each.arguments.get("formats") or [] for each in exports]
    formats = [name for each in lists for name in (each if isinstance(each, list) else [LATER])]
    return replace(exports[0], arguments={"formats": formats})


def take_source(arguments: Object, name: str, step: str, source: object) -> Object:
    """Return the source as the task's artifact, or put it among the arguments if it is a URI."""
    if source is None or isinstance(source, dsl.PipelineTask):
        what = "None" if source is None else "a task"
        raise UsageError(f"{name} is {what}.", fix=f'Pass {step}(...).outputs["{name}"].')
    if isinstance(source, kfp_internals.PipelineArtifactChannel):
        return {name: source}
    arguments[name] = source
    return {}


def _check_against(
    upstream: task.Producer, step: str, arguments: Mapping[str, object], needs: Mapping[str, str]
) -> None:
    if upstream.arguments.get("recipe") is not None or "formats" in upstream.arguments:
        return
    if arguments["model"] is None and upstream.arguments.get("model") is None:
        raise UsageError(
            f"{step} cannot know which model the job's files belong to.",
            fix='Name its class in train or here, such as model="train:Net".',
        )
    for name, fix in needs.items():
        if arguments[name] is None:
            raise UsageError(f"{step} needs {name}= for a model that no recipe trained.", fix=fix)
