"""The private APIs of Lightning that let a callback make `fit` resume.

The public `ckpt_path` is read before any callback runs, and it restarts a plain data loader.
"""

import itertools
from pathlib import Path
from typing import Any

from lightning import __version__
from lightning.fabric.utilities import data
from lightning.pytorch import Trainer

from kfp_trainjob.trainer.internals import check_version

TESTED = "2.6"


def check(trainer: Trainer) -> None:
    has_api = (
        hasattr(getattr(trainer, "_checkpoint_connector", None), "resume_start")
        and all(hasattr(trainer.fit_loop, name) for name in ("_combined_loader", "_data_fetcher"))
        and hasattr(data, "_set_sampler_epoch")
    )
    check_version("Lightning", __version__, TESTED, has_api=has_api)


def resume_from(trainer: Trainer, path: Path) -> None:
    """Call this in `setup`. Lightning then restores from the last checkpoint that it has read."""
    trainer._checkpoint_connector.resume_start(path)


def skip_trained_batches(trainer: Trainer) -> None:
    """Advance plain loaders past the saved step, or the rest of that epoch is never trained on."""
    loop: Any = trainer.fit_loop
    loaders, fetcher = loop._combined_loader.flattened, loop._data_fetcher
    if any(hasattr(loader, "load_state_dict") for loader in loaders):
        return
    for loader in loaders:
        data._set_sampler_epoch(loader, loop.epoch_progress.current.processed)
    batches = iter(fetcher)  # The workers have begun on the first epoch's order, so restart them.
    fetched, trained = fetcher.fetched, loop.epoch_loop.batch_progress.current.processed
    if trained < trainer.num_training_batches:
        for _ in itertools.islice(batches, trained):
            pass
        fetcher.fetched = fetched  # Lightning adds the saved count itself.
