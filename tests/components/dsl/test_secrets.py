"""No secret reaches a YAML file, a record or a log. Every value here is made up."""

import base64
import dataclasses
import inspect
import json
import os
import re

import pytest
from kfp import compiler, dsl

from helpers import ROOT, cli, compile_body, pipeline_file, write
from kfp_trainjob import components
from kfp_trainjob.components import Site, _steps, evaluate, train
from kfp_trainjob.components.config import fields, step_table
from kfp_trainjob.contract import bundle
from kfp_trainjob.contract.errors import UsageError
from messages import NOTE, assert_error, assert_line, refused

# It is valid as a Kubernetes name, a module, a path and an alias.
SECRET = "madeup0123456789madeup"
RECIPE = {"recipe": "fashion-mnist"}
LEAST = {
    "train": {"command": ["true"]},
    "evaluate": {"checkpoint": "s3://models/a"},
    "export": {"checkpoint": "s3://models/a"},
    "promote": {"model": "s3://models/a", "scores": {"accuracy": 1}},
    "retrain": {"data": [], "train": RECIPE, "promote": {}},
    "sweep": {"train": RECIPE, "space": {"epochs": [1]}},
}
ARGUMENTS = [
    (step, name)
    for step in components.__all__
    if step != "Site"
    for name in inspect.signature(getattr(components, step)).parameters
]
SITE = 'storage = "pvc://m"\nrequirement = "./a.whl"\n'
TELLTALE = re.compile(b"(?i)madeup")


def planted(variable=SECRET):
    """The secret in each shape that an argument may have, by each of the three signs."""
    url = "postgresql://u:MADEUPpw@db.example.com/x"
    texts = [variable, f"pvc://claim/{variable}", url, "--hf-token=MADEUP_flag"]
    return [*texts, [url], ["--api-key", "MADEUP"], {variable: 1}, {"a": {"HF_TOKEN": "MADEUP"}}]


def traces(folder):
    """The files that hold a secret, also in base64 or in a bundle."""

    def layers(content):
        yield content
        for blob in re.findall(rb"(?:eyJ|H4sI)[A-Za-z0-9+/]+=*", content):
            raw = base64.b64decode(blob + b"==")
            yield from bundle.read(raw).values() if blob.startswith(b"H4sI") else [raw]

    files = (p for p in folder.rglob("*") if p.is_file() and p.suffix not in (".py", ".pyc"))
    return [p.name for p in files if any(map(TELLTALE.search, layers(p.read_bytes())))]


def assert_refused(action, *facts):
    with refused(UsageError, "secret_env", *facts) as caught:
        action()
    assert not TELLTALE.search(str(caught.value).encode())


@pytest.mark.parametrize(("step", "name"), ARGUMENTS)
def test_a_secret_in_any_argument_reaches_no_yaml_and_no_log(step, name, tmp_path, capsys):
    os.environ["HF_TOKEN"] = SECRET
    for value in planted():

        def body():
            getattr(components, step)(**{**LEAST[step], name: value})  # noqa: B023

        def compile_it():
            compiler.Compiler().compile(dsl.pipeline(body), str(tmp_path / "p.yaml"))

        assert_refused(compile_it, name)
    assert not list(tmp_path.iterdir())
    assert not TELLTALE.search("".join(capsys.readouterr()).encode())


@pytest.mark.parametrize("step", [step.name for step in step_table.STEPS])
def test_a_secret_that_arrives_at_run_time_reaches_no_manifest_report_or_log(
    step, tmp_path, capsys
):
    os.environ.update(HF_TOKEN=SECRET, KFP_TRAINJOB_BACKEND="local")
    os.environ["KFP_TRAINJOB_STORAGE"] = str(tmp_path)
    for name in fields.rules(step_table.named(step).arguments_type):
        inputs = {"arguments": json.dumps({name: {"$input": "given"}}), "site": ""}
        for value in planted():
            with pytest.raises(SystemExit, match="2"):
                _steps.run_step(step, {**inputs, "given": value}, contract=_steps.CONTRACT)
            log = capsys.readouterr().err
            assert_error(log, name, "secret_env")
            assert not TELLTALE.search(log.encode())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [each.name for each in dataclasses.fields(Site)])
def test_a_secret_in_any_setting_of_the_site_is_refused(name):
    os.environ["HF_TOKEN"] = SECRET
    for value in planted():
        assert_refused(lambda: Site(**{name: value}), name)  # noqa: B023


def container(**fields):
    return {"patch": {"pod": {"spec": {"containers": [{"name": "node", **fields}]}}}}


@pytest.mark.parametrize(
    "arguments",
    [
        {"args": "--epochs 3 --hf-token MADEUP"},
        {"args": ["logger.wandb.api_key=MADEUP"]},
        {"args": ["--config", '{"password": "MADEUP"}']},
        {"command": ["sh", "-c", "HF_TOKEN=MADEUP python t.py"]},
        {"params": {"headers": {"Authorization": "Bearer MADEUP"}}},
        {"params": {"password": 918273}},
        {"secret_env": {"WANDB_API_KEY": "0a1b2c3d4e" * 4}},
        {"initializers": {"model": {"uri": "hf://a/b", "env": {"ACCESS_TOKEN": "MADEUP"}}}},
        container(env=[{"name": "HF_TOKEN", "value": "MADEUP"}]),
    ],
)
def test_each_way_to_write_one_is_refused(arguments):
    def body():
        train(**{**LEAST["train"], **arguments})

    assert_refused(lambda: compile_body(body), *arguments)


def test_references_switches_and_a_tokenizers_tokens_pass():
    def body(hf_token: str = "", max_tokens: int = 4096, eos_token: str = "endoftext_1"):
        reference = {"secretKeyRef": {"name": "hub", "key": "token"}}
        train(
            command=["sh", "-c", 'python t.py --hf-token "$HF_TOKEN" --api-key=$(API_KEY)'],
            args=["--use-auth-token", "rows.csv", "--hf-token", "--token", hf_token, "--pad-token"],
            params={"max_tokens": max_tokens, "eos_token": eos_token, "token": True, "api_key": ""}
            | {"prompt": "Forgot your password: click here", "sort_key": "MADEUP_1"},
            env={"PAD_TOKEN": "[PAD]", "HF_TOKEN": f"{hf_token}", "A_TOKEN": "/run/token"},
            secret_env={"WANDB_API_KEY": "wandb/key", "DB_PASSWORD": "db"},
            initializers={"model": {"uri": "hf://a/b", "secret": "hub2024"}},
            site=Site(s3={"secret": "minio123"}),
            **container(env=[{"name": "GH_TOKEN", "valueFrom": reference}]),
        )

    assert "train" in compile_body(body)[0]["root"]["dag"]["tasks"]


@dsl.component(base_image="python:3.11")
def own(text: str = "", api_key: str = "") -> str:
    return text


def as_a_default(hf_token: str = "MADEUP_default"):
    train(**RECIPE)


def by_way_of_a_default(given: str = "MADEUP"):
    with dsl.If(given != ""):
        train(**RECIPE, env={"HF_TOKEN": given})


def as_a_loops_item():
    with dsl.ParallelFor(["", "MADEUP"]) as item:
        train(command=["t", "--hf-token", item])


def for_another_component():
    own(api_key="MADEUP")
    train(**RECIPE)


def as_a_tasks_variable():
    train(**RECIPE)
    own().set_env_variable("HF_TOKEN", "MADEUP")


def in_a_function():
    def fit():
        return {"api_key": "MADEUP"}

    train(code=fit)


def in_a_data_function():
    def rows(password="MADEUP"):
        pass

    evaluate(checkpoint="s3://models/a", data=rows)


@pytest.mark.parametrize(
    "body",
    [
        *(as_a_default, by_way_of_a_default, as_a_loops_item, for_another_component),
        *(as_a_tasks_variable, in_a_function, in_a_data_function),
    ],
)
def test_the_stock_compiler_cannot_write_a_secret(body):
    assert_refused(lambda: dsl.pipeline(body))


def test_the_stock_compilers_own_parameters_are_checked(tmp_path):
    @dsl.pipeline
    def p(hf_token: str = ""):
        train(**RECIPE)

    options = {"package_path": str(tmp_path / "p.yaml")}
    options["pipeline_parameters"] = {"hf_token": "MADEUP"}
    assert_refused(lambda: compiler.Compiler().compile(p, **options), "hf_token")


JOB = """
    apiVersion: kubeflow.org/v1
    kind: PyTorchJob
    metadata: {name: j}
    spec:
      pytorchReplicaSpecs:
        Master:
          replicas: 1
          restartPolicy: Never
          template:
            spec:
              containers:
              - {name: pytorch, image: r.example.com/i:1, command: [python, t.py], %s}
"""
ROUTES = {
    "args": ("train(code='src/t.py', args=['--hf-token', os.environ['HF_TOKEN']])", "HF_TOKEN"),
    "params": ("train(code='src/t.py', params={'a': os.environ['HF_TOKEN']})", "HF_TOKEN"),
    "url": ("train(code='src/t.py', env={'DB': 'postgresql://u:MADEUPpw@db/x'})", "DB"),
    "model_args": ("train(code='src/t.py', model_args={'token': 'MADEUP_model_args'})", "token"),
    "data_args": ("evaluate(checkpoint='a', data_args={'token': 'MADEUP_data_args'})", "token"),
    "manifest": ("train(manifest='env.yaml')", "WANDB_API_KEY"),
    "its args": ("train(manifest='args.yaml')", "--hf-token"),
    "its comment": ("train(manifest='comment.yaml')", "HF_TOKEN"),
    "site": ("train(code='src/t.py', site='site.toml')", "HF_TOKEN"),
    "included link": ("train(code='src', entry='t.py', include=['shared'])", "shared/pip.conf"),
    "included file": ("train(code='src/t.py', include=['*.yaml'])", "config.local.yaml"),
}


@pytest.fixture
def project(tmp_path):
    os.environ["HF_TOKEN"] = SECRET
    write(tmp_path, "src/t.py", "")
    write(tmp_path, "src/.gitignore", "config.local.yaml")
    write(tmp_path, "src/config.local.yaml", "db_password: MADEUP_ignored")
    write(tmp_path, "home/pip.conf", "password = MADEUP_linked")
    (tmp_path / "src" / "shared").symlink_to("../home")
    write(tmp_path, "env.yaml", JOB % "env: [{value: MADEUP_manifest, name: WANDB_API_KEY}]")
    write(tmp_path, "args.yaml", JOB % "args: [--hf-token, MADEUP]")
    write(tmp_path, "comment.yaml", JOB % "args: []" + "    # HF_TOKEN=MADEUP")
    write(tmp_path, "site.toml", 'env = {HF_TOKEN = "MADEUP_site"}')
    (tmp_path / "out").mkdir()
    return lambda line: pipeline_file(tmp_path, f"import os\n@dsl.pipeline\ndef p():\n    {line}")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("command", ["compile -o out/p.yaml", "run --storage out"])
def test_the_command_refuses_and_stores_nothing(route, command, project, call, tmp_path):
    line, fact = ROUTES[route]
    log = call(*command.split(), project(line), status=2).err
    assert_error(log, fact, "secret_env")
    assert not TELLTALE.search(log.encode())
    assert not list((tmp_path / "out").iterdir())


def test_an_ignored_file_and_an_excluded_link_stay_out_of_the_yaml(project, call, tmp_path):
    path = project("train(code='src', entry='t.py', exclude=['shared'])")
    assert_line(call("compile", path, "-o", "out/p.yaml").err, NOTE, "config.local.yaml")
    assert not traces(tmp_path / "out")


PARAMETERS = """
    @dsl.pipeline
    def p(api_key: str = "", given: str = "", epochs: int = 1, more: dict = {}):
        with dsl.If(epochs > 0):
            train(command=["true"], args=["--hf-token", given], params=more)
"""


@pytest.mark.parametrize(
    "parameter",
    ["api-key=MADEUP", "given=MADEUP", f"epochs={SECRET}", SECRET, 'more={"password": "MADEUP"}'],
)
@pytest.mark.parametrize(
    "command",
    ["run", "run --host http://127.0.0.1:1", "jobs render", "schedule --every 1h --dry-run"],
)
def test_a_secret_on_the_command_line_goes_nowhere(command, parameter, call, tmp_path):
    os.environ["HF_TOKEN"] = SECRET
    path, site = pipeline_file(tmp_path, PARAMETERS), write(tmp_path, "site.toml", SITE)
    printed = call(*command.split(), path, "--site", site, "-p", parameter, status=2)
    assert_error(printed.err, "secret_env")
    assert not TELLTALE.search("".join(printed).encode())
    assert not traces(tmp_path)


def test_a_compiled_file_with_a_secret_is_not_passed_on(call, tmp_path):
    text = (ROOT / "pipelines" / "classifier.yaml").read_text()
    url = "defaultValue: https://u:MADEUP@example.com/a"
    write(tmp_path, "p.yaml", text.replace("defaultValue: ''", url))
    log = call("schedule", "p.yaml", "--every", "1h", "--dry-run", status=2).err
    assert_error(log, "URL", "secret_env")


@pytest.mark.process
def test_every_local_step_has_secret_env_and_nothing_stores_it(tmp_path):
    source = """
        import os, numpy

        def load(folder):
            assert len(os.environ["HUB_LOGIN"]) == 22
            return lambda x: (x[:, 0] > 0).astype(int)

        def rows():
            return numpy.array([[-1.0], [1.0]]), numpy.array([0, 1])

        if __name__ == "__main__":
            assert len(os.environ["HUB_LOGIN"]) == 22
            open(os.environ["KFP_TRAINJOB_OUTPUT_DIR"] + "/model.txt", "w").write("x")
    """
    write(tmp_path, "fit.py", source)
    pipeline_file(
        tmp_path,
        """
        @dsl.pipeline
        def p():
            made = train(code="fit.py", secret_env={"HUB_LOGIN": "hub/token", "UNSET": "hub"})
            given = {"checkpoint": made.outputs["checkpoint"], "load": "fit:load"}
            scores = evaluate(**given, data="fit:rows").outputs["scores"]
            promote(model=export(**given, input_shape=[1]).outputs["model"], scores=scores)
        """,
    )
    done = cli("run", "pipe.py", cwd=tmp_path, env={"HUB_LOGIN": SECRET})
    assert_line(done.stderr, NOTE, "secret_env", "UNSET")
    assert SECRET not in done.stdout + done.stderr
    assert list(tmp_path.glob("*/aliases/production/*.json"))
    assert not traces(tmp_path)


@pytest.mark.process
def test_an_earlier_steps_secret_output_is_not_handed_on(tmp_path):
    pipeline_file(
        tmp_path,
        """
        @dsl.component(base_image="python:3.11")
        def make() -> str:
            return "made" + "up_1"

        @dsl.pipeline
        def p():
            train(command=["true"], env={"HF_TOKEN": make().output})
        """,
    )
    assert_error(cli("run", "pipe.py", cwd=tmp_path, status=2).stderr, "HF_TOKEN", "secret_env")
    (run,) = tmp_path.glob("*/runs/*")
    holders = [
        path for path in run.rglob("*") if path.is_file() and b"madeup_1" in path.read_bytes()
    ]
    assert {path.parent.name for path in holders} == {"make"}
