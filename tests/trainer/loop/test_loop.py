"""The recipe loop, under real torchrun."""

import contextlib
import json
from pathlib import Path

import pytest
import torch

from helpers import cli, pipeline_file, run_json, write
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer import Recipe, load_model
from kfp_trainjob.trainer.loop.lr_schedule import Schedule
from messages import STOPPED_EARLY, assert_error, assert_line, refused, suggests

RECIPE = """
    import json, os, torch
    from kfp_trainjob.trainer import Recipe

    class Points(torch.utils.data.Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, i):
            return torch.tensor([i / 12]), torch.tensor([1.0])

    def log(_, inputs):
        folder = os.environ["KFP_TRAINJOB_OUTPUT_DIR"]
        with open(f"{folder}/seen-{os.environ['RANK']}", "a") as file:
            print(*(inputs[0].flatten() * 12).round().int().tolist(), file=file)

    def model():
        net = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(net.weight)
        net.register_forward_pre_hook(log)
        return net

    def recipe(lr):
        return Recipe(
            model=model, train_data=Points, test_data=lambda: 1 / 0, epochs=2, batch_size=6,
            loss=torch.nn.functional.mse_loss, optimizer=lambda p: torch.optim.SGD(p, lr=lr),
        )
"""
PIPELINE = """
    @dsl.pipeline
    def p(lr: float, nodes: int) -> str:
        task = train(code="mine.py", recipe="mine:recipe", params={"lr": lr}, num_nodes=nodes)
        return task.outputs["checkpoint_uri"]
"""


@pytest.fixture
def pipeline(tmp_path):
    write(tmp_path, "mine.py", RECIPE)
    return pipeline_file(tmp_path, PIPELINE)


@pytest.mark.process
def test_ranks_share_each_reshuffled_epoch_and_average_their_gradients(pipeline, tmp_path):
    folder = Path(run_json(pipeline, "-p", "lr=0.5", "-p", "nodes=2", cwd=tmp_path)["Output"])

    seen = [list(map(int, (folder / f"seen-{r}").read_text().split())) for r in (0, 1)]
    first, second = seen[0][:6] + seen[1][:6], seen[0][6:] + seen[1][6:]
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second
    x, weight = torch.arange(12) / 12, 0.0
    for _ in range(2):
        weight -= 0.5 * (2 * (weight * x - 1) * x).mean().item()
    assert load_model(folder).weight.item() == pytest.approx(weight)
    assert json.loads((folder / "manifest.json").read_text())["step"] == 2


@pytest.mark.process
def test_a_training_that_diverges_fails_and_commits_nothing(pipeline, tmp_path):
    log = cli("run", pipeline, "-p", "lr=1e30", "-p", "nodes=1", cwd=tmp_path, status=1).stderr
    assert_error(log, "loss", "inf", "step 2")
    assert not list(tmp_path.rglob("manifest.json"))


def test_a_recipe_wants_functions_and_not_what_they_build():
    with refused(UsageError, "Linear", "model=lambda"):
        Recipe(model=torch.nn.Linear(1, 1), train_data=list)


OPTIONS = """
    import torch
    from kfp_trainjob.trainer import Recipe

    def data(target):
        return torch.utils.data.TensorDataset(torch.ones(12, 1), torch.full((12, 1), target))

    class Net(torch.nn.Linear):
        def __init__(self):
            super().__init__(1, 1, bias=False)
            torch.nn.init.zeros_(self.weight)

        def forward(self, inputs):
            outputs = super().forward(inputs)
            print("computed in", outputs.dtype)
            return outputs

    def recipe(validated=False, **options):
        return Recipe(
            model=Net, train_data=lambda: data(8.0), loss=torch.nn.functional.mse_loss,
            optimizer=lambda p: torch.optim.SGD(p, lr=0.25),
            validation_data=(lambda: data(2.0)) if validated else None, **options,
        )
"""


@pytest.mark.process
@pytest.mark.parametrize(
    ("options", "weight", "logged"),
    [
        # Batches of 5, 5 and 2 make one step with the mean gradient of all 12.
        ({"batch_size": 5, "accumulate": 3, "precision": "bfloat16"}, 4, ["in torch.bfloat16"]),
        # The first scales overflow, and their steps are skipped.
        ({"epochs": 6, "clip_norm": 2, "precision": "float16"}, 0.5, ["in torch.float16"]),
        # Each step adds 1, and the validation wants 2.
        (
            {"epochs": 9, "clip_norm": 4, "validated": True, "patience": 2},
            2,
            [STOPPED_EARLY, "loss", 2],
        ),
    ],
    ids=["accumulation", "scaler", "best"],
)
def test_the_loops_options(options, weight, logged, tmp_path):
    write(tmp_path, "mine.py", OPTIONS)
    body = f"""
    @dsl.pipeline
    def p() -> str:
        task = train(code="mine.py", recipe="mine:recipe", params={options!r})
        return task.outputs["checkpoint_uri"]
    """
    done = cli("run", pipeline_file(tmp_path, body), "--json", cwd=tmp_path)
    assert_line(done.stderr, *logged)
    model = load_model(json.loads(done.stdout)["Output"])
    assert model.weight.item() == pytest.approx(weight, rel=0.01)


@pytest.mark.parametrize(
    ("options", "facts"),
    [
        ({"precision": "bf16"}, ["precision", "bf16", "bfloat16", "float16", "float32"]),
        ({"patience": 2}, ["patience", "validation_data"]),
        ({"monitor": "acuracy"}, ["monitor", suggests("accuracy")]),
        ({"accumulate": 0}, ["accumulate", 0, 1]),
        ({"clip_norm": -1}, ["clip_norm", -1, 0]),
        ({"schedule": abs, "scheduler": abs}, ["schedule", "scheduler"]),
    ],
)
def test_a_bad_option_is_named(options, facts):
    with refused(UsageError, *facts):
        Recipe(model=list, train_data=list, **options)


@pytest.mark.parametrize(("mode", "rate"), [("max", 0.1), ("min", None)])
def test_a_plateau_follows_the_monitored_score_in_its_direction(mode, rate):
    def scheduler(optimizer, _steps):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode, patience=0)

    given = {"validation_data": list, "monitor": "accuracy", "scheduler": scheduler}
    recipe = Recipe(model=list, train_data=list, **given)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    with contextlib.nullcontext() if rate else refused(UsageError, "accuracy", "mode='max'"):
        schedule = Schedule(recipe, optimizer, 9)
    for score in (0.1, 0.2, 0.15) if rate else ():
        schedule.observe(score)
    assert optimizer.param_groups[0]["lr"] == (rate or 1)
