"""The one loop that trains every recipe."""

import math
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import Error
from kfp_trainjob.contract.util.formatting import count
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.trainer.checkpoint import stateful
from kfp_trainjob.trainer.checkpoint.checkpointer import Checkpointer
from kfp_trainjob.trainer.checkpoint.tensors import shards
from kfp_trainjob.trainer.data import batches, trained_on
from kfp_trainjob.trainer.data.preparation import TOKENIZER_FOLDER
from kfp_trainjob.trainer.data.resumable_loader import ResumableLoader, position
from kfp_trainjob.trainer.evaluation import class_names
from kfp_trainjob.trainer.loop import distributed
from kfp_trainjob.trainer.loop.lr_schedule import Schedule
from kfp_trainjob.trainer.loop.progress_meter import ProgressMeter
from kfp_trainjob.trainer.loop.train_step import TrainStep
from kfp_trainjob.trainer.loop.validation import Validation
from kfp_trainjob.trainer.recipe import PreparedRecipe, Recipe, seed_everything, wants_higher
from kfp_trainjob.trainer.runtime import job_context


def train(recipe: Recipe, device: torch.device) -> None:
    job = job_context.job()
    assert job is not None
    # These come first, since each of them may refuse.
    higher_is_better = wants_higher(recipe)
    inherited = trained_on.inherit(job.details.provenance.parent)
    # The same seed everywhere, so that data made or split at random is the same on each rank.
    seed_everything(recipe.seed)
    # Before joining: a slow download must not run into the group's time limit.
    data = recipe.train_data()
    examples = batches.checked_length(data)
    seed_everything(recipe.seed)
    held_out = recipe.validation_data() if recipe.validation_data else None
    named = {"the training data": data, "the validation data": held_out}
    lists = {where: class_names.from_data(each) for where, each in named.items()}
    classes = class_names.reconcile({"Recipe's classes": recipe.classes, **lists})
    facts: dict[str, Any] = {"seed": recipe.seed, "data_fingerprint": batches.fingerprint(data)}
    prepared = recipe.preparation() if isinstance(recipe, PreparedRecipe) else None
    world = distributed.join(device)
    if held_out is not None and job.details.provenance.parent:
        held_out = trained_on.without_leaked(held_out, data, recipe, inherited)

    seed_everything(recipe.seed)
    stepper = TrainStep(recipe, world)
    options: dict[str, Any] = {"epochs": recipe.epochs, "seed": recipe.seed}
    options["drop_last"] = recipe.drop_last
    loader = ResumableLoader(
        data, recipe.batch_size * recipe.accumulate, workers=recipe.workers, **options
    )
    schedule = Schedule(recipe, stepper.optimizer, len(loader))
    validation = None if held_out is None else Validation(recipe, held_out, world, classes)
    state = {**stepper.state, "schedule": schedule, "data": loader}
    state |= {"validation": validation.record} if validation else {}
    config = {**job.identity, "data": facts["data_fingerprint"]}
    if prepared and prepared.tokenizer and prepared.version > 1:
        config["tokenizer"] = prepared.tokenizer
    checkpointer = Checkpointer(state=state, config=config, higher_is_better=higher_is_better)
    facts |= {"device": world.device.type, "metric": recipe.monitor if validation else None}
    checkpointer._annotate(facts)
    seed_everything(recipe.seed + 1 + world.rank)  # Dropout must differ between ranks.

    if world.rank == 0:
        logger.info(
            f"Training on {count(examples, 'example')} for {count(recipe.epochs, 'epoch')} "
            f"with {count(world.size, 'process')} ({world.device.type}, {world.backend})"
        )
    step = checkpointer.restore() or 0
    if step and stepper.needs_rehearsal:
        generators = stateful.Random().state_dict()
        first = next(iter(ResumableLoader(data, recipe.batch_size, **options)))
        stepper.rehearse(*batches.as_pair(first))
        stateful.Random().load_state_dict(generators)

    meter = ProgressMeter(loader, _mean_of_ranks)
    for batch in () if validation and validation.has_stalled else loader:
        inputs, targets = batches.as_pair(batch)
        if "model" not in facts:
            facts["model"] = {"input": batches.describe(inputs), "classes": classes}
            facts["model"] |= {"preparation": prepared.as_dict()} if prepared else {}
            checkpointer._annotate(facts)
        loss, step = stepper.step(inputs, targets), step + 1
        schedule.advance(len(loader) - position(loader).batches_left, len(loader))
        if (mean := meter.add(step, loss)) is not None and not math.isfinite(mean):
            raise _diverged(f"the loss is {mean} at step {step}")
        is_due = step % recipe.validate_every == 0 if recipe.validate_every else loader.ends_epoch
        if validation and (is_due or not position(loader).batches_left):
            score, is_best = validation.run(stepper.model, step)
            schedule.observe(score)
            if is_best:
                checkpointer.save(step, score=score)
        checkpointer.step(step)
        if validation and validation.has_stalled:
            break

    _check_finite(stepper.model)
    checkpointer._finish()
    trained_on.record(data, recipe, inherited, world)
    distributed.leave()
    if isinstance(recipe, PreparedRecipe) and recipe.save_tokenizer and world.rank == 0:
        recipe.save_tokenizer(Path(os.environ[env.OUTPUT_DIR], TOKENIZER_FOLDER))
    checkpointer._leave_weights(best=bool(validation) and recipe.keep_best)


def _mean_of_ranks(total: Tensor) -> Tensor:
    dist.all_reduce(total)
    return total / dist.get_world_size()


def _diverged(what: str) -> Error:
    return Error(
        f"Training diverged: {what}.", fix="Lower the learning rate, or check the data for NaN."
    )


def _check_finite(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if not shards.local(parameter).isfinite().all():
            raise _diverged(f"{name} is no longer finite")
