"""Conditions and loops get the values that a KFP server would give them."""

import re

import pytest

from helpers import cli, pipeline_file, run_json
from messages import assert_error

pytestmark = pytest.mark.process

PARTS = """
    from typing import NamedTuple

    @dsl.component(base_image="python:3.11")
    def facts() -> NamedTuple("Facts", [("score", float), ("names", list), ("none", list)]):
        return 0.9, ["x", "y"], []

    @dsl.component(base_image="python:3.11")
    def show(text: str) -> str:
        print("shown", text)
        return text
"""


def test_named_outputs_and_loop_items_reach_conditions_and_bodies(tmp_path):
    body = """
    @dsl.pipeline
    def flow() -> list:
        known = facts().outputs
        with dsl.If(known["score"] > 0.95):
            great = show(text="great")
        with dsl.Else():
            other = show(text="other")
        with dsl.If(known["score"] > 0.5):
            show(text=dsl.OneOf(great.output, other.output))
        with dsl.ParallelFor([{"n": 1, "tags": ["a"]}, {"n": 2, "tags": ["b"]}]) as item:
            with dsl.If(item.n == 2), dsl.ParallelFor(known["names"]) as name:
                show(text=name)
                show(text=f"{item.n} {known['score']}")
        with dsl.ParallelFor(["p"]) as outer, dsl.ParallelFor(["q"]) as inner:
            show(text=f"{outer} {inner}")
        with dsl.ParallelFor(known["none"]) as nothing:
            never = show(text=f"{nothing}")
        return dsl.Collected(never.output)
    """
    done = cli("run", pipeline_file(tmp_path, PARTS + body), "--json", cwd=tmp_path)
    shown = [line.partition("shown ")[2] for line in done.stderr.splitlines() if "shown " in line]
    assert sorted(shown) == ["2 0.9", "2 0.9", "other", "other", "p q", "x", "y"]
    assert done.stdout == '{"Output": []}\n'


def test_a_condition_that_cannot_be_decided_fails_the_run(tmp_path):
    body = """
    @dsl.pipeline
    def flow(limit: int = None):
        with dsl.If(limit > 1):
            show(text="over")
    """
    path = pipeline_file(tmp_path, PARTS + body)
    assert_error(cli("run", path, cwd=tmp_path, status=2).stderr, re.compile("limit.* > 1"), None)
    assert run_json(path, "-p", "limit=0", cwd=tmp_path) == {}


def test_a_failed_item_is_named_at_once_and_at_the_end(tmp_path):
    body = """
    @dsl.pipeline
    def flow():
        with dsl.ParallelFor(["exit 4", "true"], parallelism=1) as script:
            train(command=["sh", "-c", script])
    """
    log = cli("run", pipeline_file(tmp_path, body), cwd=tmp_path, status=1).stderr
    verdict = log.splitlines()[-1]
    assert_error(verdict, "for-loop-2-iteration-0/train", "code 4")
    assert log.count(verdict) == 2
