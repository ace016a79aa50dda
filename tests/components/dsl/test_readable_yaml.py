"""The YAML is for people to review, and the committed components are for people to load."""

import difflib
import json
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from kfp import components, dsl

from helpers import ROOT, compile_body
from kfp_trainjob.client.compiled_pipeline import to_yaml
from kfp_trainjob.components import Site, retrain, sweep, train
from kfp_trainjob.components._dsl import inspect_pipeline, pipeline_secret_scan
from kfp_trainjob.contract import params
from kfp_trainjob.contract.errors import UsageError
from messages import refused
from testbed import container, kfp_backend
from testbed.snippets import snippet

RECIPE = {"recipe": "fashion-mnist"}
RETRAIN = {"data": [], "train": RECIPE, "promote": {"at_least": 0.5}}


def loaded(name):
    return components.load_component_from_file(str(ROOT / "components" / f"{name}.yaml"))


def test_a_changed_learning_rate_or_queue_is_a_diff_of_one_line():
    def text(rate, queue):
        def body():
            values = {"epochs": 3, "learning_rate": rate, "seed": 1}
            train(**RECIPE, params=values, site=Site(storage="pvc://a", queue=queue))

        return to_yaml(dsl.pipeline(body)).splitlines()

    def diff(*changed):
        lines = difflib.ndiff(text(0.1, "small"), text(*changed))
        return [line[0] + line[1:].strip() for line in lines if line[0] in "+-"]

    assert diff(3e-05, "small") == ['-"learning_rate": 0.1,', '+"learning_rate": 3e-05,']
    assert diff(0.1, "large") == ['-"queue": "small",', '+"queue": "large",']


TRAPS = ["{", "}", "$", "(", ")", "\\", '"', "'", "\n", "é", "{{$}}", "$(HOME)", "$$", "python3"]
TRAPS += ["{{$.inputs.parameters['a']}}", "{{workflow.name}}", "/kfp-workspace", "\\u007b"]
TEXT = st.lists(st.sampled_from(TRAPS), max_size=5).map("".join)
VALUES = st.recursive(TEXT | st.integers(), lambda v: st.lists(v) | st.dictionaries(TEXT, v))


@given(st.dictionaries(TEXT, VALUES, max_size=3), st.booleans())
def test_no_substitution_changes_a_constant(values, multiline):
    sent = params.encode(values, multiline=multiline)
    # Argo takes any {{...}}, kfp.local replaces python3, and KFP looks for its workspace.
    assert not re.search(r"\{\{|python3|/kfp-workspace", sent)
    pasted = kfp_backend.substitute(json.dumps({"arguments": sent}), {"a": "pasted"})
    arrived = json.loads(container.expand(pasted, {"HOME": "/root"}))["arguments"]
    assert params.decode(arrived, "arguments") == values


def test_inputs_are_named_for_their_parameter_key_or_flag():
    @dsl.component(base_image="python:3.11")
    def tune() -> float:
        return 0.1

    def body(epochs: int = 1, code: str = ""):
        with dsl.ParallelFor([1, 2]) as size:
            words = ["--lr", tune().output, f"--batch-size={size}", code, tune().output]
            values = {"n": epochs, "decay": tune().output}
            train(command=["x"], args=words, params=values)

    (task,) = inspect_pipeline.steps(dsl.pipeline(body).pipeline_spec, {})
    named = {"epochs", "lr", "batch_size", "args_code", "tune_2_output", "decay"}
    assert task.inputs.keys() == named | {"arguments", "run_id"}


def tasks_of(spec):
    return {
        name: task
        for each in (spec["root"], *spec["components"].values())
        for name, task in each.get("dag", {}).get("tasks", {}).items()
    }


def test_the_tasks_of_retrain_and_sweep_are_named_for_what_they_do():
    for name, expected in {
        "retrain": "retrain-check retrain-record retrain-skip promote condition-branches-retrain "
        "condition-retrain-changed condition-retrain-unchanged",
        "sweep": "sweep-plan sweep-trials sweep-select",
    }.items():
        spec = components.load_component_from_file(str(ROOT / f"pipelines/{name}.yaml"))
        parts = [spec.pipeline_spec.root, *spec.pipeline_spec.components.values()]
        shown = {task.task_info.name for each in parts for task in each.dag.tasks.values()}
        assert shown == {*expected.split(), "train", "evaluate", "export"}


def test_only_a_branch_of_the_users_makes_a_step_conditional():
    def body(go: bool = True):
        retrain(**RETRAIN)
        with dsl.If(go == True):  # noqa: E712
            retrain(**RETRAIN, alias="other")

    steps = inspect_pipeline.steps(dsl.pipeline(body).pipeline_spec, {})
    assert {(s.task, s.conditional) for s in steps if s.kind == "train"} == {
        ("train", False),
        ("train-2", True),
    }


def test_retrain_and_sweep_are_ordered_like_tasks():
    def body() -> str:
        first = train(**RECIPE)
        best = sweep(train=RECIPE, space={"seed": [0, 1]}).after(first)
        night = retrain(**RETRAIN).after(best)
        retrain(**RETRAIN, alias="other").after(night)
        train(**RECIPE).after(night.last_task)
        return night.reason

    tasks = tasks_of(compile_body(body)[0])
    waits_for = {name: task.get("dependentTasks") for name, task in tasks.items()}
    assert waits_for["sweep-plan"] == ["train"]
    assert waits_for["retrain-check"] == ["sweep-select"]
    assert waits_for["retrain-done"] == ["condition-branches-retrain"]
    assert waits_for["retrain-check-2"] == waits_for["train-5"] == ["retrain-done"]
    assert "retrain-done-2" not in tasks


def test_a_pipeline_of_loaded_components_needs_no_json():
    def body(nodes: int = 2):
        where = {"storage": "s3://bucket/a"}
        trained = loaded("train")(**RECIPE, params={"epochs": 2}, num_nodes=nodes, **where)
        checkpoint = trained.outputs["checkpoint"]
        scored = loaded("evaluate")(checkpoint=checkpoint, batch_size=8, **where)
        exported = loaded("export")(checkpoint_uri="alias://old", formats=["pt2"], **where)
        model, scores = exported.outputs["model"], scored.outputs["scores"]
        loaded("promote")(model=model, scores=scores, alias="p", at_most=0.0, **where)

    steps = {
        s.kind: s for s in inspect_pipeline.steps(dsl.pipeline(body).pipeline_spec, {"nodes": 3})
    }
    given = {kind: step.arguments().without("scores").as_dict() for kind, step in steps.items()}
    assert repr(given["train"]["params"]) == "{'epochs': 2}"
    assert given == {
        "train": {**RECIPE, "params": {"epochs": 2}, "num_nodes": 3},
        "evaluate": {"batch_size": 8},
        "export": {"checkpoint": "alias://old", "formats": ["pt2"]},
        "promote": {"alias": "p", "at_most": 0.0},
    }
    assert {step.compiled_site().storage for step in steps.values()} == {"s3://bucket/a"}
    for name in steps:
        spec = yaml.safe_load((ROOT / "components" / f"{name}.yaml").read_text())
        inputs = spec["components"][f"comp-{name}"]["inputDefinitions"]["parameters"]
        assert all(each["description"] for each in inputs.values())


def test_a_loaded_component_refuses_a_value_given_twice():
    def body():
        loaded("train")(**RECIPE, num_nodes=2, arguments='{"num_nodes": 3}')

    (step,) = inspect_pipeline.steps(dsl.pipeline(body).pipeline_spec, {})
    with refused(UsageError, "num_nodes", "arguments"):
        step.arguments()


@pytest.mark.parametrize("name", ["env", "params", "arguments"])
def test_a_secret_in_a_loaded_components_input_is_refused(name, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", secret := "made-up-value-0123456789")
    value = json.dumps({"env": {"A": secret}}) if name == "arguments" else {"A": secret}

    def body():
        loaded("train")(command=["true"], **{name: value})

    with refused(UsageError, "secret_env"):
        pipeline_secret_scan.check(dsl.pipeline(body).pipeline_spec)


def test_yaml_of_an_older_release_is_refused_since_it_cannot_be_scanned(tmp_path, call):
    text = (ROOT / "pipelines/classifier.yaml").read_text()
    (tmp_path / "old.yaml").write_text(re.sub(r".*--kfp-trainjob-step=.*\n", "", text))
    assert "kfp-trainjob compile" in call("run", tmp_path / "old.yaml", status=2).err


def test_the_docs_order_a_retraining_between_two_tasks():
    @dsl.component(base_image="python:3.11")
    def notify():
        pass

    def body():
        names = {"retrain": retrain, "notify": notify, "prepared": train(**RECIPE)}
        exec(snippet("docs/components.md", "night.last_task"), names)

    tasks = tasks_of(compile_body(body)[0])
    assert tasks["retrain-check"]["dependentTasks"] == ["train"]
    assert tasks["notify"]["dependentTasks"] == ["retrain-done"]


def test_the_docs_load_a_component(monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(snippet("docs/components.md", "def from_yaml"), names := {})
    (step,) = inspect_pipeline.steps(names["from_yaml"].pipeline_spec, {"num_nodes": 4})
    assert (step.arguments().num_nodes, step.compiled_site().storage) == (4, "s3://bucket/models")
