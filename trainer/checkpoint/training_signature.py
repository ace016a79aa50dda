"""Derives a training's settings and data digest from its state, for when it has no `config`."""

import hashlib
import random
from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset

from kfp_trainjob.trainer.checkpoint import stateful
from kfp_trainjob.trainer.data import batches
from kfp_trainjob.trainer.data.resumable_loader import ResumableLoader, parts_of
from kfp_trainjob.trainer.runtime import resume_guard
from kfp_trainjob.trainer.runtime.resume_guard import Identity

Signature = dict[str, object]  # A manifest stores it as `resume.setup`.

# These keys choose a kernel or count progress.
_NOT_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
_NOT_SETTINGS |= {"verbose", "last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur"}
_EXAMPLES, _EXAMPLES_READ_TWICE = 256, 32


def describe(items: Mapping[str, object], *, in_job: bool) -> Signature:
    """A job leaves out the optimiser's settings, which may change when it is resized."""
    found: Signature = {}
    for key, item in items.items():
        if isinstance(item, ResumableLoader):
            parts = parts_of(item)
            found |= of_data(parts.dataset, parts.workers, key)
        elif isinstance(item, Optimizer) and not in_job:
            found[key] = type(item).__name__
            for number, group in enumerate(item.param_groups):
                # A scheduler changes lr, and keeps its first value as initial_lr.
                own = {**group, "lr": group.get("initial_lr", group.get("lr")), "initial_lr": {}}
                found |= settings(f"{key}[{number}]" if number else key, own)
        elif isinstance(item, LRScheduler | ReduceLROnPlateau) and not in_job:
            found |= {key: type(item).__name__, **settings(key, item.state_dict())}
    return found


def changes(stored: Mapping[str, object], own: Mapping[str, object]) -> list[str]:
    """Compare only the names that both have, since each release of torch has other settings."""
    found = []
    for name in sorted(stored.keys() & own.keys()):
        if stored[name] != own[name] and isinstance(own[name], dict):
            found.append(f"the examples of {name} have changed")
        elif stored[name] != own[name]:
            found += resume_guard.changes(*(Identity({name: each[name]}) for each in (stored, own)))
    return found


def settings(prefix: str, values: Mapping[str, object]) -> Signature:
    """Return the plain values among these, as JSON gives them back."""

    def plain(value: object) -> object:
        if isinstance(value, Tensor | numpy.generic):
            value = value.tolist()
        if isinstance(value, list | tuple):
            return [plain(each) for each in value]
        if isinstance(value, float) and not numpy.isfinite(value):
            return str(value)
        return value if isinstance(value, int | float | str) else None

    wanted = {k: v for k, v in values.items() if k not in _NOT_SETTINGS and str(k)[:1] != "_"}
    return {f"{prefix}.{k}": plain(v) for k, v in wanted.items() if not isinstance(v, Mapping)}


def of_data(dataset: object, workers: int, name: str) -> Signature:
    """Return the dataset's digest under its name, or nothing if no two reads of it are alike."""
    if not workers or type(dataset) is TensorDataset:
        generators = stateful.RandomState().state_dict()
        try:
            digest = _digest(dataset)
        finally:
            stateful.RandomState().load_state_dict(generators)
    else:  # A file that the dataset opens at its first read must not be shared with the workers.
        options = {"generator": torch.Generator(), **batches.worker_options(1)}
        (digest,) = DataLoader(_InWorker(dataset), batch_size=None, **options)
    return {name: {"digest": digest}} if digest else {}


class _InWorker(Dataset[str]):
    def __init__(self, dataset: object) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return 1

    def __getitem__(self, _: int) -> str:
        return _digest(self._dataset)


def _digest(dataset: Any) -> str:
    """Hash all the data if it is in tensors or a list, and otherwise evenly spread examples."""
    if type(dataset) is Subset:
        inner = _digest(dataset.dataset)
        return _hashed([inner, numpy.asarray(dataset.indices)])
    if type(dataset) is ConcatDataset:
        return _hashed([_digest(each) for each in dataset.datasets])
    if type(dataset) is TensorDataset:
        return _hashed(dataset.tensors)
    if type(dataset) in (list, tuple, Tensor, numpy.ndarray):
        return _hashed(dataset)

    def read(count: int) -> str:
        random.seed(0)
        numpy.random.seed(0)
        torch.default_generator.manual_seed(0)
        rows = sorted({number * (len(dataset) - 1) // (count - 1) for number in range(count)})
        return _hashed([len(dataset), [_hashed(dataset[row]) for row in rows]])

    try:
        return read(_EXAMPLES) if read(_EXAMPLES_READ_TWICE) == read(_EXAMPLES_READ_TWICE) else ""
    except Exception:  # The user's dataset can raise anything, and the loop will meet it too.
        return ""


def _hashed(value: object) -> str:
    digest = hashlib.sha256()

    def add(item: object) -> None:
        if isinstance(item, Tensor) and item.layout == torch.strided:
            digest.update(f"{item.dtype}{list(item.shape)}".encode())
            flat = torch.empty(0) if not item.numel() else item.detach().cpu().reshape(-1)
            digest.update(flat.contiguous().view(torch.uint8).numpy().data)
        elif isinstance(item, Mapping):
            add(sorted(item.items(), key=lambda pair: str(pair[0])))
        elif isinstance(item, list | tuple):
            digest.update(f"[{len(item)}".encode())
            for each in item:
                add(each)
        elif isinstance(item, str | bytes | int | float):
            digest.update(f"{item!r},".encode())
        elif hasattr(item, "__array_interface__"):  # NumPy's values and Pillow's images.
            array = numpy.asarray(item)
            add(array.tolist() if array.dtype.hasobject else [array.dtype.str, array.shape])
            digest.update(b"" if array.dtype.hasobject else array.tobytes())
        elif type(item).__module__.startswith("pathlib"):
            add(str(item))

    add(value)
    return digest.hexdigest()
