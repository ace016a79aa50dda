"""The one loop that trains every recipe."""

import functools
import math
import os
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import Error
from kfp_trainjob.contract.manifest_details import ModelRecord
from kfp_trainjob.contract.util.formatting import count
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.trainer import distributed
from kfp_trainjob.trainer.checkpoint import stateful
from kfp_trainjob.trainer.checkpoint.session import CheckpointSession
from kfp_trainjob.trainer.checkpoint.tensors import shards
from kfp_trainjob.trainer.data import batches, trained_on
from kfp_trainjob.trainer.data.preparation import TOKENIZER_FOLDER
from kfp_trainjob.trainer.data.resumable_loader import ResumableLoader, parts_of
from kfp_trainjob.trainer.evaluation import class_names
from kfp_trainjob.trainer.loop.lr_schedule import Schedule
from kfp_trainjob.trainer.loop.train_step import TrainStep
from kfp_trainjob.trainer.loop.validation import Validation
from kfp_trainjob.trainer.progress_meter import ProgressMeter
from kfp_trainjob.trainer.recipe import PreparedRecipe, Recipe, seed_everything, wants_higher
from kfp_trainjob.trainer.runtime import job_context
from kfp_trainjob.trainer.runtime.provenance import TrainingFacts


def train(recipe: Recipe, device: torch.device) -> None:
    job = job_context.job()
    assert job is not None
    # These come first, since each of them may refuse.
    higher_is_better = wants_higher(recipe)
    inherited = trained_on.inherit(job.details.provenance.parent)
    # Every rank uses the same seed, so that data made or split at random is the same on each.
    seed_everything(recipe.seed)
    # Load the data before joining, so that a slow download cannot hit the group's timeout.
    data = recipe.train_data()
    examples = batches.checked_length(data)
    seed_everything(recipe.seed)
    held_out = recipe.validation_data() if recipe.validation_data else None
    named = {"the training data": data, "the validation data": held_out}
    lists = {where: class_names.from_data(each) for where, each in named.items()}
    classes = class_names.reconcile({"Recipe's classes": recipe.classes, **lists})
    fingerprint = batches.fingerprint(data)
    prepared = recipe.preparation() if isinstance(recipe, PreparedRecipe) else None
    world = distributed.join(device)
    if held_out is not None and job.details.provenance.parent:
        held_out = trained_on.without_leaked(held_out, data, recipe, inherited)

    seed_everything(recipe.seed)
    stepper = TrainStep(recipe, world)
    make_loader = functools.partial(
        ResumableLoader, data, epochs=recipe.epochs, seed=recipe.seed, drop_last=recipe.drop_last
    )
    loader = make_loader(recipe.batch_size * recipe.accumulate, workers=recipe.workers)
    position = parts_of(loader).position
    schedule = Schedule(recipe, stepper.optimizer, len(loader))
    validation = None if held_out is None else Validation(recipe, held_out, world, classes)
    state = {**stepper.state, "schedule": schedule, "data": loader}
    state |= {"validation": validation.record} if validation else {}
    digests = {"data": fingerprint}
    if prepared and prepared.tokenizer and prepared.version > 1:
        digests["tokenizer"] = prepared.tokenizer
    identity = replace(job.identity, data=digests)
    session = CheckpointSession(None, state, identity=identity, higher_is_better=higher_is_better)
    session.check_data(fingerprint)
    facts = TrainingFacts(
        seed=recipe.seed,
        data_fingerprint=fingerprint,
        device=world.device.type,
        metric=recipe.monitor if validation else None,
    )
    seed_everything(recipe.seed + 1 + world.rank)  # Dropout must differ between ranks.

    if world.rank == 0:
        logger.info(
            f"Training on {count(examples, 'example')} for {count(recipe.epochs, 'epoch')} "
            f"with {count(world.size, 'process')} ({world.device.type}, {world.backend})"
        )
    step = session.restore() or 0
    if step and stepper.needs_warm_up:
        generators = stateful.RandomState().state_dict()
        first = next(iter(make_loader(recipe.batch_size, workers=0)))
        stepper.warm_up(*batches.as_pair(first))
        stateful.RandomState().load_state_dict(generators)

    meter = ProgressMeter(loader, _mean_of_ranks)
    for batch in () if validation and validation.has_stalled else loader:
        inputs, targets = batches.as_pair(batch)
        if facts.model.input is None:
            model = ModelRecord(
                input=batches.describe(inputs),
                classes=classes,
                preparation=prepared.as_dict() if prepared else None,
            )
            session.record(facts := replace(facts, model=model))
        loss, step = stepper.step(inputs, targets), step + 1
        schedule.advance(len(loader) - position.batches_left, len(loader))
        if (mean := meter.add(step, loss)) is not None and not math.isfinite(mean):
            raise _diverged(f"the loss is {mean} at step {step}")
        is_due = step % recipe.validate_every == 0 if recipe.validate_every else loader.ends_epoch
        if validation and (is_due or not position.batches_left):
            score, is_best = validation.run(stepper.model, step)
            schedule.observe(score)
            if is_best:
                session.save(step, score=score)
        session.step(step)
        if validation and validation.has_stalled:
            break

    _check_finite(stepper.model)
    session.finish()
    trained_on.record(data, recipe, inherited, world)
    distributed.leave()
    if isinstance(recipe, PreparedRecipe) and recipe.save_tokenizer and world.rank == 0:
        recipe.save_tokenizer(Path(os.environ[env.OUTPUT_DIR], TOKENIZER_FOLDER))
    session.write_final_weights(best=bool(validation) and recipe.keep_best)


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
