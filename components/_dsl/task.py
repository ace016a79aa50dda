"""Turns a step's arguments into a KFP task: its inputs, image, mounts and Secrets."""

import base64
import copy
import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kfp import dsl

from kfp_trainjob.components._dsl import kfp_patches, lineage, pipeline_secret_scan, pod_settings
from kfp_trainjob.components._dsl.lineage import Producer as Producer
from kfp_trainjob.components._dsl.lineage import producer_of as producer_of
from kfp_trainjob.components.config import argument_template, kind_rules, step_arguments
from kfp_trainjob.components.config.site import Site
from kfp_trainjob.components.config.validators import LATER
from kfp_trainjob.contract import bundle, params
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.pod.stock_images import STOCK_IMAGES

if TYPE_CHECKING:
    from kfp.dsl import PipelineTask

_KFP_TYPES = {"str": "String", "int": "Integer", "float": "Float", "bool": "Boolean"}
_KFP_TYPES |= {"list": "List", "dict": "Dict"}

# Runs ahead of KFP's executor, on an image that may have neither it nor this package.
_PREAMBLE = """\
import importlib.util, json, os, subprocess, sys, tempfile
install, command = json.loads(sys.argv[1]), sys.argv[2:]
if not all(map(importlib.util.find_spec, ["kfp", "kfp_trainjob"])):
    if not install:
        sys.exit("error: This step's image lacks kfp-trainjob. In the site file, name [images] "
                 "that have it, or a pip requirement that installs it, and compile again.")
    folder = tempfile.mkdtemp()
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if subprocess.call([*pip, "--no-cache-dir", "--target", folder, *install]):
        sys.exit("error: pip could not install the site file's requirement. Its reason is above.")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.getenv("PYTHONPATH")]))
os.execvp(command[0], command)
"""


def pass_on(task: "PipelineTask", made: Producer) -> None:
    """For a task whose output is another one's checkpoint."""
    lineage.remember(task, replace(made, step="train"))


def image_role(step: str) -> str:
    """Which of the site's images a step runs on, unless it is given one."""
    return "runtime" if step in ("evaluate", "export") else "launcher"


@functools.cache
def plain_component(body: Callable[..., Any]) -> Any:
    """The component as its committed YAML has it: no site, and no inputs of one call's own."""
    step = body.__name__.removesuffix("_step")
    image = STOCK_IMAGES[image_role(step)]
    component = dsl.component(
        body, base_image=image, install_kfp_package=False, artifact_previews=False
    )
    component.name = component.component_spec.name = step
    container = component.component_spec.implementation.container
    container.command = ["python3", "-c", _PREAMBLE, "[]", *container.command]
    return component


def create(
    body: Callable[..., Any], made: Producer, artifacts: Mapping[str, Any] | None = None
) -> "PipelineTask":
    from kfp.dsl import pipeline_context, python_component, structures

    kfp_patches.correct()
    pipeline_secret_scan.guard()
    plain, site = plain_component(body), made.site
    template = argument_template.Template(made.arguments, reserved=set(body.__annotations__))
    later = dict.fromkeys(template.inputs, LATER)
    checked = step_arguments.check(plain.name, argument_template.fill(template.body, later))
    if plain.name == "train":
        kind_rules.check(checked, site)
    inputs = {
        "arguments": params.encode(template.body),
        # Resolved only as the whole value of an input. It also defeats a cache that is forced on.
        "run_id": dsl.PIPELINE_JOB_ID_PLACEHOLDER,
        **(artifacts or {}),
        **template.inputs,
    }
    if made.files:
        inputs["code"] = base64.b64encode(bundle.pack(made.files)).decode()
    if site != Site():  # Without a site, the step reads the one that its environment names.
        inputs["site"] = params.encode(params.plain(vars(site), "site"))
    if pipeline_context.Pipeline.get_default_pipeline() is None:
        raise UsageError(
            f"{plain.name}() was called outside a pipeline.",
            fix="Call it in a @dsl.pipeline function, and start that with `kfp-trainjob run`.",
        )

    spec = copy.deepcopy(plain.component_spec)
    for name, source in template.inputs.items():
        kind = getattr(source, "channel_type", "String")
        # The items of a loop over constants have Python's names for their types.
        kind = _KFP_TYPES.get(kind, kind)
        spec.inputs[name] = structures.InputSpec(type=kind, optional=True)
    container = spec.implementation.container
    # The executor passes only what the function declares.
    declared = "".join(f"    {name}: {kind} = None,\n" for name, kind in template.types.items())
    container.command[-1] = container.command[-1].replace("    *,\n", f"    *,\n{declared}", 1)
    if site.requirement:
        index = ["--index-url", site.pip_index] if site.pip_index else []
        container.command[3] = json.dumps([*index, "--", site.requirement]).replace("$", "$$")

    task = python_component.PythonComponent(component_spec=spec, python_func=body)(**inputs)
    # A recurring run would otherwise train once, and a step that reads storage would go stale.
    task.set_caching_options(False)
    image = made.image
    if image is None or (isinstance(image, str) and not image):
        image = site.images.get(image_role(plain.name))
    if image is not None:
        task.set_container_image(image)
    pod_settings.connect(task, site, waits=plain.name == "train")
    if made.resources is None:
        task.set_cpu_request("100m").set_memory_request("256Mi")
    else:
        pod_settings.inherit(task, site, made.trained_with)
        pod_settings.request_resources(task, site, made.resources)
    lineage.remember(task, replace(made, step=plain.name))
    return task
