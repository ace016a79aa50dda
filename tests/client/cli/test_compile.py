import os
import runpy
import subprocess
import sys

import kfp
import pytest
import yaml

from helpers import ROOT, cli, pipeline_file, write
from kfp_trainjob.client import load_pipeline
from kfp_trainjob.client.target import Target
from kfp_trainjob.contract.errors import UsageError
from messages import WARNING, assert_line, refused

SITE = """
    storage = "pvc://models/team-a"
    [images]
    launcher = "registry.example.com/launcher:1"
    runtime = "registry.example.com/runtime:1"
"""


@pytest.mark.skipif(kfp.__version__ < "2.18", reason="The newest kfp wrote the committed YAML.")
def test_the_committed_yaml_matches_its_source():
    compiled = runpy.run_path(ROOT / "scripts" / "compile_yaml.py")["compiled"]()

    def content(text):  # A patch release of kfp changes nothing but its own name.
        return [{**document, "sdkVersion": None} for document in yaml.safe_load_all(text)]

    assert set(compiled) == {*ROOT.glob("components/*.yaml"), *ROOT.glob("pipelines/*.yaml")}
    for path, text in compiled.items():
        assert content(path.read_text()) == content(text), f"{path.name} is stale: run `make yaml`"


def test_compiling_is_deterministic_and_the_stock_compiler_agrees(tmp_path):
    write(tmp_path, "site.toml", SITE)
    write(tmp_path, "src/main.py", "print(1)")
    pipeline_file(
        tmp_path,
        """
        @dsl.pipeline
        def p(a: int = 1, b: str = "x", c: float = 0.5):
            train(code=".", entry="src/main.py", args=[f"{a}{b}{c}"], params={"c": c})
        """,
    )
    results = set()
    for seed in "12":
        os.utime(tmp_path / "src" / "main.py", (int(seed), int(seed)))
        options = ["-o", "out.yaml", "--site", "site.toml"]
        done = cli("compile", "pipe.py", *options, cwd=tmp_path, env={"PYTHONHASHSEED": seed})
        assert (done.stdout, done.stderr) == ("out.yaml\n", "")
        results.add((tmp_path / "out.yaml").read_bytes())
    stock = "import kfp, pipe; kfp.compiler.Compiler().compile(pipe.p, 'out.yaml')"
    env = {**os.environ, "KFP_TRAINJOB_SITE": "site.toml"}
    subprocess.run([sys.executable, "-c", stock], cwd=tmp_path, env=env, check=True)
    assert results == {(tmp_path / "out.yaml").read_bytes()}


def test_yaml_that_cannot_work_on_a_server_comes_with_warnings(tmp_path):
    log = cli("compile", "classifier", "-o", "new/out.yaml", cwd=tmp_path).stderr
    assert_line(log, WARNING, "storage", "--site")
    assert_line(log, WARNING, "[images]", "requirement")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_compiled_yaml_loads_as_windows_saves_it(encoding, tmp_path):
    text = (ROOT / "pipelines" / "classifier.yaml").read_text()
    (tmp_path / "P.YML").write_text(text, encoding=encoding, newline="\r\n")
    loaded = load_pipeline.load(str(tmp_path / "P.YML"), Target())
    assert loaded.pipeline_spec == kfp.components.load_component_from_text(text).pipeline_spec


@pytest.mark.parametrize("text", ["", "- a", "kind: TrainJob", "{"])
def test_other_yaml_is_refused(text, tmp_path):
    with refused(UsageError, "job.yaml", "kfp-trainjob compile"):
        load_pipeline.load(str(write(tmp_path, "job.yaml", text)), Target())


@pytest.mark.process
def test_a_components_yaml_works_alone_under_plain_kfp_local(tmp_path):
    command = ["sh", "-c", "echo $WORD > $KFP_TRAINJOB_OUTPUT_DIR/greeting"]
    script = f"""
        from kfp import components, local
        local.init(local.SubprocessRunner(use_venv=False), workspace_root="workspace")
        train = components.load_component_from_file({str(ROOT / "components" / "train.yaml")!r})
        train(command={command!r}, env={{"WORD": "hi"}}, storage="store")
    """
    env = {**os.environ, "KFP_TRAINJOB_BACKEND": "local"}
    subprocess.run(
        [sys.executable, write(tmp_path, "go.py", script)], cwd=tmp_path, env=env, check=True
    )
    assert [path.read_text() for path in tmp_path.glob("store/*/*/final/greeting")] == ["hi\n"]


def test_what_a_person_could_not_fill_in_is_warned_of(tmp_path, call):
    write(tmp_path, "site.toml", SITE)
    pipeline_file(
        tmp_path,
        """
        @dsl.pipeline
        def p(data: dsl.Dataset, api_key: str = "", max_tokens: str = "9"):
            train(command=["true"], env={"HF_TOKEN": api_key, "TOKENIZERS_PARALLELISM": 1})
        """,
    )
    log = call("compile", "pipe.py", "-o", "out.yaml", "--site", "site.toml").err
    assert len(log.splitlines()) == 1
    assert_line(log, WARNING, "data", "URI")


@pytest.mark.parametrize("path", sorted(ROOT.glob("pipelines/*.yaml")), ids=lambda path: path.stem)
def test_a_built_in_pipeline_is_ready_for_the_ui(path):
    spec, *_ = yaml.safe_load_all(path.read_text())
    assert {"displayName", "description"} <= spec["pipelineInfo"].keys()
    assert spec["root"]["inputDefinitions"].keys() == {"parameters"}
    for parameter in spec["root"]["inputDefinitions"]["parameters"].values():
        assert {"description", "defaultValue"} <= parameter.keys()
    for executor in spec["deploymentSpec"]["executors"].values():
        assert {"cpuRequest", "memoryRequest"} <= executor["container"]["resources"].keys()
