"""The callback for Lightning's `Trainer`."""

import math
import os
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch.utils.data import DataLoader

from kfp_trainjob.trainer.callbacks.base import FrameworkCheckpoints, is_due
from kfp_trainjob.trainer.checkpoint import training_signature
from kfp_trainjob.trainer.internals import lightning as internals

_FILE = "last.ckpt"


class LightningCallback(Callback):
    """Reports progress, saves when the job is stopped, and makes `trainer.fit()` resume.

    Args:
        uri: Where the saves go. By default a job stores them, and a plain script saves nothing.
    """

    def __init__(self, uri: str | os.PathLike[str] | None = None) -> None:
        self._uri, self._step, self._is_resuming = uri, 0, False

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        internals.check(trainer)
        self._checkpoints = FrameworkCheckpoints(
            self._uri,
            lambda folder: trainer.save_checkpoint(folder / _FILE),
            module,
            lambda: training_signature.settings("hparams", module.hparams),
        )
        folder = self._checkpoints.restore()
        self._is_resuming = folder is not None
        if folder:
            internals.resume_from(trainer, folder / _FILE)

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        """The optimisers are built by now, and do not have the saved settings yet."""
        optimizers = {f"optimizers[{n}]": each for n, each in enumerate(trainer.optimizers)}
        self._checkpoints.check_settings(
            lambda: training_signature.describe(optimizers, in_job=False)
        )

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._step = trainer.global_step
        if isinstance(loader := trainer.train_dataloader, DataLoader):
            data = loader.dataset, loader.num_workers, "train_dataloader"
            self._checkpoints.check_settings(lambda: training_signature.of_data(*data))
        if self._is_resuming:
            internals.skip_trained_batches(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: STEP_OUTPUT, batch: Any, _: int
    ) -> None:
        if trainer.global_step == self._step:  # Its gradients are still being accumulated.
            return
        step = self._step = trainer.global_step
        planned = trainer.estimated_stepping_batches
        steps = int(planned) if 0 < planned < math.inf else step
        if is_due(step, steps):
            loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
            each = trainer.accumulate_grad_batches
            loss = math.nan if loss is None else float(loss) * each
            epoch = trainer.current_epoch + 1
            epochs = max(trainer.max_epochs or 0, epoch)
            examples = extract_batch_size(batch) * each * trainer.world_size
            self._checkpoints.report(epoch, epochs, step, steps, loss, examples)
            logged = {k: v.item() for k, v in trainer.callback_metrics.items() if v.numel() == 1}
            self._checkpoints.report_metrics(step, {k: v for k, v in logged.items() if k != "loss"})
        self._checkpoints.step(step)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._checkpoints.close()
