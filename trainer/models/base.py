"""What every family of models provides. The defaults are for those that speak NumPy."""

import abc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy
from numpy.typing import NDArray

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.manifest_details import ModelRecord
from kfp_trainjob.contract.models.options import ModelOptions
from kfp_trainjob.contract.models.requests import ExportedFile
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.trainer.evaluation import example_hashes
from kfp_trainjob.trainer.evaluation.output_selection import Key, named
from kfp_trainjob.trainer.evaluation.task import Loss
from kfp_trainjob.trainer.runtime import user_code

INPUT = "input"
Array = NDArray[Any]
Predict = Callable[[Array], list[Array]]  # From a batch to all of the model's outputs.


@dataclass(frozen=True)
class Format:
    write: Callable[[Array, Path], None]  # Of an example batch, and a folder.
    read: Callable[[Path], Predict]  # From a folder, without the original.
    tolerance: float  # As a share of the largest output.
    # For one that is not meant to be exact: what it costs on real data. Raises if that is too much.
    assess: Callable[[Predict], dict[str, Any]] | None = None


@dataclass
class LoadedModel(abc.ABC):
    record: ModelRecord
    origin: Committed  # What holds its weights,
    weights: str  # and which saved state of that they are.
    export: Committed | None = field(default=None, kw_only=True)  # If it was opened from one.
    exported_file: ExportedFile | None = field(default=None, kw_only=True)

    default_formats = 1  # How many of the first.

    @abc.abstractmethod
    def predict(self, inputs: Any) -> Any:
        """Its output for a batch, or a dict or a tuple of them."""

    @abc.abstractmethod
    def formats(self) -> Mapping[str, Format]:
        """The default ones first."""

    def outputs(self, batch: Array) -> list[Array]:
        return list(map(self.as_array, named(self.predict(batch)).values()))

    def probe(self, spec: Mapping[str, Any], size: int) -> Array:
        """A random batch, to compare an export on."""
        dtype = numpy.dtype(spec["dtype"])
        values = numpy.random.default_rng(size).random((size, *spec["shape"][1:]))
        # Whole numbers are often indexes, and 0 and 1 are the only ones sure to be in range.
        return (values if dtype.kind == "f" else values.round()).astype(dtype)

    def inputs(self, spec: Mapping[str, Any]) -> list[dict[str, Any]]:
        """What its exports take."""
        return [{"name": INPUT, **spec}]

    def prepare(self) -> None:
        """Get the model and its data ready to be scored."""
        self.prepare_data()

    def prepare_data(self) -> None:  # noqa: B027
        """Call this each time before the data is made."""

    def squashes(self, inputs: Any, key: Key) -> bool | None:
        """Say whether that output comes from a sigmoid or a softmax, if that can be known."""
        return None

    def held_out(self, options: ModelOptions, params: Mapping[str, object] | None = None) -> Any:
        """The step's own data, or else the recipe's. None if there is neither."""
        if options.data:
            return user_code.make_data(
                options.data, options.data_args or {}, is_seeded=bool(self.record.recipe)
            )
        return self.own_data(params or {})

    def own_data(self, params: Mapping[str, Any]) -> Any:
        """`params` take the place of those that its recipe was trained with."""
        return None

    def with_sources(self, data: Any) -> tuple[Any, Array | None]:
        """Return the data, and hashes of the files or records behind it if it has those."""
        return data, None

    def trained_on(self, *, with_own_data: bool) -> Array:
        """Return the hashes of all that it has learnt from, as far as those are known."""
        return example_hashes.NONE

    @property
    def training_data(self) -> Array:
        """The hashes of its recipe's training data as that is today."""
        return example_hashes.NONE

    def own_sample(self, size: int) -> Any:
        """Of the data that it was trained on."""
        return None

    def own_metrics(self) -> Callable[[Any, Any], Any] | None:
        return None

    def own_task(self) -> str:
        return ""

    @property
    def has_own_loss(self) -> bool:
        return False

    def own_loss(self, outputs: Any, scored: Any, targets: Any) -> tuple[float | None, Loss | None]:
        """`scored` is the one of the `outputs` that the metrics get."""
        return None, None

    def batches(self, data: Any, size: int) -> Iterator[tuple[Any, Any]]:
        if is_pair(data):
            inputs, targets = data[0], numpy.asarray(data[1])
            is_numbers = isinstance(inputs, list | tuple) and _is_block_of_numbers(inputs)
            inputs = numpy.asarray(inputs) if is_numbers else inputs
            inputs = list(inputs) if isinstance(inputs, tuple) else inputs
            length = inputs.shape[0] if hasattr(inputs, "shape") else len(inputs)
            if length != len(targets):
                raise UsageError(
                    f"The data has {length:,} inputs and {len(targets):,} targets.",
                    fix="Give one target for each input.",
                )
            rows: Any = getattr(inputs, "iloc", inputs)  # A DataFrame keeps its columns' names.
            return (
                (rows[i : i + size], targets[i : i + size]) for i in range(0, len(targets), size)
            )
        if not isinstance(data, Iterable):
            raise UsageError(
                f"The data function returned a {type(data).__name__}.",
                fix="Return a pair of arrays, or batches of (inputs, targets).",
            )
        return ((batch[0], self.as_array(batch[1])) for batch in data)

    def join(self, parts: Sequence[Any]) -> Any:
        if isinstance(parts[0], dict):
            return {key: self.join([part[key] for part in parts]) for key in parts[0]}
        return numpy.concatenate([numpy.atleast_1d(part) for part in parts])

    def take(self, batch: Any, kept: Array) -> Any:
        """Keep the examples that a mask says."""
        return {k: v[kept] for k, v in batch.items()} if isinstance(batch, dict) else batch[kept]

    def like(self, outputs: Any, arrays: list[Array]) -> Any:
        """Put the arrays that an exported file gave into the form of the model's own outputs."""
        return dict(zip(outputs, arrays, strict=True)) if isinstance(outputs, dict) else arrays[0]

    def as_arrays(self, inputs: Any) -> list[Array]:
        """Return a batch's inputs, of which a function that loads a model may take several."""
        if isinstance(inputs, Mapping | tuple):
            return [self.as_array(each) for each in named(inputs).values()]
        if isinstance(inputs, list):  # Its examples may differ in length.
            return [numpy.array([repr(numpy.asarray(each).tolist()) for each in inputs], object)]
        return [self.as_array(inputs)]

    def as_array(self, value: Any) -> Array:
        return numpy.asarray(value.toarray() if hasattr(value, "toarray") else value)


def is_pair(data: Any) -> bool:
    """Say whether it is all inputs and all targets, and not two examples or two batches."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    if not all(hasattr(side, "shape") or isinstance(side, list | tuple) for side in data):
        return False
    return not all(isinstance(side, list | tuple) and _is_input_and_target(side) for side in data)


def _is_block_of_numbers(rows: Sequence[Any]) -> bool:
    arrays = list(map(numpy.asarray, rows))
    return len({each.shape for each in arrays}) == 1 and arrays[0].dtype.kind in "fiub"


def _is_input_and_target(item: Sequence[Any]) -> bool:
    """A list of two inputs, or of two targets, has one shape twice."""
    if len(item) != 2:
        return False
    is_tuple_of_arrays = isinstance(item, tuple) and hasattr(item[0], "shape")
    return is_tuple_of_arrays or numpy.shape(item[0]) != numpy.shape(item[1])


def output_names(outputs: int) -> list[str]:
    return ["output"] if outputs == 1 else [f"output_{i}" for i in range(outputs)]


def read_onnx(folder: Path, name: str = "model.onnx") -> Predict:
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / name, providers=["CPUExecutionProvider"])
    return lambda batch: list(session.run(None, {session.get_inputs()[0].name: batch}))
