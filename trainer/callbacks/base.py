"""Stores another library's own checkpoint files as the state of a checkpoint."""

import math
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch import Tensor, nn

from kfp_trainjob.contract.events import Metrics, Progress, emit, report_interval
from kfp_trainjob.trainer import distributed
from kfp_trainjob.trainer.checkpoint import weight_checks
from kfp_trainjob.trainer.checkpoint.session import CheckpointSession
from kfp_trainjob.trainer.checkpoint.training_signature import Signature
from kfp_trainjob.trainer.runtime import job_context


class FrameworkCheckpoints:
    def __init__(
        self,
        uri: str | os.PathLike[str] | None,
        save: Callable[[Path], None],
        model: nn.Module,
        describe: Callable[[], Signature],
    ) -> None:
        """`save` has the library write to a folder, and is called on all ranks together.

        `describe` gives the settings that a resume must match outside a job.
        """
        self._save, self._model, self._is_training, self._step = save, model, False, 0
        self._scratch = tempfile.TemporaryDirectory()
        self._restored: Mapping[str, Tensor] = {}
        self._since: tuple[float, int] | None = None
        # Outside a job and without a URI, the user's script runs as it did before.
        has_location = uri is not None or job_context.job() is not None
        self._session = CheckpointSession(uri, {"files": self}) if has_location else None
        if self._session:
            # These libraries count their position in the data in steps of all processes.
            size: Signature = {"processes": distributed.rank_and_size()[1]}
            self._session.set_signature(lambda: size if job_context.job() else describe() | size)

    def state_dict(self) -> dict[str, Tensor]:
        if not self._is_training:  # The session only checks that the state can be saved.
            return {}
        # The library's files cannot be checked, so check the model itself.
        for name, parameter in self._model.named_parameters():
            if not weight_checks.is_finite(parameter):
                raise weight_checks.diverged(name, self._step)
        with tempfile.TemporaryDirectory() as folder:
            self._save(Path(folder))
            files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
            return {
                path.relative_to(folder).as_posix(): torch.from_numpy(numpy.fromfile(path, "uint8"))
                for path in files
            }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._restored = state

    def restore(self) -> Path | None:
        """Return a folder with the last save's files, in which every rank also gets rank 0's."""
        if self._session is None:
            return None
        step = self._session.restore()
        self._session.claim_series(step or 0)
        self._is_training = True
        if step is None:
            return None
        for name, content in {**_broadcast_from_rank_0(self._restored), **self._restored}.items():
            (path := Path(self._scratch.name, name)).parent.mkdir(parents=True, exist_ok=True)
            content.numpy().tofile(path)
        self._restored = {}
        return Path(self._scratch.name)

    def check_settings(self, describe: Callable[[], Signature]) -> None:
        """Compare and record settings that the library has built only after the restore."""
        if self._session and job_context.job() is None:
            self._session.extend_signature(describe)

    def step(self, step: int) -> None:
        self._step = step
        if self._session:
            self._session.step(step)

    def report(
        self, epoch: int, epochs: int, step: int, steps: int, loss: float, batch: int
    ) -> None:
        """Emit a progress event. `batch` is the number of examples in one step on all ranks."""
        then, before = self._since or (math.inf, step)
        self._since = time.monotonic(), step
        rate = max((step - before) / (self._since[0] - then), 0)
        left = max(steps - step, 0) / rate if rate else 0
        if distributed.rank_and_size()[0] == 0:
            emit(Progress(epoch, epochs, step, max(steps, step), loss, abs(rate) * batch, left))

    def report_metrics(self, step: int, metrics: Mapping[str, object]) -> None:
        numbers = {str(k): float(v) for k, v in metrics.items() if isinstance(v, int | float)}
        if numbers and distributed.rank_and_size()[0] == 0:
            emit(Metrics(step, numbers))

    def close(self) -> None:
        """Wait for the save in progress. The script stores its final result itself."""
        if self._session:
            self._session.wait()
            self._session.release()
        self._scratch.cleanup()


def is_due(step: int, steps: int) -> bool:
    return step % report_interval(steps) == 0 or step == steps


def _broadcast_from_rank_0(files: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    rank, size = distributed.rank_and_size()
    if size == 1:
        return files
    group: Any = dist.new_group(backend="gloo")
    sizes = [{name: len(content) for name, content in files.items()}]
    dist.broadcast_object_list(sizes, 0, group)
    if rank:
        files = {name: torch.empty(length, dtype=torch.uint8) for name, length in sizes[0].items()}
    for content in files.values():
        dist.broadcast(content, 0, group)
    return files
