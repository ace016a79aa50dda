"""A torch module that takes one tensor."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from kfp_trainjob.storage.checkpoints import Committed
from kfp_trainjob.trainer import batches, models, weights
from kfp_trainjob.trainer.distributed import pick_device
from kfp_trainjob.trainer.families import subject
from kfp_trainjob.trainer.families.subject import INPUT, Array, Format, Predict, Subject
from kfp_trainjob.trainer.recipe import Recipe


@contextlib.contextmanager
def opened(
    source: Committed, options: Mapping[str, Any], scratch: Path, step_code: bytes | None
) -> Iterator["Module"]:
    with models.rebuilt(source, options, scratch, step_code) as found, torch.no_grad():
        yield Module(
            found.record, found.origin, found.weights, found.code, found.model, found.recipe
        )


@dataclass
class Module(Subject):
    model: nn.Module
    recipe: Recipe | None

    gives_logits = True

    def prepare(self) -> None:
        torch.manual_seed(self.recipe.seed if self.recipe else 0)
        self.model.to(pick_device())

    def predict(self, inputs: Tensor) -> Tensor:
        precision = next((p.dtype for p in self.model.parameters() if p.is_floating_point()), None)
        # NumPy's default is float64, which a float32 model refuses.
        dtype = precision if inputs.dtype == torch.float64 else None
        # A copy, as a model may change its input in place.
        outputs: Tensor = models.main_output(self.model(inputs.to(pick_device(), dtype, copy=True)))
        return outputs.cpu()

    def outputs(self, batch: Array) -> list[Array]:
        return _predictor(self.model)(batch)

    def own_data(self) -> Any:
        return self.recipe.test_data() if self.recipe and self.recipe.test_data else None

    def own_sample(self, size: int) -> Any:
        if self.recipe is None:
            return None
        data = self.recipe.train_data()
        return torch.utils.data.Subset(data, torch.randperm(batches.size(data))[:size].tolist())

    def own_metrics(self) -> Callable[[Any, Any], Any] | None:
        return self.recipe.metrics if self.recipe else None

    def own_loss(self, outputs: Tensor, targets: Tensor) -> float | None:
        return float(self.recipe.loss(outputs, targets)) if self.recipe else None

    def batches(self, data: Any, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        return ((inputs.cpu(), targets.cpu()) for inputs, targets in batches.whole(data, size))

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return batches.join(parts)

    def as_array(self, value: Tensor) -> Array:
        return batches.as_array(value)

    def formats(self) -> Mapping[str, Format]:
        return {
            "onnx": Format(self._write_onnx, subject.read_onnx, tolerance=1e-3),
            "pt2": Format(self._write_pt2, _read_pt2, tolerance=1e-5),
            "safetensors": Format(
                lambda _, f: weights.save(self.model, f), self._read_weights, 1e-6
            ),
        }

    def _write_onnx(self, example: Array, folder: Path) -> None:
        inputs, sizes = {INPUT: torch.tensor(example)}, {0: torch.export.Dim("batch")}
        names = subject.output_names(len(self.outputs(example)))
        write_onnx(self.model, inputs, sizes, names, folder)

    def _write_pt2(self, example: Array, folder: Path) -> None:
        dynamic = ({0: torch.export.Dim("batch")},)
        program = torch.export.export(self.model, (torch.tensor(example),), dynamic_shapes=dynamic)
        torch.export.save(program, folder / "model.pt2")

    def _read_weights(self, folder: Path) -> Predict:
        model, _ = models.construct(self.record)
        shards = map(load_file, folder.glob("*.safetensors"))
        model.load_state_dict({key: value for shard in shards for key, value in shard.items()})
        return _predictor(model.eval())


def write_onnx(
    model: nn.Module, inputs: Mapping[str, Tensor], sizes: Any, outputs: list[str], folder: Path
) -> None:
    """`sizes` are the dimensions that vary, in each input."""
    # The exporter reports on its own internals, such as operators of packages that are absent.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", "# The axis name")
        torch.onnx.export(
            model,
            tuple(inputs.values()),
            folder / "model.onnx",
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=(sizes,) * len(inputs),
            dynamo=True,
            verbose=False,
        )


def _predictor(model: Callable[[Tensor], Any]) -> Predict:
    def predict(batch: Array) -> list[Array]:
        leaves = tree_leaves(model(torch.tensor(batch)))
        return [batches.as_array(leaf) for leaf in leaves if isinstance(leaf, Tensor)]

    return predict


def _read_pt2(folder: Path) -> Predict:
    return _predictor(torch.export.load(folder / "model.pt2").module())
