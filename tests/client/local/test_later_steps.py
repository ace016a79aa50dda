"""Later steps see a model as its training did, in whole pipelines."""

import json
import re

import numpy
import pytest

from helpers import cli, pipeline_file, run_json, write
from messages import assert_error

pytestmark = pytest.mark.process

SIGNED = """
    import os, torch

    class Net(torch.nn.Linear):
        def __init__(self):
            super().__init__(1, 2, bias=False)

        def forward(self, x):
            return super().forward(x * float(os.environ.get("SIGN", "1")))

    def rows():
        return torch.tensor([[1.0], [2.0], [3.0], [-1.0]]), torch.tensor([1, 1, 1, 1])

    if __name__ == "__main__":
        torch.save({"weight": torch.tensor([[-1.0], [1.0]])}, os.environ["OUT"])
"""


def test_the_branch_that_ran_is_scored_and_promoted_with_its_own_env(tmp_path):
    write(tmp_path, "fit.py", SIGNED)
    pipeline_file(
        tmp_path,
        """
        from typing import NamedTuple

        def trained(**env):
            env |= {"OUT": "{{kfp_trainjob.output_dir}}/w.pt"}
            secret = {"HF_TOKEN": "hub/token"}
            made = train(code="fit.py", model="fit:Net", env=env, secret_env=secret)
            return made.outputs["checkpoint"]

        @dsl.pipeline
        def scoring(checkpoint: dsl.Input[dsl.Model]) -> float:
            return evaluate(checkpoint=checkpoint, data="fit:rows").outputs["score"]

        @dsl.pipeline
        def flow(mode: str = "down") -> NamedTuple("Outputs", [("score", float), ("uri", str)]):
            with dsl.If(mode == "up"):
                up = trained(SIGN=1)
            with dsl.Else():
                down = trained(SIGN=-1)
            either = dsl.OneOf(up, down)
            score = scoring(checkpoint=either).output
            exported = export(checkpoint=either, formats=["safetensors"], input_shape=[1]).outputs
            promote(model=exported["model"], scores=score)
            return {"score": score, "uri": exported["model_uri"]}

        @dsl.pipeline
        def stored(uri: str) -> float:
            return evaluate(checkpoint=uri, data="fit:rows").outputs["score"]

        @dsl.pipeline
        def told(uri: str) -> float:
            env = {"SIGN": -1, "OUT": ""}
            return evaluate(checkpoint=uri, data="fit:rows", env=env).outputs["score"]
        """,
    )
    outputs = run_json("pipe.py:flow", cwd=tmp_path, env={"HF_TOKEN": "hunter2"})
    assert outputs["score"] == 0.25  # With the sign turned, only the row -1 is of class 1.
    (move,) = tmp_path.glob("*/aliases/production/*.json")
    assert json.loads(move.read_text())["metric"] == "accuracy"  # It has found the evaluation.
    artifacts = [p for n in ("checkpoint", "model", "evaluation") for p in tmp_path.rglob(n)]
    assert [b"hunter2" in path.read_bytes() for path in artifacts] == [False] * 3

    given = ["-p", f"uri={outputs['uri']}"]
    assert_error(
        cli("run", "pipe.py:stored", *given, cwd=tmp_path, status=2).stderr, "SIGN", "env="
    )
    assert run_json("pipe.py:told", *given, cwd=tmp_path) == {"Output": 0.25}


def test_a_recipe_keeps_its_env_and_its_numpy_split(tmp_path):
    pipeline_file(
        tmp_path,
        """
        import os, numpy, torch
        from kfp_trainjob.trainer import Recipe

        class Net(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x * float(os.environ.get("SIGN", "1")))

        def part(start, end):
            rows = torch.tensor(numpy.random.permutation(100)[start:end])
            return torch.utils.data.TensorDataset(rows[:, None] - 49.5, (rows > 49).long())

        def recipe():
            return Recipe(
                model=lambda: Net(1, 2, bias=False), optimizer=lambda p: torch.optim.SGD(p, 0.5),
                train_data=lambda: part(0, 80), test_data=lambda: part(80, 100), seed=5,
                metrics=lambda outputs, targets: {"rows": len(targets), "high": targets.sum()},
            )

        @dsl.pipeline
        def flow() -> dict:
            trained = train(recipe=recipe, env={"SIGN": "-1"})
            return evaluate(checkpoint=trained.outputs["checkpoint_uri"]).outputs["scores"]
        """,
    )
    held_out = numpy.random.RandomState(5).permutation(100)[80:]
    scores = run_json("pipe.py", cwd=tmp_path)["Output"]
    # With another split, the rows that it was trained on would be scored or left out.
    assert (scores["accuracy"], scores["rows"], scores["high"]) == (1, 20, (held_out > 49).sum())


def test_a_script_without_a_guard_is_scored_on_its_own_held_out_rows(tmp_path):
    script = """
        import argparse, os, torch

        parser = argparse.ArgumentParser()
        parser.add_argument("--seed", type=int, default=0)
        LABELS = torch.randint(2, (500,), generator=torch.Generator().manual_seed(1))
        torch.manual_seed(parser.parse_args().seed)
        order = torch.randperm(500)
        learn, held = order[:400], order[400:]

        class Net(torch.nn.Embedding):
            def __init__(self):
                super().__init__(500, 2, _weight=torch.zeros(500, 2))

        def held_out():
            return held, LABELS[held]

        model = Net()
        model.weight.data[learn, LABELS[learn]] = 1.0  # It learns its rows by heart.
        print("own accuracy", (model(held).argmax(1) == LABELS[held]).double().mean().item())
        torch.save(model.state_dict(), os.environ["KFP_TRAINJOB_OUTPUT_DIR"] + "/w.pt")
    """
    write(tmp_path, "fit.py", script)
    body = """
        @dsl.pipeline
        def flow() -> float:
            trained = train(code="fit.py", args=["--seed", 7], model="fit:Net").outputs
            return evaluate(checkpoint=trained["checkpoint"], data="fit:held_out").outputs["score"]
    """
    done = cli("run", pipeline_file(tmp_path, body), "--json", cwd=tmp_path)
    (own,) = re.findall(r"own accuracy (\S+)", done.stderr)
    assert json.loads(done.stdout)["Output"] == pytest.approx(float(own))
    assert float(own) == pytest.approx(0.51)
