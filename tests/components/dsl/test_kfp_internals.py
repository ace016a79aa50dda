"""What we use of kfp's internals exists in this kfp, and touches only our own pipelines."""

import ast
import re
import runpy
import types

import kfp
import pytest
from kfp import dsl
from kfp.compiler import pipeline_spec_builder as builder

from helpers import ROOT
from kfp_trainjob.client.compiled_pipeline import to_yaml
from kfp_trainjob.components import train
from kfp_trainjob.components._dsl import inner_pipelines, kfp_internals, task_graph
from kfp_trainjob.contract.errors import UsageError
from messages import refused

PUBLIC = r"kfp(\.(client|compiler|components|dsl|kubernetes|pipeline_spec(\.pipeline_spec_pb2)?))?"
TOKEN = "ghp_" + "a1B2c3D4e5F6" * 3


@dsl.component(base_image="python:3.11")
def note(text: str):
    print(text)


@pytest.mark.parametrize("name", kfp_internals.NAMES)
def test_each_name_exists(name):
    assert getattr(kfp_internals, name)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_clients_private_members_exist(monkeypatch):
    monkeypatch.setattr(kfp.Client, "_LOCAL_KFP_CONTEXT", "/nonexistent")
    health = types.SimpleNamespace(multi_user=False)
    monkeypatch.setattr(kfp.Client, "get_kfp_healthz", lambda _: health)  # No request is made.
    client = kfp.Client(host="http://127.0.0.1:1")
    assert kfp_internals.rest_client(client).pool_manager.request
    assert callable(kfp.dsl.PipelineTask._ensure_container_spec_exists)
    assert kfp_internals.ui_url(client) == "http://127.0.0.1:1"


def test_the_checked_range_is_the_one_that_pip_installs():
    project = (ROOT / "pyproject.toml").read_text()
    ((oldest, too_new),) = set(re.findall(r'"kfp(?:-kubernetes)?>=([\d.]+),<([\d.]+)"', project))
    for version in (oldest, kfp.__version__):
        kfp_internals.check_version(version)
    for version in ("2.16.0", "1.8.22", f"{too_new}.0", "dev"):
        with refused(UsageError, version, oldest, too_new):
            kfp_internals.check_version(version)


def _internals_in(node):
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "kfp":
        is_module = node.module in ("kfp.dsl", "kfp.compiler") and node.names[0].name.islower()
        if is_module or not re.fullmatch(PUBLIC, node.module) or node.names[0].name == "local":
            yield node.module
    if isinstance(node, ast.Attribute) and isinstance(inner := node.value, ast.Attribute):
        package = getattr(inner.value, "id", "")
        if package in ("dsl", "compiler") and inner.attr.islower():
            yield ast.unparse(node)
    for child in ast.iter_child_nodes(node):
        yield from _internals_in(child)


def test_no_other_module_imports_an_internal_of_kfp():
    files = [path for top in ("client", "components") for path in (ROOT / top).rglob("*.py")]
    users = {path.name for path in files if any(_internals_in(ast.parse(path.read_text())))}
    assert users == {"kfp_internals.py"}


def test_the_built_in_pipelines_and_components_compile():
    texts = runpy.run_path(ROOT / "scripts" / "compile_yaml.py")["compiled"]().values()
    assert len(texts) >= 8
    for text in texts:
        assert task_graph.parse(kfp.components.load_component_from_text(text).pipeline_spec).body
        assert kfp_internals.NO_PREVIEWS in text


def test_a_pipeline_without_our_steps_is_left_to_the_stock_compiler():
    with refused(UsageError, "token"):

        @dsl.pipeline
        def ours(token: str = TOKEN):
            train(command=["true"])

    assert builder.merge_deployment_spec_and_component_spec.__module__ == builder.__name__

    @dsl.pipeline
    def inner(token: str = TOKEN):
        note(text=token)

    @dsl.pipeline
    def theirs(token: str = TOKEN):
        inner(token=token)

    assert TOKEN in to_yaml(theirs, pipeline_parameters={"token": TOKEN})
    assert inner_pipelines.built(theirs.component_spec) is None


def test_an_inner_pipelines_groups_are_not_confused_with_the_outer_ones():
    @dsl.pipeline
    def inner(n: int):
        with dsl.If(n > 0), dsl.If(n > 1):
            train(command=["true"])

    @dsl.pipeline
    def outer(n: int):
        inner(n=n)
        with dsl.If(n > 2), dsl.If(n > 3):
            note(text="outer")

    visits = task_graph.visit(task_graph.parse(outer.pipeline_spec), {})
    paths = {"/".join(task.name for task in (*each.parents, each.task)) for each in visits}
    assert {path for path in paths if path.endswith(("train", "note"))} == {
        "inner/condition-1/condition-2/train",
        "condition-1/condition-2/note",
    }
