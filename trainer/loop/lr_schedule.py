"""A recipe's learning rate, which follows the share of data done so that a job can be resized."""

import warnings
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer.recipe import Recipe, wants_higher

_WARM_UP = 0.05


def warm_up_and_decay(done: float) -> float:
    """Return the built-in recipes' learning-rate factor after this share of the training."""
    return min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))


class Schedule:
    def __init__(self, recipe: Recipe, optimizer: Optimizer, steps: int) -> None:
        self._recipe, self._optimizer = recipe, optimizer
        self._build(steps)
        if self._follows_scores and recipe.validation_data is None:
            raise UsageError("ReduceLROnPlateau needs scores.", fix="Give validation_data.")
        wanted = "max" if wants_higher(recipe) else "min"
        if self._follows_scores and self._scheduler.mode != wanted:
            raise UsageError(
                f"ReduceLROnPlateau would follow {recipe.monitor} in the wrong direction.",
                fix=f"Build it with mode={wanted!r}.",
            )
        # The scheduler cannot know that mixed precision skips a step now and then.
        warnings.filterwarnings("ignore", message=r"Detected call of `lr_scheduler\.step\(\)`")

    def _build(self, steps: int) -> None:
        self._planned, self._taken = steps, 0
        factor = self._recipe.schedule or (lambda _: 1.0)
        if self._recipe.scheduler:
            self._scheduler = self._recipe.scheduler(self._optimizer, steps)
        else:
            # Take the middle of each step, so that a ramp from or to zero wastes no step.
            self._scheduler = LambdaLR(
                self._optimizer, lambda step: factor(min((step + 0.5) / self._planned, 1.0))
            )

    @property
    def _follows_scores(self) -> bool:
        return isinstance(self._scheduler, ReduceLROnPlateau)

    def advance(self, done: int, steps: int) -> None:
        """Step the scheduler to the share `done / steps` of the steps that it was built for."""
        while not self._follows_scores and self._taken < done * self._planned // steps:
            self._scheduler.step()
            self._taken += 1

    def observe(self, score: float) -> None:
        if self._follows_scores:
            self._scheduler.step(score)

    def state_dict(self) -> dict[str, object]:
        return {"planned": self._planned, "taken": self._taken, "own": self._scheduler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["planned"] != self._planned:
            # A scheduler's function may have closed over the number of steps.
            rates = [dict(group) for group in self._optimizer.param_groups]
            self._build(state["planned"])
            for group, kept in zip(self._optimizer.param_groups, rates, strict=True):
                group.update(kept)
        self._scheduler.load_state_dict(state["own"])
        self._taken = state["taken"]
