"""The callback for Lightning's `Trainer`."""

import itertools
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch import Callback
from lightning.pytorch.utilities.data import extract_batch_size
from torch.utils.data import DataLoader

from kfp_trainjob.trainer.callbacks.base import FrameworkCheckpoints, is_due
from kfp_trainjob.trainer.checkpoint import training_signature

_FILE = "last.ckpt"


class LightningCallback(Callback):
    """Reports progress, saves when the job is stopped, and makes `trainer.fit()` go on from there.

    Args:
        uri: Where the saves go. By default the job's own place, and outside a job nowhere.
    """

    def __init__(self, uri: str | os.PathLike[str] | None = None) -> None:
        self._uri, self._step, self._is_resuming = uri, 0, False

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage != "fit":
            return
        self._keeper = FrameworkCheckpoints(
            self._uri,
            lambda folder: trainer.save_checkpoint(folder / _FILE),
            module,
            lambda: training_signature.settings("hparams", module.hparams),
        )
        folder = self._keeper.restore()
        self._is_resuming = folder is not None
        if folder:
            # Lightning restores next, from whatever has been read by then.
            trainer._checkpoint_connector.resume_start(Path(folder, _FILE))

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        """The optimisers are built by now, and do not have the saved settings yet."""
        optimizers = {f"optimizers[{n}]": each for n, each in enumerate(trainer.optimizers)}
        self._keeper.check(lambda: training_signature.describe(optimizers, in_job=False))

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._step = trainer.global_step
        if isinstance(loader := trainer.train_dataloader, DataLoader):
            data = loader.dataset, loader.num_workers, "train_dataloader"
            self._keeper.check(lambda: training_signature.of_data(*data))
        if self._is_resuming:
            _skip_trained_batches(trainer)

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


def _skip_trained_batches(trainer: Any) -> None:
    """Lightning would start a plain loader again, and never reach the rest of that epoch."""
    loop = trainer.fit_loop
    loaders, fetcher = loop._combined_loader.flattened, loop._data_fetcher
    if any(hasattr(loader, "load_state_dict") for loader in loaders):
        return
    for loader in loaders:
        _set_sampler_epoch(loader, loop.epoch_progress.current.processed)
    batches = iter(fetcher)  # Again, since workers have begun on the first epoch's order.
    fetched, trained = fetcher.fetched, loop.epoch_loop.batch_progress.current.processed
    if trained < trainer.num_training_batches:
        for _ in itertools.islice(batches, trained):
            pass
        fetcher.fetched = fetched  # Lightning adds the saved count itself.
