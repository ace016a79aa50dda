"""Lets the ranks agree, over a gloo group that is separate from the training's own group."""

import collections
import contextlib
import datetime
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from kfp_trainjob.contract import errors
from kfp_trainjob.contract.errors import Error
from kfp_trainjob.trainer import distributed

T = TypeVar("T")
Result = TypeVar("Result")

# One rank may wait while another evaluates or uploads. A rank that dies is noticed at once.
_TIMEOUT = datetime.timedelta(hours=12)


@dataclass(frozen=True)
class _Outcome:
    """A function's JSON value or its error, in a form that can be sent to another rank."""

    value: Any = None
    error_type: str = ""
    message: str = ""
    fix: str = ""
    evidence: str = ""

    @classmethod
    def of(cls, work: Callable[[], object]) -> "_Outcome":
        try:
            return cls(work())
        except Error as error:
            return cls(None, type(error).__name__, error.message, error.fix, error.evidence)
        except Exception as error:  # If it were raised here, the other ranks would wait for ever.
            return cls(None, "Error", f"{type(error).__name__}: {error}")


class Collectives:
    """Every rank must make each call. The calls still work after `destroy_process_group`."""

    def __init__(self) -> None:
        self.rank, self.size = distributed.rank_and_size()
        self._group: Any = (
            dist.new_group(backend="gloo", timeout=_TIMEOUT) if self.size > 1 else None
        )
        # A gloo thread that frees a call's tensors needs the GIL, and freeing the group holds the
        # GIL while it joins that thread. So the last calls are freed here, after the group.
        self._recent: collections.deque[dist.Work] = collections.deque(maxlen=32)

    def close(self) -> None:
        if self._group is not None and dist.is_initialized():
            with contextlib.suppress(ValueError):
                dist.destroy_process_group(self._group)
        self._group = None

    def all_max(self, *numbers: int) -> list[int]:
        if self.size == 1:
            return list(numbers)
        values = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        self._wait(self._group.allreduce(values, dist.ReduceOp.MAX))
        return values.tolist()

    def gather(self, work: Callable[[], T], reduce: Callable[[list[T]], Result]) -> Result:
        """Run `work` on every rank, and return what rank 0's `reduce` makes of the results.

        All results must be JSON values. An error on any rank is raised on all of them.
        """
        if self.size == 1:
            return reduce([work()])
        outcomes = self._gather(_Outcome.of(work))
        outcome = next((each for each in outcomes if each.error_type), _Outcome())
        if self.rank == 0 and not outcome.error_type:
            outcome = _Outcome.of(lambda: reduce([each.value for each in outcomes]))
        outcome = self._broadcast(outcome)
        if outcome.error_type:
            kind = getattr(errors, outcome.error_type, Error)
            raise kind(outcome.message, fix=outcome.fix, evidence=outcome.evidence)
        result: Result = outcome.value
        return result

    def on_all_ranks(self, work: Callable[[], None]) -> None:
        self.gather(work, lambda _: None)

    def on_rank_0(self, work: Callable[[], Result]) -> Result:
        return self.gather(lambda: None, lambda _: work())

    def _wait(self, call: dist.Work) -> None:
        self._recent.append(call)
        call.wait()

    def _gather(self, value: _Outcome) -> list[_Outcome]:
        own = self._padded(value)
        received = [torch.empty_like(own) for _ in range(self.size)] if self.rank == 0 else []
        # The form with lists is the one that every release of torch takes.
        options = dist.GatherOptions()
        options.rootRank = 0
        self._wait(self._group.gather([received] if received else [], [own], options))
        return [_Outcome(**json.loads(each.numpy().tobytes())) for each in received]

    def _broadcast(self, value: _Outcome) -> _Outcome:
        content = self._padded(value)
        self._wait(self._group.broadcast(content, 0))
        return _Outcome(**json.loads(content.numpy().tobytes()))

    def _padded(self, value: _Outcome) -> Tensor:
        text = json.dumps(vars(value)).encode()
        (size,) = self.all_max(len(text))
        return torch.frombuffer(bytearray(text.ljust(size)), dtype=torch.uint8)
