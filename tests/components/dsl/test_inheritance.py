"""What later steps take over from a training, by whichever way its checkpoint reaches them."""

import json

import pytest
from google.protobuf import json_format
from kfp import dsl

from helpers import compile_body, write
from kfp_trainjob.components import Site, evaluate, export, promote, sweep, train
from kfp_trainjob.components._dsl import inspect_pipeline
from kfp_trainjob.contract.errors import UsageError
from messages import refused

SITE = Site(storage="pvc://models/a")


def settings(sign, **others):
    pod = {"mounts": {"/data": "pvc://rows/a"}, "secret_env": {"SALT": "keys/salt"}}
    given = {"image": "example.com/own:1", "env": {"SIGN": f"s{sign}"}, "site": SITE}
    return {"recipe": "fashion-mnist", **pod, **given, **others}


def last_steps(checkpoint):
    scores = evaluate(checkpoint=checkpoint).outputs["scores"]
    promote(model=export(checkpoint=checkpoint).outputs["model"], scores=scores)


def directly(sign: str):
    last_steps(train(**settings(sign)).outputs["checkpoint_uri"])


@dsl.pipeline
def training(value: str) -> str:
    return train(**settings(value)).outputs["checkpoint_uri"]


@dsl.pipeline
def around_training(given: str) -> str:
    return training(value=given).output


def out_of_a_pipeline(sign: str):
    last_steps(around_training(given=sign).output)


@dsl.pipeline
def ending(checkpoint: dsl.Input[dsl.Model]):
    last_steps(checkpoint)


@dsl.pipeline
def around_ending(source: dsl.Input[dsl.Model], sign: str = "another"):
    with dsl.If(sign != ""):
        ending(checkpoint=source)


def into_a_pipeline(sign: str):
    around_ending(source=train(**settings(sign)).outputs["checkpoint"])


def through_branches(sign: str):
    with dsl.If(sign == "+"):
        first = train(**settings(sign))
    with dsl.Else():
        second = train(**settings(sign, num_nodes=2))
    last_steps(dsl.OneOf(first.outputs["checkpoint"], second.outputs["checkpoint"]))


def uris_and_scores_through_branches(sign: str):
    with dsl.If(sign == "+"):
        first = train(**settings(sign)).outputs["checkpoint_uri"]
        high = evaluate(checkpoint=first).outputs["scores"]
    with dsl.Else():
        second = train(**settings(sign)).outputs["checkpoint_uri"]
        low = evaluate(checkpoint=second).outputs["scores"]
    model = export(checkpoint=dsl.OneOf(first, second)).outputs["model"]
    promote(model=model, scores=dsl.OneOf(high, low), alias=f"a{sign}b")


def through_a_sweep(sign: str):
    given = settings(sign)
    site = given.pop("site")
    last_steps(sweep(train=given, space={"epochs": [1, 2]}, site=site).checkpoint_uri)


def through_an_export(sign: str):
    exported = export(checkpoint=train(**settings(sign)).outputs["checkpoint"])
    scored = evaluate(checkpoint=exported.outputs["model_uri"])
    promote(model=exported.outputs["model"], scores=scored.outputs["scores"])


@dsl.pipeline
def either_score(uri: str) -> float:
    with dsl.If(uri == ""):
        first = evaluate(checkpoint=uri, batch_size=1)
    with dsl.Else():
        second = evaluate(checkpoint=uri)
    return dsl.OneOf(first.outputs["score"], second.outputs["score"])


def scores_out_of_a_pipeline(sign: str):
    uri = train(**settings(sign)).outputs["checkpoint_uri"]
    scored = either_score(uri=uri)
    promote(model=export(checkpoint=uri).outputs["model"], scores=scored.output)
    assert list(scored.outputs) == ["Output"]


@dsl.pipeline
def gate(model: dsl.Input[dsl.Model], scores: dict):
    promote(model=model, scores=scores)


def scores_into_a_pipeline(sign: str):
    checkpoint = train(**settings(sign)).outputs["checkpoint"]
    scores = evaluate(checkpoint=checkpoint).outputs["scores"]
    gate(model=export(checkpoint=checkpoint).outputs["model"], scores=scores)


@pytest.mark.parametrize(
    "body",
    [
        directly,
        out_of_a_pipeline,
        into_a_pipeline,
        through_branches,
        uris_and_scores_through_branches,
        through_a_sweep,
        through_an_export,
        scores_out_of_a_pipeline,
        scores_into_a_pipeline,
    ],
)
def test_later_steps_get_the_trainings_variables_image_mounts_and_site(body):
    pipeline = dsl.pipeline(body)
    spec = pipeline.pipeline_spec
    later = [
        s
        for s in inspect_pipeline.steps(spec, {"sign": "-"})
        if s.kind in ("evaluate", "export", "promote")
    ]
    assert {step.kind for step in later} == {"evaluate", "export", "promote"}
    for step in later:
        assert (step.image, step.compiled_site()) == ("example.com/own:1", SITE)
        if step.kind != "promote":
            assert step.arguments().trained_env == [{"SIGN": "s-"}]
    pods = pipeline.platform_spec.platforms["kubernetes"].deployment_spec.executors
    mounted = [
        json_format.MessageToDict(pod) for name, pod in pods.items() if "sweep-select" not in name
    ]
    mounted = [pod for pod in mounted if "secretAsEnv" in pod]
    assert len(mounted) == len(later)
    for pod in mounted:
        assert ("rows", "/data") in [(m["constant"], m["mountPath"]) for m in pod["pvcMount"]]
        assert pod["secretAsEnv"][0]["keyToEnv"] == [{"secretKey": "salt", "envVar": "SALT"}]
    dags = [spec.root.dag, *(each.dag for each in spec.components.values())]
    (gate,) = (dag.tasks["promote"] for dag in dags if "promote" in dag.tasks)
    assert set(gate.inputs.artifacts) == {"model", "evaluation"}


def either(output, **second):
    def body(mode: str):
        with dsl.If(mode == "a"):
            a = train(**settings(1))
        with dsl.Else():
            b = train(**settings(1, **second))
        evaluate(checkpoint=dsl.OneOf(a.outputs[output], b.outputs[output]), **body.own)

    body.own = {}
    return body


@pytest.mark.parametrize(
    ("second", "facts", "way_out"),
    [
        ({"image": "example.com/other:1"}, ["image="], {"image": "example.com/both:1"}),
        ({"site": Site()}, ["site="], {"site": SITE}),
        ({"env": {"SIGN": "2"}}, ["env=", "checkpoint"], {"env": {"SIGN": "2"}}),
        ({"mounts": {"/data": "pvc://others"}}, ["mounts", "/data", "evaluate"], None),
        ({"secret_env": {}}, ["secret_env", "SALT", "evaluate"], None),
    ],
)
def test_branches_that_disagree_are_refused_with_a_way_out(second, facts, way_out):
    body = either("checkpoint_uri", **second)
    with refused(UsageError, *facts):
        compile_body(body)
    if way_out:
        body.own = way_out
        assert "evaluate" in compile_body(body)[0]["root"]["dag"]["tasks"]


def test_one_inner_pipeline_serves_two_trainings():
    @dsl.pipeline
    def scoring(uri: str):
        evaluate(checkpoint=uri)

    @dsl.pipeline
    def both():
        for sign in (1, 2):
            scoring(uri=train(**settings(sign, image=f"own:{sign}")).outputs["checkpoint_uri"])

    steps = [
        step for step in inspect_pipeline.steps(both.pipeline_spec, {}) if step.kind == "evaluate"
    ]
    found = {step.image: json.dumps(step.arguments().trained_env) for step in steps}
    assert found == {"own:1": '[{"SIGN": "s1"}]', "own:2": '[{"SIGN": "s2"}]'}


def test_an_inner_pipeline_whose_variables_have_changed_is_refused():
    size = 1

    @dsl.pipeline
    def scoring(uri: str):
        evaluate(checkpoint=uri, batch_size=size)

    size = 2

    def body():
        scoring(uri=train(**settings(1)).outputs["checkpoint_uri"])

    with refused(UsageError, "scoring"):
        compile_body(body)


def test_a_script_that_cannot_be_cut_is_refused_before_it_trains(tmp_path):
    source = "import torch\nrows = torch.randperm(9)\nclass Net: pass\ndef data(): return rows"
    script = write(tmp_path, "fit.py", source)

    def body():
        trained = train(code=script, model="fit:Net")
        evaluate(checkpoint=trained.outputs["checkpoint"], data="fit:data")

    with refused(UsageError, "fit.py", "line 2", "randperm", "__main__"):
        compile_body(body)
