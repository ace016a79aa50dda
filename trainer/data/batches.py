"""Reads, joins and describes batches of torch tensors."""

import hashlib
import sys
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    TensorDataset,
    default_collate,
)

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer.data.arrays import Array, check_counts, is_pair
from kfp_trainjob.trainer.data.record_dataset import RecordDataset
from kfp_trainjob.trainer.internals.torch import tree_map, tree_map_only

Batch = tuple[Tensor, Tensor]


def checked_length(dataset: object, role: str = "training") -> int:
    """Return the number of examples, and refuse data that is empty or not map-style."""
    if isinstance(dataset, IterableDataset | DataLoader) or not isinstance(dataset, Sized):
        raise UsageError(
            f"The {role} data is a {type(dataset).__name__}.",
            fix="Return a map-style dataset, with __len__ and __getitem__, for ranks to share.",
        )
    if len(dataset) == 0:
        raise UsageError(f"The {role} data is empty.", fix="Check where it is read from.")
    return len(dataset)


def iterate_rows(
    dataset: Dataset[object], order: list[int], batch_size: int, workers: int = 0
) -> Iterator[Batch]:
    # Data held as tensors is indexed a batch at a time, which skips the work for each example.
    if type(dataset) is TensorDataset:
        for rows in torch.tensor(order).split(batch_size):  # type: ignore[no-untyped-call]
            yield as_pair([tensor[rows] for tensor in dataset.tensors])
    else:
        loader = DataLoader(dataset, batch_size, sampler=order, **worker_options(workers))
        yield from map(as_pair, loader)


def worker_options(count: int) -> dict[str, Any]:
    """Return a DataLoader's options. Workers fork, or Python 3.14 would pickle the dataset."""
    forks = count and sys.platform == "linux"
    return {"num_workers": count, "multiprocessing_context": "fork" if forks else None}


def iterate(data: Any, batch_size: int) -> Iterator[Batch]:
    """Yield one pass over a dataset, a pair of tensors, or any iterable of batches."""
    if is_pair(data):
        data = _as_dataset(*data)
    elif isinstance(data, list | tuple) and data and _is_one_example(data[0]):
        return iterate_rows(data, list(range(len(data))), batch_size)  # type: ignore[arg-type]
    if isinstance(data, IterableDataset):
        return map(as_pair, DataLoader(data, batch_size))
    is_only_indexed = hasattr(data, "__getitem__") and not hasattr(data, "__iter__")
    if isinstance(data, Dataset) or is_only_indexed:
        return iterate_rows(data, list(range(len(data))), batch_size) if len(data) else iter(())
    if isinstance(data, Iterable):
        return map(as_pair, data)
    raise UsageError(
        f"The data function returned a {type(data).__name__}.",
        fix="Return a Dataset, a DataLoader or a pair of tensors.",
    )


def _as_dataset(inputs: Any, targets: Any) -> TensorDataset:
    check_counts(len(inputs), len(targets))
    try:
        return TensorDataset(_as_tensor(inputs), _as_tensor(targets))
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"The data's inputs and targets cannot become tensors: {error}",
            fix="Give numbers of one shape, with each label as its class's index.",
        ) from error


def _as_tensor(values: object) -> Tensor:
    if isinstance(values, list | tuple) and values and hasattr(values[0], "shape"):
        return torch.stack([torch.as_tensor(each) for each in values])
    return torch.as_tensor(values.to_numpy() if hasattr(values, "to_numpy") else values)


def _is_one_example(item: object) -> bool:
    """Tell an example, whose target is a single number, from a batch."""
    if not isinstance(item, list | tuple) or len(item) != 2:
        return False
    return isinstance(item[1], int | float) or getattr(item[1], "shape", None) == ()


def unwrap_loader(data: object) -> object:
    """Return the dataset of a plain DataLoader, whose examples then have a known order."""
    if type(data) is not DataLoader or data.collate_fn is not default_collate:
        return data
    is_whole = type(data.sampler) in (SequentialSampler, RandomSampler) and data.batch_size
    return data.dataset if is_whole and len(data.sampler) == len(data.dataset) else data  # type: ignore[arg-type]


def as_pair(batch: object) -> Batch:
    match batch:
        case [Tensor() as inputs, Tensor() as targets]:
            return inputs, targets
    raise UsageError(
        "The data does not give (input, target) pairs of tensors or numbers.",
        fix="Return one input tensor and one target for each example.",
    )


def fingerprint(dataset: Dataset[object]) -> str | None:
    """Return a digest of tensors or a record file. Other data may be too large or random."""
    if type(dataset) is not TensorDataset:
        return dataset.fingerprint if isinstance(dataset, RecordDataset) else None
    digest = hashlib.sha256()
    for tensor in dataset.tensors:
        digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(torch.uint8).numpy().data)
    return f"sha256:{digest.hexdigest()}"


def lengths(dataset: Dataset[object]) -> Tensor | None:
    """Return each example's length, for data whose cost grows with it, or else None."""
    known = dataset.lengths if isinstance(dataset, RecordDataset) else None
    return None if known is None else torch.from_numpy(known)


def describe(tensor: Tensor) -> dict[str, object]:
    """Return a batch's type and shape, as a manifest stores them."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    return {"dtype": dtype, "shape": ["batch", *tensor.shape[1:]]}


def join(parts: Sequence[object]) -> Any:
    """Join batches that are each a tensor, or the same nesting of tensors."""
    is_nested = not isinstance(parts[0], Tensor)

    def leaf(*own: Tensor) -> Tensor:
        if not isinstance(own[0], Tensor):
            return own[0]
        if is_nested and not any(each.dim() for each in own):  # Such as an auxiliary loss.
            return torch.stack(own).float().mean()
        # A model that squeezes its output gives no batch dimension for a batch of one.
        return torch.cat([each if each.dim() else each[None] for each in own])

    return tree_map(leaf, *parts)


def take(batch: object, kept: Tensor) -> Any:
    """Select the rows of a boolean mask, in each tensor that has a row for each example."""
    return tree_map_only(
        Tensor, lambda each: each[kept] if each.shape[:1] == kept.shape else each, batch
    )


def on_cpu(batch: object) -> Any:
    return tree_map_only(Tensor, Tensor.cpu, batch)


def as_array(tensor: Tensor) -> Array:
    """Convert a tensor to an array, with bfloat16 as float32, since NumPy lacks it."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().cpu().numpy()
