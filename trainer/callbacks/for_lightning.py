"""The callback for Lightning's `Trainer`."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.utilities.data import extract_batch_size

from kfp_trainjob.trainer.callbacks.keeper import Keeper, is_due
from kfp_trainjob.trainer.resume import setup

_FILE = "last.ckpt"


class LightningCallback(Callback):  # type: ignore[misc]
    """Reports progress, saves when the job is stopped, and makes `trainer.fit()` go on from there.

    Args:
        uri: Where the saves go. By default the job's own place, and outside a job nowhere.
    """

    def __init__(self, uri: str | os.PathLike[str] | None = None) -> None:
        self._uri, self._step = uri, 0

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage != "fit":
            return
        self._keeper = Keeper(
            self._uri,
            lambda folder: trainer.save_checkpoint(folder / _FILE),
            module,
            lambda: setup.settings("hparams", module.hparams),
        )
        if folder := self._keeper.restore():
            # Lightning restores next, from whatever has been read by then.
            trainer._checkpoint_connector.resume_start(Path(folder, _FILE))

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._step = trainer.global_step

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, _: int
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
            epochs = (
                trainer.current_epoch + 1,
                max(trainer.max_epochs or 0, trainer.current_epoch + 1),
            )
            examples = extract_batch_size(batch) * each * trainer.world_size
            self._keeper.report(*epochs, step, steps, loss, examples)
            logged = {k: v.item() for k, v in trainer.callback_metrics.items() if v.numel() == 1}
            self._keeper.report_metrics(step, {k: v for k, v in logged.items() if k != "loss"})
        self._keeper.step(step)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._keeper.close()
