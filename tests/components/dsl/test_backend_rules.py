"""What a real KFP backend demands of the YAML, and `kfp.local` lets pass.

tests/launcher/cluster/test_compiled_steps.py runs the same YAML under those rules.
"""

import json
import re

import pytest
import yaml
from kfp import dsl

from helpers import ROOT, compile_body
from kfp_trainjob.components import Site, evaluate, export, train
from kfp_trainjob.components.config.argument_template import fill
from kfp_trainjob.contract import bundle, params
from kfp_trainjob.launcher.request import derive_key

IMAGES = {"launcher": "example.com/launcher:1", "runtime": "example.com/runtime:1"}


def demanding(epochs: int = 3, note: str = 'a "quote"', sizes: list = [1]):  # noqa: B006
    trained = train(
        code=ROOT / "examples" / "own_script",
        entry="train.py",
        args=[f"--epochs={epochs}", f"--run={dsl.PIPELINE_JOB_ID_PLACEHOLDER}"],
        params={"epochs": epochs, "deep": {"note": [f"<{note}>"], "n": 3}, "sizes": sizes},
        model="train:Net",
        site=Site(storage="pvc://models/a", images=IMAGES),
    )
    evaluate(checkpoint=trained.outputs["checkpoint"], data="train:test_data")
    export(checkpoint=trained.outputs["checkpoint"], input_shape=sizes)


@pytest.fixture(scope="module", params=["classifier", "demanding"])
def spec(request):
    if request.param == "demanding":
        return compile_body(demanding)[0]
    return yaml.safe_load((ROOT / "pipelines" / "classifier.yaml").read_text())


def constants(task):
    inputs = task["inputs"]["parameters"]
    return {k: v["runtimeValue"]["constant"] for k, v in inputs.items() if "runtimeValue" in v}


def test_identity_placeholders_stand_only_as_the_whole_value_of_a_task_input(spec):
    for task in spec["root"]["dag"]["tasks"].values():
        assert constants(task)["run_id"] == "{{$.pipeline_job_uuid}}"
        assert {value for value in constants(task).values() if "{{" in value} == {
            "{{$.pipeline_job_uuid}}"
        }
    assert "{{" not in json.dumps(spec["components"])
    for executor in spec["deploymentSpec"]["executors"].values():
        container = executor["container"]
        assert re.findall(r"\{\{.*?\}\}", " ".join(container["command"] + container["args"])) == [
            "{{$}}"
        ]
        assert "{{" not in str(container.get("env"))


def test_identity_comes_from_the_run_and_the_output_uri_and_not_the_shared_task_id(spec):
    assert "pipeline_task_uuid" not in json.dumps(spec)
    keys = {derive_key("train", run, uri) for run in ("r1", "r2") for uri in ("a/1/c", "a/2/c")}
    assert len(keys) == 4
    assert derive_key("train", "r1", "a/1/c") == "train-2b19a74c36e7df05"
    assert all(len(f"{key}-999") <= 33 for key in keys)


def test_no_step_is_cached_or_retried_by_kfp(spec):
    for task in spec["root"]["dag"]["tasks"].values():
        assert not task["cachingOptions"].get("enableCache")
        assert "retryPolicy" not in task


def test_constants_are_text_and_each_parameter_keeps_its_declared_type(spec):
    declared = spec["root"]["inputDefinitions"]["parameters"]
    for task in spec["root"]["dag"]["tasks"].values():
        assert {type(value) for value in constants(task).values()} == {str}
        own = spec["components"][task["componentRef"]["name"]]["inputDefinitions"]["parameters"]
        for name, source in task["inputs"]["parameters"].items():
            if parameter := source.get("componentInputParameter"):
                assert own[name]["parameterType"] == declared[parameter]["parameterType"]
                assert own[name]["isOptional"]


def test_the_largest_inputs_fit_one_argument(spec):
    assert bundle.MAX_ENCODED_BYTES + params.MAX_ENCODED_BYTES + 12 * 1024 < 128 * 1024
    for executor in spec["deploymentSpec"]["executors"].values():
        assert max(map(len, executor["container"]["command"])) < 4096


def test_nothing_is_installed_by_a_bare_name_and_every_step_requests_resources(spec):
    for executor in spec["deploymentSpec"]["executors"].values():
        assert "pip install '" not in str(executor)
        assert executor["container"]["resources"]["resourceMemoryRequest"]


def test_the_step_gets_back_what_the_author_wrote():
    task = compile_body(demanding)[0]["root"]["dag"]["tasks"]["train"]
    values = {"epochs": 3.0, "note": 'a "quote"', "sizes": [1.0, 2.5]}
    inputs = {
        name: values.get(source.get("componentInputParameter"), "run-7")
        for name, source in task["inputs"]["parameters"].items()
    }
    arguments = fill(params.decode(constants(task)["arguments"], "arguments"), inputs)
    assert arguments["args"] == ["--epochs=3", "--run=run-7"]
    expected = {"epochs": 3, "deep": {"note": ['<a "quote">'], "n": 3}, "sizes": [1, 2.5]}
    assert repr(arguments["params"]) == repr(expected)


def test_later_steps_get_the_mount_and_the_waiting_step_does_not():
    spec, platform = compile_body(demanding)
    assert sorted(platform) == ["exec-evaluate", "exec-export"]
    assert platform["exec-export"]["pvcMount"][0]["constant"] == "models"
    images = {k: v["container"]["image"] for k, v in spec["deploymentSpec"]["executors"].items()}
    assert images["exec-train"] == IMAGES["launcher"]
    assert images["exec-evaluate"] == IMAGES["runtime"]


def test_later_steps_inherit_the_image_and_take_overrides_and_resources():
    def body(gpus: str = "1", image: str = "example.com/own:1"):
        site = Site(images=IMAGES, tolerations=[{"key": "gpu", "operator": "Exists"}])
        checkpoint = train(recipe="fashion-mnist", image=image, site=site).outputs["checkpoint"]
        evaluate(checkpoint=checkpoint, resources={"gpu": gpus, "memory": "1.5Gi", "cpu": 2})
        export(checkpoint=checkpoint, image="example.com/other:1")

    spec, platform = compile_body(body)
    containers = {k: v["container"] for k, v in spec["deploymentSpec"]["executors"].items()}
    assert (
        containers["exec-evaluate"]["image"] == "{{$.inputs.parameters['pipelinechannel--image']}}"
    )
    assert containers["exec-export"]["image"] == "example.com/other:1"
    resources = containers["exec-evaluate"]["resources"]
    assert (resources["resourceMemoryLimit"], resources["resourceCpuRequest"]) == ("1536Mi", "2")
    assert resources["accelerator"]["resourceType"] == "nvidia.com/gpu"
    inputs = spec["root"]["dag"]["tasks"]["evaluate"]["inputs"]["parameters"]
    assert {"pipelinechannel--gpus", "pipelinechannel--image"} <= inputs.keys()
    assert "accelerator" not in containers["exec-train"]["resources"]
    assert platform["exec-evaluate"]["tolerations"] == [{"key": "gpu", "operator": "Exists"}]
