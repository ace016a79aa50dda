"""Batches for a whole training, in an order that can be taken up again anywhere."""

import math
import os
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from kfp_trainjob.contract.errors import UsageError, check_whole
from kfp_trainjob.trainer.data import batches
from kfp_trainjob.trainer.loop import distributed

# Texts are sorted within this many steps. More would save little, and narrow what a batch can hold.
_SORTED_STEPS = 16


class ResumableLoader:
    """Yields this rank's batches for all epochs, from where the training stands.

    Put it in a Checkpointer's state. With another number of ranks or another batch size, the rest
    of the epoch is shared out anew. Each epoch has the order of a `DistributedSampler`.

    Args:
        dataset: A map-style dataset.
        batch_size: For each rank.
        epochs: Passes over the data.
        shuffle: A new order in each epoch.
        seed: Of that order, and of what the workers draw at random.
        workers: Processes that load the batches.
        drop_last: Leaves out an epoch's last examples if they make no full batch on every rank.
        collate: Makes a batch of a list of examples.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        batch_size: int,
        *,
        epochs: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        workers: int = 0,
        drop_last: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        check_whole(batch_size, "batch_size", least=1)
        check_whole(epochs, "epochs", least=1)
        self._size, self._fetch = batches.checked_length(dataset), _Fetch(dataset, collate)
        self._batch_size, self._epochs, self._workers = batch_size, epochs, workers
        self._shuffle, self._seed = shuffle, seed
        self._rank, self._ranks = distributed.rank_and_size()
        self._epoch = self._done = 0  # Examples of this epoch that all ranks have been given.
        self._drop_last, self._is_spent = drop_last, False
        self._lengths = batches.lengths(dataset) if shuffle else None
        # Examples of similar length that stay together. It outlasts a resize, as the order must.
        self._block = 0 if self._lengths is None else batch_size * self._ranks
        if not len(self):
            raise UsageError(
                f"{self._size} examples make no batch of {batch_size} on every rank.",
                fix="Lower the batch size, or turn drop_last off.",
            )

    @property
    def epoch(self) -> int:
        """Of the last batch, from 0."""
        return self._epoch

    @property
    def ends_epoch(self) -> bool:
        """Whether the last batch was its epoch's last."""
        return not self._batches_for(self._size - self._done)

    def __len__(self) -> int:
        """The batches of all epochs."""
        return self._epochs * self._batches_for(self._size)

    def __iter__(self) -> Iterator[Any]:
        if self._is_spent:
            raise UsageError(
                "This ResumableLoader has given all its epochs.",
                fix="Pass epochs=, and loop over it once. Its `epoch` says where it is.",
            )
        orders = self._orders(self._epoch, self._done)
        loaded: Any = (self._fetch[order] for order in orders)
        if self._workers:
            # Its own generator, or starting the workers would draw from the training's.
            loaded = DataLoader(
                self._fetch,
                batch_size=None,
                sampler=orders,
                pin_memory=torch.cuda.is_initialized(),  # type: ignore[no-untyped-call]
                collate_fn=_unchanged,
                worker_init_fn=_leave_group,
                generator=torch.Generator(),
                **batches.worker_options(self._workers),
            )
        for batch in loaded:
            if self.ends_epoch:
                self._epoch, self._done = self._epoch + 1, 0
            self._done = min(self._done + self._batch_size * self._ranks, self._size)
            yield batch
        self._is_spent = True

    def state_dict(self) -> dict[str, Any]:
        order = {"size": self._size, "seed": self._seed, "shuffle": self._shuffle}
        grouping = {"block": self._block} if self._block else {}
        return {"epoch": self._epoch, "done": self._done, **order, **grouping}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, own in self.state_dict().items():
            if name not in ("epoch", "done", "block") and state[name] != own:
                raise UsageError(
                    f"The checkpoint's data has the {name} {state[name]}, and this data {own}.",
                    fix="Use the same data, or start a new training, perhaps with warm_start.",
                )
        self._epoch, self._done, self._is_spent = state["epoch"], state["done"], False
        self._block = state.get("block", 0)

    @property
    def _left(self) -> int:
        later = (self._epochs - self._epoch - 1) * self._batches_for(self._size)
        return max(later + self._batches_for(self._size - self._done), 0)

    def _batches_for(self, examples: int) -> int:
        rounded = math.floor if self._drop_last else math.ceil
        return rounded(examples / (self._batch_size * self._ranks))

    def _orders(self, first: int, done: int) -> Iterator[tuple[int, list[int]]]:
        for epoch in range(first, self._epochs):
            generator = torch.Generator().manual_seed((self._seed + epoch) % 2**64)
            order = torch.arange(self._size, device="cpu")
            if self._shuffle:
                order = torch.randperm(self._size, generator=generator, device="cpu")
            if self._block and self._lengths is not None:
                order = _grouped(order, self._lengths, self._block, generator)
            # Filled up from its start, so that every rank makes the same steps.
            end = self._size + -(self._size - done) % self._ranks
            starts = range(done, self._size, self._batch_size * self._ranks)
            for start in starts[: self._batches_for(self._size - done)]:
                stop = min(start + self._batch_size * self._ranks, end)
                places = torch.arange(start + self._rank, stop, self._ranks, device="cpu")
                seed = hash((self._seed, epoch, start + self._rank)) % 2**32
                yield seed, order[places % self._size].tolist()
            done = 0


class Position(NamedTuple):
    """How far a loader has come. The examples are those of all ranks and all epochs."""

    epochs: int
    batches_left: int
    examples_done: int
    examples: int
    rank: int


def position(loader: ResumableLoader) -> Position:
    done, total = loader.epoch * loader._size + loader._done, loader._epochs * loader._size
    return Position(loader._epochs, loader._left, done, total, loader._rank)


def _grouped(order: Tensor, lengths: Tensor, block: int, generator: torch.Generator) -> Tensor:
    """Blocks of similar lengths in a random order, so that a batch needs little padding."""
    whole = len(order) - len(order) % block
    windows = torch.split(order[:whole], block * _SORTED_STEPS)
    blocks = torch.cat([each[lengths[each].argsort(stable=True)] for each in windows])
    mixed = torch.randperm(whole // block, generator=generator, device="cpu")
    return torch.cat([blocks.view(-1, block)[mixed].flatten(), order[whole:]])


class _Fetch(Dataset[Any]):
    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] | None) -> None:
        self._dataset, self._collate = dataset, collate

    def __getitem__(self, order: tuple[int, list[int]]) -> Any:
        seed, rows = order
        if torch.utils.data.get_worker_info():  # Workers run ahead, so their RNG cannot be saved.
            random.seed(seed)
            numpy.random.seed(seed)
            torch.default_generator.manual_seed(seed)
        # Data held as tensors is indexed a batch at a time, which skips the work for each example.
        if type(self._dataset) is TensorDataset and self._collate is None:
            index: Tensor = torch.tensor(rows)
            return [tensor[index] for tensor in self._dataset.tensors]
        many = getattr(self._dataset, "__getitems__", None)
        examples = many(rows) if many else [self._dataset[row] for row in rows]
        return (self._collate or default_collate)(examples)


def _unchanged(batch: Any) -> Any:
    return batch


def _leave_group(_worker: int) -> None:
    """A signal to the process group would kill it, and its death would raise before the save."""
    os.setpgid(0, 0)
