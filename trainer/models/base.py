"""What every family of models provides. The defaults are for those that speak NumPy."""

import abc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.manifest_details import ModelRecord
from kfp_trainjob.contract.models.options import ModelOptions
from kfp_trainjob.contract.models.requests import ExportedFile
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.trainer.data import arrays
from kfp_trainjob.trainer.data.arrays import Array
from kfp_trainjob.trainer.evaluation import example_hashes
from kfp_trainjob.trainer.evaluation.output_selection import Key, by_key
from kfp_trainjob.trainer.evaluation.task import LossKind
from kfp_trainjob.trainer.models.formats import INPUT, Format
from kfp_trainjob.trainer.runtime import user_code


@dataclass
class LoadedModel(abc.ABC):
    record: ModelRecord
    origin: Committed  # What holds its weights,
    weights: str  # and which saved state of that they are.
    export: Committed | None = field(default=None, kw_only=True)  # If it was opened from one.
    exported_file: ExportedFile | None = field(default=None, kw_only=True)

    default_format_count = 1  # How many of the first.

    @abc.abstractmethod
    def predict(self, inputs: Any) -> Any:
        """Its output for a batch, or a dict or a tuple of them."""

    @abc.abstractmethod
    def formats(self) -> Mapping[str, Format]:
        """The default ones first."""

    def predict_arrays(self, batch: Array) -> list[Array]:
        return list(map(self.as_array, by_key(self.predict(batch)).values()))

    def random_batch(self, spec: Mapping[str, Any], size: int) -> Array:
        """A random batch, to compare an export on."""
        dtype = numpy.dtype(spec["dtype"])
        values = numpy.random.default_rng(size).random((size, *spec["shape"][1:]))
        # Whole numbers are often indexes, and 0 and 1 are the only ones sure to be in range.
        return (values if dtype.kind == "f" else values.round()).astype(dtype)

    def input_specs(self, spec: Mapping[str, Any]) -> list[dict[str, Any]]:
        """What its exports take."""
        return [{"name": INPUT, **spec}]

    def prepare(self) -> None:
        """Get the model and its data ready to be scored."""
        self.prepare_data()

    def prepare_data(self) -> None:  # noqa: B027
        """Call this each time before the data is made."""

    def outputs_probabilities(self, inputs: Any, key: Key) -> bool | None:
        """Say whether that output comes from a sigmoid or a softmax, if that can be known."""
        return None

    def test_data(self, options: ModelOptions, params: Mapping[str, object] | None = None) -> Any:
        """The step's own data, or else the recipe's. None if there is neither."""
        if options.data:
            return user_code.make_data(
                options.data, options.data_args or {}, is_seeded=bool(self.record.recipe)
            )
        return self.recipe_test_data(params or {})

    def recipe_test_data(self, params: Mapping[str, Any]) -> Any:
        """`params` take the place of those that its recipe was trained with."""
        return None

    def with_source_hashes(self, data: Any) -> tuple[Any, Array | None]:
        """Return the data, and hashes of the files or records behind it if it has those."""
        return data, None

    def trained_on_hashes(self, *, uses_recipe_data: bool) -> Array:
        """Return the hashes of all that it has learnt from, as far as those are known."""
        return example_hashes.EMPTY

    @property
    def current_training_hashes(self) -> Array:
        """The hashes of its recipe's training data as that is today."""
        return example_hashes.EMPTY

    def training_sample(self, size: int) -> Any:
        """Of the data that it was trained on."""
        return None

    def recipe_metrics(self) -> Callable[[Any, Any], Any] | None:
        return None

    def recipe_task(self) -> str:
        return ""

    @property
    def has_recipe_loss(self) -> bool:
        return False

    def recipe_loss(
        self, outputs: Any, scored: Any, targets: Any
    ) -> tuple[float | None, LossKind | None]:
        """`scored` is the one of the `outputs` that the metrics get."""
        return None, None

    def batches(self, data: Any, size: int) -> Iterator[tuple[Any, Any]]:
        if arrays.is_pair(data):
            return arrays.batches_of_pair(data[0], data[1], size)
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

    def structured_like(self, outputs: Any, arrays: list[Array]) -> Any:
        """Put the arrays that an exported file gave into the form of the model's own outputs."""
        return dict(zip(outputs, arrays, strict=True)) if isinstance(outputs, dict) else arrays[0]

    def as_arrays(self, inputs: Any) -> list[Array]:
        """Return a batch's inputs, of which a function that loads a model may take several."""
        if isinstance(inputs, Mapping | tuple):
            return [self.as_array(each) for each in by_key(inputs).values()]
        if isinstance(inputs, list):  # Its examples may differ in length.
            return [numpy.array([repr(numpy.asarray(each).tolist()) for each in inputs], object)]
        return [self.as_array(inputs)]

    def as_array(self, value: Any) -> Array:
        return numpy.asarray(value.toarray() if hasattr(value, "toarray") else value)
