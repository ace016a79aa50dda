"""The one DDP loop that trains every recipe."""

import json
import math
import random
import time
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DistributedSampler

from kfp_trainjob.contract import records
from kfp_trainjob.contract.errors import Error
from kfp_trainjob.contract.log import Progress, count, say
from kfp_trainjob.trainer import batches, distributed, weights
from kfp_trainjob.trainer.distributed import World
from kfp_trainjob.trainer.recipe import Recipe


def train(recipe: Recipe, output_dir: Path) -> None:
    # The same seed everywhere, so that data made or split at random is the same on each rank.
    _seed(recipe.seed)
    # Before joining: a slow download must not run into the group's time limit.
    data = recipe.train_data()
    examples = batches.size(data)
    world = distributed.join()

    _seed(recipe.seed)
    model = recipe.model().to(world.device)
    if recipe.channels_last:
        model.to(memory_format=torch.channels_last)
    parallel = DistributedDataParallel(model) if world.size > 1 else model
    optimizer = recipe.optimizer(model.parameters())
    sampler: DistributedSampler[int] = DistributedSampler(
        data, world.size, world.rank, seed=recipe.seed
    )
    steps = recipe.epochs * math.ceil(len(sampler) / recipe.batch_size)
    factor = recipe.schedule or (lambda _: 1.0)
    # The middle of each step, so that a ramp from or to zero wastes none.
    scheduler = LambdaLR(optimizer, lambda step: factor(min((step + 0.5) / steps, 1.0)))
    _seed(recipe.seed + 1 + world.rank)  # Dropout must differ between ranks.

    if world.rank == 0:
        say(
            f"Training on {count(examples, 'example')} for {count(recipe.epochs, 'epoch')} "
            f"with {count(world.size, 'process')} ({world.device.type}, {world.backend})"
        )
    meter = _Meter(world, recipe.epochs, steps)
    parallel.train()
    for epoch in range(recipe.epochs):
        sampler.set_epoch(epoch)
        for inputs, targets in batches.in_order(
            data, list(sampler), recipe.batch_size, recipe.workers
        ):
            inputs, targets = inputs.to(world.device), targets.to(world.device)
            if recipe.channels_last and inputs.dim() == 4:
                inputs = inputs.contiguous(memory_format=torch.channels_last)
            optimizer.zero_grad()
            loss = recipe.loss(parallel(inputs), targets)
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            scheduler.step()
            meter.add(loss, len(inputs), epoch)

    distributed.leave()
    if world.rank == 0:
        _check_finite(model)
        weights.save(model, output_dir)
        facts = {
            "step": steps,
            "seed": recipe.seed,
            "device": world.device.type,
            "data_fingerprint": batches.fingerprint(data),
            "model": {"input": batches.describe(inputs), "classes": list(map(str, recipe.classes))},
        }
        (output_dir / records.FACTS).parent.mkdir(exist_ok=True)
        (output_dir / records.FACTS).write_text(json.dumps(facts))


def _seed(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**64)


def _diverged(what: str) -> Error:
    return Error(
        f"Training diverged: {what}.", fix="Lower the learning rate, or check the data for NaN."
    )


def _check_finite(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            raise _diverged(f"{name} is no longer finite")


class _Meter:
    """Reports progress. The loss stays on the device in between, so steps do not wait for it."""

    def __init__(self, world: World, epochs: int, steps: int) -> None:
        self._world, self._epochs, self._steps = world, epochs, steps
        # By steps and not by time, because all ranks must take part in the same reports.
        self._every = max(1, min(steps // 50, 50))
        self._sum = torch.zeros((), device=world.device)
        self._step = self._reported = self._examples = 0
        self._started = time.monotonic()

    def add(self, loss: Tensor, examples: int, epoch: int) -> None:
        self._sum += loss.detach()
        self._step += 1
        self._examples += examples * self._world.size
        if self._step % self._every and self._step < self._steps:
            return
        dist.all_reduce(self._sum)
        mean = self._sum.item() / (self._step - self._reported) / self._world.size
        self._sum.zero_()
        self._reported = self._step
        if not math.isfinite(mean):
            raise _diverged(f"the loss is {mean} at step {self._step}")
        if self._world.rank == 0:
            elapsed = time.monotonic() - self._started
            progress = Progress(
                epoch=epoch + 1,
                epochs=self._epochs,
                step=self._step,
                steps=self._steps,
                loss=mean,
                rate=self._examples / elapsed,
                left=elapsed / self._step * (self._steps - self._step),
            )
            say(str(progress))
