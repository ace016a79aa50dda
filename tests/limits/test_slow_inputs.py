"""Logs and manifests that once took quadratic time, or worse."""

import json
import re

import pytest
from hypothesis import given, strategies

from kfp_trainjob.contract.util import line_reader
from testbed.capped import capped

REVIEW = """
from kfp_trainjob.launcher.lint import document
from kfp_trainjob.launcher.manifests.review import review

def check(text):
    return [[r.level, r.line, r.field] for r in review(document.parse(text, "a.yaml"))]
"""


def test_a_flood_of_carriage_returns():
    setup = "from kfp_trainjob.contract.util.line_reader import split"
    flood = r"list(split([b'a', *[b'\r' * 65536] * 200, b'\nb']))"
    assert capped(setup, flood, megabytes=20) == ["a", "b"]


@given(strategies.lists(strategies.text("a\r\n", max_size=5)))
def test_where_the_chunks_end_changes_no_line(chunks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(line_reader, "_REDRAW_SECONDS", 0)
        found = list(line_reader.split(chunk.encode() for chunk in chunks))
    assert list(filter(None, found)) == re.findall("a+", "".join(chunks))


def test_a_progress_line_with_endless_digits():
    setup = "from kfp_trainjob.contract.events.text_events import parse"
    line = "parse('epoch 1/1  step 1/1  loss ' + '1' * 10**6 + ' Metrics at step 1: ')"
    assert capped(setup, line, megabytes=100) is None


def test_a_list_of_10_000_objects_keeps_each_ones_lines():
    item = "- {{apiVersion: v1, kind: ConfigMap, metadata: {{name: c{}}}}}\n"
    text = "kind: List\nitems:\n" + "".join(map(item.format, range(10_000)))
    text += "- {apiVersion: v1, kind: ConfigMap, kind: ConfigMap, metadata: {name: twice}}"
    assert capped(REVIEW, "check(text)", megabytes=200, text=text) == [["error", 10_003, "kind"]]


def job(**spec):
    body = {"apiVersion": "trainer.kubeflow.org/v1alpha1", "kind": "TrainJob"}
    return body | {"metadata": {"name": "a"}, "spec": {"runtimeRef": {"name": "torch"}, **spec}}


@pytest.mark.parametrize(
    "spec",
    [
        lambda: {"trainer": {"image": "x" + "{" * 500_000}},
        lambda: {"trainer": {"args": ["<a" + "_" * 500_000]}},
    ],
)
def test_long_values_that_begin_like_a_placeholder(spec):
    assert capped(REVIEW, "check(text)", megabytes=100, text=json.dumps(job(**spec()))) == []


def test_the_check_ends_after_200_errors():
    text = json.dumps(job(**{f"field{n}": 1 for n in range(30_000)}))
    levels = [level for level, *_ in capped(REVIEW, "check(text)", megabytes=200, text=text)]
    assert levels == ["error"] * 200 + ["note"]


def test_aliases_inside_a_runtime_env_are_counted():
    merges = "".join(f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 60))
    spec = {"entrypoint": "python a.py", "runtimeEnvYAML": f"a0: &a0 {{x: 1}}\n{merges}"}
    body = {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": {"name": "a"}, "spec": spec}
    found = capped(REVIEW, "check(text)", megabytes=100, text=json.dumps(body))
    assert ["error", 1, "spec.runtimeEnvYAML"] in found
