"""Lets the ranks agree, over a gloo group of their own that never touches the training's."""

import collections
import contextlib
import datetime
import json
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kfp_trainjob.contract import errors
from kfp_trainjob.contract.errors import Error
from kfp_trainjob.trainer import distributed

# One rank may wait while another evaluates or uploads. One that dies is noticed at once.
_TIMEOUT = datetime.timedelta(hours=12)


class Collectives:
    """Its calls are collective. They go on working after `destroy_process_group`."""

    def __init__(self) -> None:
        self.rank, self.size = distributed.rank_and_size()
        self._group: Any = (
            dist.new_group(backend="gloo", timeout=_TIMEOUT) if self.size > 1 else None
        )
        # A gloo thread that frees a call's tensors needs the GIL, and freeing the group holds the
        # GIL while it joins that thread. So the last calls are freed here, after the group.
        self._recent: collections.deque[Any] = collections.deque(maxlen=32)

    def close(self) -> None:
        if self._group is not None and dist.is_initialized():
            with contextlib.suppress(ValueError):
                dist.destroy_process_group(self._group)
        self._group = None

    def largest(self, *numbers: int) -> list[int]:
        if self.size == 1:
            return list(numbers)
        values = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        self._wait(self._group.allreduce(values, dist.ReduceOp.MAX))
        return values.tolist()

    def together(
        self, work: Callable[[], Any], conclude: Callable[[list[Any]], Any] = lambda _: None
    ) -> Any:
        """All do `work`, and rank 0 concludes from the results. Any error is raised on all."""
        if self.size == 1:
            return conclude([work()])
        outcomes = self._gather(_outcome(work))
        verdict = next((each for each in outcomes if "error" in each), None)
        if self.rank == 0 and verdict is None:
            verdict = _outcome(lambda: conclude([each["value"] for each in outcomes]))
        verdict = self._broadcast(verdict)
        if "error" in verdict:
            kind = getattr(errors, verdict["kind"], Error)
            fields = verdict["error"]
            raise kind(fields["message"], fix=fields["fix"], evidence=fields["evidence"])
        return verdict["value"]

    def from_first(self, work: Callable[[], Any]) -> Any:
        return self.together(lambda: None, lambda _: work())

    def _wait(self, call: Any) -> None:
        self._recent.append(call)
        call.wait()

    def _gather(self, value: Any) -> list[Any]:
        own = self._padded(value)
        received = [torch.empty_like(own) for _ in range(self.size)] if self.rank == 0 else []
        # The form with lists is the one that every release of torch takes.
        options = dist.GatherOptions()
        options.rootRank = 0
        self._wait(self._group.gather([received] if received else [], [own], options))
        return [json.loads(each.numpy().tobytes()) for each in received]

    def _broadcast(self, value: Any) -> Any:
        content = self._padded(value)
        self._wait(self._group.broadcast(content, 0))
        return json.loads(content.numpy().tobytes())

    def _padded(self, value: Any) -> Tensor:
        text = json.dumps(value).encode()
        (size,) = self.largest(len(text))
        return torch.frombuffer(bytearray(text.ljust(size)), dtype=torch.uint8)


def _outcome(work: Callable[[], Any]) -> dict[str, Any]:
    try:
        return {"value": work()}
    except Error as error:
        return {"error": error.as_dict(), "kind": type(error).__name__}
    except Exception as error:  # Or the other ranks would wait for this one.
        return {"error": Error(f"{type(error).__name__}: {error}").as_dict(), "kind": "Error"}
