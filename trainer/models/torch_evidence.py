"""Watches what a torch model or loss computes, to learn what the model's outputs are."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kfp_trainjob.trainer.evaluation.task import LossKind

_LAST_LAYERS = dict.fromkeys(["sigmoid", "sigmoid_", "special_expit", "softmax"], True)
_LAST_LAYERS |= dict.fromkeys(["linear", "conv1d", "conv2d", "conv3d"], False)
_LOSSES = dict.fromkeys(["mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"], LossKind.DISTANCE)
_LOSSES |= dict.fromkeys(["cross_entropy", "nll_loss"], LossKind.CLASSES)
_LOSSES["binary_cross_entropy_with_logits"] = LossKind.BINARY_LOGITS
_LOSSES["binary_cross_entropy"] = LossKind.BINARY_PROBABILITIES
_LAST_CALLS = 8


class _CallRecorder(TorchFunctionMode):
    """Records the name, first argument and result of the last calls to the named functions."""

    def __init__(self, names: Mapping[str, object]) -> None:
        super().__init__()
        self._names = names
        self.calls: list[tuple[str, object, object]] = []

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if (name := getattr(func, "__name__", "")) in self._names:
            self.calls = [*self.calls, (name, next(iter(args), None), result)][-_LAST_CALLS:]
        return result


def outputs_probabilities(predict: Callable[[], Tensor]) -> bool | None:
    """Return True for outputs of a sigmoid or a softmax, and False for those of a linear layer."""
    with _CallRecorder(_LAST_LAYERS) as recorder:
        outputs = predict()
    for name, _, result in reversed(recorder.calls):
        if _are_among(outputs, result):
            return _LAST_LAYERS[name]
    return None


def measure_loss(loss: Callable[[], Tensor], outputs: Tensor) -> tuple[float, LossKind | None]:
    """Return the loss, and its kind if it passed `outputs` unchanged to a well-known loss."""
    with _CallRecorder(_LOSSES) as recorder:
        value = float(loss())
    kinds = {_LOSSES[name] for name, given, _ in recorder.calls if _are_same(outputs, given)}
    return value, kinds.pop() if len(kinds) == 1 else None


def _are_among(outputs: Tensor, values: object) -> bool:
    """Compare by value, since a model may squeeze its last layer's result or pick a column."""
    return type(values) is Tensor and bool(torch.isin(outputs.float(), values.float().cpu()).all())


def _are_same(outputs: Tensor, values: object) -> bool:
    flat = outputs.flatten().float()
    return isinstance(values, Tensor) and torch.equal(flat, values.flatten().float())
