"""Exports a model, and commits the export only once its published copy behaves like the model."""

import contextlib
import hashlib
import math
import statistics
import time
from collections.abc import Iterator, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy

from kfp_trainjob.contract import bundle, checkpoint_manifest
from kfp_trainjob.contract.checkpoint_manifest import Manifest
from kfp_trainjob.contract.errors import Error, UsageError, choices
from kfp_trainjob.contract.export_formats import EXPORT_FORMATS
from kfp_trainjob.contract.manifest_details import Details, ExportedFormat, Provenance, Source
from kfp_trainjob.contract.models.options import ExportOptions
from kfp_trainjob.contract.secrets import secret_tree
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.storage.backends.base import Store
from kfp_trainjob.storage.checkpoints import commit_protocol
from kfp_trainjob.trainer.data.arrays import Array
from kfp_trainjob.trainer.evaluation import class_names
from kfp_trainjob.trainer.export import onnx_int8
from kfp_trainjob.trainer.models.base import LoadedModel
from kfp_trainjob.trainer.models.formats import Predict, output_names
from kfp_trainjob.trainer.runtime import provenance, user_code

# Neither is the traced size, so a batch size that got baked in shows.
CHECKED_BATCHES = (1, 7)
_TRACED_BATCH = 2
_TIMED_CALLS, _TIMED_SECONDS = 30, 0.5


def export(model: LoadedModel, options: ExportOptions, target: Store, scratch: Path) -> Manifest:
    known, spec = dict(model.formats()), _input_spec(model, options)
    if "onnx" in known and len(model.input_specs(spec)) == 1:
        known["onnx-int8"] = onnx_int8.as_int8(model, known["onnx"], options, spec["dtype"])
    names = options.formats or list(known)[: model.default_format_count]
    for name in (name for name in names if name not in known):
        raise UsageError(f"This kind of model has no format {name}.", fix=choices(name, known))
    example, *probes = (
        model.random_batch(spec, size) for size in (_TRACED_BATCH, *CHECKED_BATCHES)
    )
    original = model.predict_arrays
    with _blamed(
        UsageError,
        f"The model cannot take a batch of {spec['dtype']} examples of shape "
        f"{list(example.shape[1:])}.",
        "Set input_shape= to one example's shape, without the batch, and input_dtype= to its type.",
    ):
        expected = [original(probe) for probe in probes]
    if any(each.dtype.kind == "f" and numpy.isnan(each).any() for each in expected[-1]):
        raise Error(
            "The model's outputs are not numbers.", fix="Check whether its training diverged."
        )
    in_use = user_code.in_use()
    classes = class_names.from_model(model.record, model.origin, scratch, options.classes)

    formats = {}
    entries: dict[str, checkpoint_manifest.File] = {}
    for name in names:
        kind, folder = known[name], scratch / "written" / name
        folder.mkdir(parents=True)
        others = "Choose another of the formats, or change the part of the model named above."
        with _blamed(Error, f"The model cannot be exported as {name}.", others):
            kind.write(example, folder)
        files = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
        published = commit_protocol.publish(target, files)
        commit_protocol.fetch_verified(target, published, scratch / "published")
        with _blamed(Error, f"The {name} export does not run once it is reloaded.", others):
            reloaded = kind.read(target.local_path("") or scratch / "published")
            actual = [reloaded(probe) for probe in probes]
        worst = max(
            _compare(name, kind.tolerance, *case)
            for case in zip(CHECKED_BATCHES, expected, actual, strict=True)
        )
        if kind.assess is None:
            logger.info(
                f"Exported {name}: reloaded, it differs from the model by at most {worst:.1e}"
            )
        entries |= published
        formats[name] = ExportedFormat(
            files=sorted(published),
            parity={"batch_sizes": list(CHECKED_BATCHES), "max_abs_difference": worst},
            latency_ms=_latency(reloaded, probes[0]),
            quality=kind.assess(reloaded) if kind.assess else {},
        )

    if code := _code_to_load(in_use, formats.keys(), model.origin.manifest):
        (scratch / "code").write_bytes(code)
        entries |= commit_protocol.publish(target, {checkpoint_manifest.CODE: scratch / "code"})
    outputs, stored = expected[-1], model.origin.manifest
    if checkpoint_manifest.TRAINED_ON in stored.files:
        entries |= commit_protocol.publish(
            target, model.origin.fetch([checkpoint_manifest.TRAINED_ON], scratch)
        )
    details = Details(
        created=checkpoint_manifest.now(),
        formats=formats,
        inputs=model.input_specs(spec),
        outputs=[
            {"name": name, "dtype": str(output.dtype), "shape": ["batch", *output.shape[1:]]}
            for name, output in zip(output_names(len(outputs)), outputs, strict=True)
        ],
        classes=classes,
        model=replace(model.record, input=spec, classes=classes),
        source=Source(
            uri=model.origin.store.uri,
            digest=stored.digest,
            weights=model.weights,
            sha256=checkpoint_manifest.results(stored),
            latency_ms=_latency(original, probes[0]),
        ),
        provenance=_without_secrets(stored.details.provenance),
        versions=provenance.versions(p for name in formats for p in EXPORT_FORMATS[name]),
    )
    manifest = Manifest("export", entries, details)
    commit_protocol.commit(target, manifest)
    return manifest


def _code_to_load(in_use: list[bytes], formats: Set[str], source: Manifest) -> bytes | None:
    """Return what the export needs of the bundles that the model was built from."""
    if formats.isdisjoint(checkpoint_manifest.LOADABLE) and (
        own := source.files.get(checkpoint_manifest.CODE)
    ):
        # Its files run without code, and we rebuild the model from its checkpoint, which has this.
        in_use = [code for code in in_use if hashlib.sha256(code).hexdigest() != own.sha256]
    if len(in_use) < 2:
        return next(iter(in_use), None)
    return bundle.archive_of({k: v for code in in_use for k, v in bundle.read(code).items()})


def _without_secrets(made: Provenance) -> Provenance:
    """Release 0.1.0 recorded any argument, and an export travels further than its checkpoint."""
    cleaned = secret_tree.redacted({"work": made.work, "params": made.params})
    return replace(made, work=cleaned["work"], params=cleaned["params"])


def _latency(predict: Predict, example: Array) -> float:
    """The median for one example. The comparison has warmed it up."""
    times: list[float] = []
    while len(times) < _TIMED_CALLS and sum(times) < _TIMED_SECONDS:
        began = time.perf_counter()
        predict(example)
        times.append(time.perf_counter() - began)
    return round(1000 * statistics.median(times), 4)


def _input_spec(model: LoadedModel, options: ExportOptions) -> dict[str, Any]:
    spec = dict(model.record.input or {"dtype": "float32"})
    if options.input_shape is not None:
        spec["shape"] = ["batch", *options.input_shape]
    if options.input_dtype:
        spec["dtype"] = options.input_dtype
    if "shape" not in spec:
        raise UsageError(
            "The checkpoint does not record what its model takes.",
            fix="Pass one example's shape, such as input_shape=[3, 224, 224].",
        )
    return spec


def _compare(
    name: str, tolerance: float, size: int, expected: list[Array], actual: list[Array]
) -> float:
    def mismatch(how: str) -> Error:
        return Error(
            f"The {name} export differs from the model at batch size {size}: {how}. "
            "It was not committed.",
            fix="Look for randomness, or Python state that is not in the state dict.",
        )

    wanted, got = ([list(tensor.shape) for tensor in side] for side in (expected, actual))
    if not wanted or wanted != got:
        raise mismatch(f"its outputs have the shapes {got}, and the model's {wanted}")
    worst = 0.0
    for want, have in zip(expected, actual, strict=True):
        if want.size == 0:
            continue
        if want.dtype.kind != "f":
            gap, allowed = float((want != have).any()), 0.0
        else:
            # Equal infinities are a match, as in a masked logit.
            differs = want != have
            gap = float(abs(want[differs].astype(float) - have[differs]).max(initial=0))
            scale = float(abs(numpy.nan_to_num(want.astype(float), posinf=0, neginf=0)).max())
            allowed = max(tolerance, 4 * float(numpy.finfo(want.dtype).eps)) * scale
        if math.isnan(gap) or gap > allowed:
            raise mismatch(f"by {gap:.3g}, where {allowed:.3g} is allowed")
        worst = max(worst, gap)
    return worst


@contextlib.contextmanager
def _blamed(kind: type[Error], message: str, fix: str) -> Iterator[None]:
    """Exporters raise anything, wrapped in pages of advice. The innermost error is the cause."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        evidence = "\n".join(f"{type(cause).__name__}: {cause}".splitlines()[:25])
        raise kind(message, fix=fix, evidence=evidence) from error
