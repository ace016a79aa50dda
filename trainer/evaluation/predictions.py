"""Runs a model over held-out data, and keeps what scoring needs."""

import collections
import hashlib
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.export_formats import LOSSY_FORMATS
from kfp_trainjob.contract.models.options import EvaluateOptions
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.trainer.data.arrays import Array
from kfp_trainjob.trainer.evaluation import class_names, example_hashes, output_selection
from kfp_trainjob.trainer.evaluation.error_analysis import WorstErrors
from kfp_trainjob.trainer.evaluation.output_selection import Key
from kfp_trainjob.trainer.models.base import LoadedModel
from kfp_trainjob.trainer.models.formats import Predict, read_onnx

_BATCH_SIZE = 256


@dataclass(frozen=True)
class Predictions:
    model: LoadedModel
    outputs: Any  # All that the model gave, in its framework's types.
    targets: Any
    key: Key  # Of the output to score.
    classes: list[str]
    inputs: Array  # A hash of each example as the model got it,
    sources: Array | None  # and of its file or record, where the data has those.
    rows: Array  # Each example's place in the data.
    first_batch: Any
    mistakes: WorstErrors

    @property
    def output(self) -> Any:
        return output_selection.by_key(self.outputs)[self.key]

    @property
    def examples(self) -> Array:
        """The hashes that a record of training data would have."""
        return self.inputs if self.sources is None else self.sources

    @property
    def pairs(self) -> Array:
        """A hash of each input with its target."""
        return example_hashes.combine(
            [self.inputs, example_hashes.hash_rows(self.model.as_array(self.targets))]
        )

    @property
    def fingerprint(self) -> str:
        return f"sha256:{hashlib.sha256(numpy.sort(self.pairs).tobytes()).hexdigest()}"

    def only(self, kept: Array) -> "Predictions":
        """`kept` says for each example whether it stays."""
        if kept.all():
            return self
        return replace(
            self,
            outputs=self.model.take(self.outputs, kept),
            targets=self.model.take(self.targets, kept),
            inputs=self.inputs[kept],
            sources=None if self.sources is None else self.sources[kept],
            rows=self.rows[kept],
        )


def predict_test_data(
    model: LoadedModel, options: EvaluateOptions, params: Mapping[str, object] | None = None
) -> Predictions:
    model.prepare()
    if (data := model.test_data(options, params)) is None:
        raise UsageError(
            "There is no data to evaluate on.",
            fix='Pass data="module:function", or give the recipe test_data.',
        )
    return predict(model, data, options)


def predict(
    model: LoadedModel, data: Any, options: EvaluateOptions, reader: LoadedModel | None = None
) -> Predictions:
    """`reader` is the model whose data it is, if that is another one."""
    reader, served = reader or model, _served(model)
    with tempfile.TemporaryDirectory() as scratch:
        own = class_names.from_model(model.record, model.origin, Path(scratch), options.classes)
    classes = class_names.reconcile(
        {"the model or classes=": own, "the data": class_names.from_data(data)}
    )
    data, sources = reader.with_source_hashes(data)
    mistakes: dict[Key, WorstErrors] = collections.defaultdict(WorstErrors)
    given, wanted, seen, first_batch, start = [], [], [], None, 0
    for inputs, targets in reader.batches(data, options.batch_size or _BATCH_SIZE):
        plain, result = reader.as_arrays(inputs), model.predict(inputs)
        if served:
            result = model.structured_like(result, served(plain[0]))
        parts = output_selection.by_key(result)
        if (key := output_selection.explicit_key(parts, options.output)) is not None:
            parts = {key: parts[key]}
            result = result if model.has_recipe_loss else parts  # The others may be far larger.
        for key, part in parts.items():
            if hasattr(part, "shape"):
                mistakes[key].add(start, plain[0], model.as_array(part), reader.as_array(targets))
        first_batch = inputs if first_batch is None else first_batch
        given.append(result)
        wanted.append(targets)
        seen.append(example_hashes.combine(list(map(example_hashes.hash_rows, plain))))
        start += len(seen[-1])
    if not start:
        raise UsageError("The data to evaluate on is empty.", fix="Check where it is read from.")
    result, targets = model.join(given), reader.join(wanted)
    if len(targets) != start:
        raise UsageError(
            f"The data has {start:,} inputs and {len(targets):,} targets.",
            fix="Give one target for each input, with the examples along the first dimension.",
        )
    parts = output_selection.by_key(result)
    asked = options.output if len(parts) > 1 else None
    key = output_selection.choose(parts, reader.as_array(targets), len(classes), asked)
    inputs, rows = numpy.concatenate(seen), numpy.arange(start)
    found = model, result, targets, key, classes, inputs, sources, rows
    return Predictions(*found, first_batch, mistakes[key])


def _served(model: LoadedModel) -> Predict | None:
    """Return the lossy file that is scored in the model's place, if there is one."""
    asked = model.exported_file
    stored = Committed.open(asked.uri) if asked else model.export
    formats = stored.manifest.details.formats if stored else {}
    has_only_lossy = formats and formats.keys() <= LOSSY_FORMATS
    if stored is None or not (name := asked.format if asked else has_only_lossy and min(formats)):
        return None
    with tempfile.TemporaryDirectory() as scratch:
        (path,) = stored.fetch(formats[name].files, Path(scratch)).values()
        session = read_onnx(path.parent, path.name)
    return lambda batch: session(batch.astype(stored.manifest.details.inputs[0]["dtype"]))
