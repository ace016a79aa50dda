"""Scores a recipe's model while it trains, and says when more training no longer helps."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kfp_trainjob.contract import events
from kfp_trainjob.contract.errors import UsageError, choices
from kfp_trainjob.contract.util.formatting import count
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.trainer.data import batches
from kfp_trainjob.trainer.distributed import World
from kfp_trainjob.trainer.evaluation import output_selection, scores, task
from kfp_trainjob.trainer.models import torch_evidence
from kfp_trainjob.trainer.recipe import Recipe, wants_higher


class Validation:
    def __init__(self, recipe: Recipe, data: Any, world: World, classes: Sequence[str]) -> None:
        self._recipe, self._data, self._world, self._classes = recipe, data, world, classes
        self._detected: task.DetectedTask | None = None
        self._size = batches.checked_length(data, "validation")
        self.record: dict[str, Any] = {"best": None, "since": 0}  # Saved with the training.

    @property
    def has_stalled(self) -> bool:
        return self._recipe.patience is not None and self.record["since"] >= self._recipe.patience

    def run(self, model: nn.Module, step: int) -> tuple[float, bool]:
        """Return the monitored score, which every rank shares, and whether it is the best yet."""
        recipe, record = self._recipe, self.record
        modes = [(module, module.training) for module in model.modules()]
        detected, metrics = self._score(model.eval())
        for module, mode in modes:
            module.training = mode
        if detected != self._detected and self._world.rank == 0:
            logger.info(str(detected))
        self._detected = detected
        if recipe.monitor not in metrics:
            raise UsageError(
                f"There is no score {recipe.monitor!r} to monitor. {detected}",
                fix=choices(recipe.monitor, [name for name in metrics if "/" not in name]),
            )
        score = metrics[recipe.monitor]
        merit = score if wants_higher(recipe) else -score
        is_best = math.isfinite(merit) and (record["best"] is None or merit > record["best"])
        record.update({"best": merit, "since": 0} if is_best else {"since": record["since"] + 1})
        if self._world.rank == 0:
            overall = {name: value for name, value in metrics.items() if "/" not in name}
            events.emit(events.Metrics(step, overall, is_validation=True, is_best=is_best))
            if self.has_stalled:
                tries = count(record["since"], "validation")
                logger.info(f"Stopping early: {recipe.monitor} has not improved for {tries}.")
        return score, is_best

    @torch.no_grad()
    def _score(self, model: nn.Module) -> tuple[task.DetectedTask, dict[str, float]]:
        recipe = self._recipe
        outputs, targets = self._predict(model)
        parts, answers = output_selection.by_key(outputs), batches.as_array(targets)
        try:
            key = output_selection.choose(parts, answers, len(self._classes), None)
        except UsageError as error:
            if recipe.metrics or recipe.task not in (None, "custom"):
                raise
            why = f"{error.message} {error.fix}"
            loss = float(recipe.loss(outputs, targets))
            return task.DetectedTask("custom", why=why), {"loss": loss}

        def outputs_probabilities() -> bool | None:
            first, _ = next(batches.iterate_rows(self._data, list(range(min(self._size, 8))), 8))
            return torch_evidence.outputs_probabilities(
                lambda: output_selection.by_key(model(first.to(self._world.device)))[key].cpu()
            )

        loss, kind = torch_evidence.measure_loss(lambda: recipe.loss(outputs, targets), parts[key])
        classes, stated = len(self._classes), recipe.task or ""
        evidence = task.Evidence(stated, None, classes, kind, outputs_probabilities, True)
        values = batches.as_array(parts[key])
        detected = task.detect(values, answers, evidence)
        metrics = scores.built_in(detected, values, answers, self._classes).scores | {"loss": loss}
        if recipe.metrics:
            metrics |= scores.user_defined(recipe.metrics, parts[key], targets, classes)
        return detected, metrics

    def _predict(self, model: nn.Module) -> tuple[Any, Tensor]:
        world, recipe = self._world, self._recipe
        for buffer in model.buffers() if world.size > 1 else ():
            dense = buffer.contiguous()  # NCCL needs contiguous tensors.
            dist.broadcast(dense, 0)  # Rank 0's buffers are the saved ones.
            if not torch.equal(buffer, dense):  # An expanded buffer cannot be written to.
                buffer.copy_(dense)
        # The shares are equal, since a sharded model needs every rank in every forward pass.
        each = math.ceil(self._size / world.size)
        rows = [row % self._size for row in range(world.rank * each, (world.rank + 1) * each)]
        loader = batches.iterate_rows(self._data, rows, recipe.batch_size, recipe.workers)
        pairs = [
            (batches.on_cpu(model(inputs.to(world.device))), targets.cpu())
            for inputs, targets in loader
        ]
        shares: list[Any] = [None] * world.size
        dist.all_gather_object(shares, _joined(pairs))
        is_real = torch.arange(each * world.size) < self._size
        outputs, targets = batches.take(_joined(shares), is_real)
        return outputs, targets


def _joined(pairs: Sequence[Sequence[Any]]) -> list[Any]:
    return [batches.join(part) for part in zip(*pairs, strict=True)]
