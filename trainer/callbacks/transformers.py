"""The callback for Transformers' `Trainer`."""

import functools
import math
import os
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import TrainOutput

from kfp_trainjob.trainer.callbacks.base import FrameworkCheckpoints, is_due
from kfp_trainjob.trainer.checkpoint import training_signature
from kfp_trainjob.trainer.checkpoint.training_signature import Signature
from kfp_trainjob.trainer.internals import transformers as internals

_SETTINGS = """
    learning_rate weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm optim optim_args
    lr_scheduler_type warmup_steps warmup_ratio seed per_device_train_batch_size
    gradient_accumulation_steps
"""


class TransformersCallback(TrainerCallback):
    """Reports progress, saves when the job is stopped, and makes `trainer.train()` resume.

    Args:
        trainer: The trainer that gets this callback. Its `train` is wrapped so that it resumes.
        uri: Where the saves go. By default a job stores them, and a plain script saves nothing.
    """

    def __init__(self, trainer: Trainer, uri: str | os.PathLike[str] | None = None) -> None:
        internals.check(trainer)
        self._trainer, train = trainer, trainer.train

        @functools.wraps(train)
        def resuming(resume_from_checkpoint: Any = None, *others: Any, **named: Any) -> TrainOutput:
            assert trainer.model is not None
            self._checkpoints = FrameworkCheckpoints(uri, self._save, trainer.model, self._describe)
            if folder := self._checkpoints.restore():
                resume_from_checkpoint = str(next(folder.iterdir()))
            result = train(resume_from_checkpoint, *others, **named)
            self._checkpoints.close()
            return result

        trainer.train = resuming  # type: ignore[method-assign]

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        control.should_log |= is_due(state.global_step, state.max_steps)
        self._checkpoints.step(state.global_step)

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: Any = None,
        **_: object,
    ) -> None:
        if not hasattr(self, "_checkpoints"):  # It is only evaluating.
            return
        if "loss" in logs:
            batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
            epochs = math.ceil(state.epoch or 1), int(state.num_train_epochs)
            steps = state.global_step, state.max_steps
            self._checkpoints.report(*epochs, *steps, float(logs["loss"]), batch)
        others = {name: value for name, value in logs.items() if name not in ("loss", "epoch")}
        self._checkpoints.report_metrics(state.global_step, others)

    def _describe(self) -> Signature:
        args, data = self._trainer.args, self._trainer.train_dataset
        settings = {name: getattr(args, name, None) for name in _SETTINGS.split()}
        examples = training_signature.of_data(data, args.dataloader_num_workers, "train_dataset")
        return training_signature.settings("args", settings) | examples

    def _save(self, folder: Path) -> None:
        """Save outside the user's output folder, so that their checkpoints are not rotated."""
        args = self._trainer.args
        ours = {"output_dir": str(folder), "push_to_hub": False, "save_only_model": False}
        theirs = {name: getattr(args, name) for name in ours}
        vars(args).update(ours)
        try:
            internals.save_checkpoint(self._trainer)
        finally:
            vars(args).update(theirs)
