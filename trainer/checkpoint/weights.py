"""Writes a model's weights, and finds them again among whatever a script saved."""

import argparse
import base64
import json
import pathlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from kfp_trainjob.contract import checkpoint_manifest
from kfp_trainjob.contract.errors import UsageError, choices
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.trainer.checkpoint import weight_checks
from kfp_trainjob.trainer.checkpoint.tensors import safetensors_buffer, shards, state_codec
from kfp_trainjob.trainer.checkpoint.tensors.reader import Reader

State = dict[str, Any]  # Tensors, and the extra state of modules.

FILE = "model.safetensors"
SHARD_BYTES = 5 * 10**9
_INDEX = ".safetensors.index.json"
_SHARD = re.compile(r"(?i)-\d{5}-of-\d{5}\.safetensors$")
_ALSO_FOR_OTHER_DATA = (".pkl", ".bin")
# A module's `get_extra_state` may give any value. safetensors takes it as JSON in its metadata.
_EXTRA_KEY, _EXTRA_METADATA = "_extra_state", "kfp_trainjob_extra_state"
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")


def save(model: nn.Module | State, folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
    """One file, or shards with an index in the layout that Hugging Face reads."""
    state = model.state_dict() if isinstance(model, nn.Module) else model
    extra = {name: value for name, value in state.items() if not isinstance(value, Tensor)}
    state = {name: value for name, value in state.items() if name not in extra}
    metadata = {_EXTRA_METADATA: _encode_extra(extra)} if extra else {}
    groups: list[list[str]] = [[]]
    filled = 0
    for name, tensor in state.items():
        if groups[-1] and filled + tensor.nbytes > shard_bytes:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += tensor.nbytes
    total = len(groups)
    names = [f"model-{i + 1:05}-of-{total:05}.safetensors" for i in range(total)]
    for name, keys in zip(names if total > 1 else [FILE], groups, strict=True):
        part = safetensors_buffer.SafetensorsBuffer({key: state[key] for key in keys}, metadata)
        for key, slot in part.slots.items():
            slot.copy_(state[key].detach())
        (folder / name).write_bytes(part.content)
    if total > 1:
        index = {key: name for name, keys in zip(names, groups, strict=True) for key in keys}
        (folder / f"model{_INDEX}").write_text(json.dumps({"metadata": {}, "weight_map": index}))


@dataclass(frozen=True)
class _Candidate:
    name: str  # `file`, or `file:key` for a state dict inside another dict.
    state: State
    problems: list[str]


@dataclass
class _Search:
    model: nn.Module
    source: Committed
    scratch: Path
    choice: str
    best: _Candidate | None = None  # Only the best is kept: each may be as large as the model.
    fitting: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    may_have_missed: bool = False

    def read(self, files: Sequence[str]) -> None:
        for file in files:
            try:
                content = _read(self.source, file, self.scratch)
            except _Unreadable as why:
                self.unreadable.append(f"{file} cannot be read as weights: {why}")
                self.may_have_missed |= not file.lower().endswith(_ALSO_FOR_OTHER_DATA)
                continue
            for name, state in _states(content, file):
                if self.choice in ("", file, name):
                    self._consider(_fit(self.model, name, state))

    def _consider(self, candidate: _Candidate) -> None:
        if not candidate.problems:
            self.fitting.append(candidate.name)
        if self.best is None or len(candidate.problems) < len(self.best.problems):
            self.best = candidate


def load(model: nn.Module, source: Committed, scratch: Path, choice: str = "") -> str:
    """Loads the one saved state that fits `model` exactly, and returns its name."""
    uri, stored = source.store.uri, source.manifest.files
    files, others = (
        [
            name
            for name in names
            if checkpoint_manifest.may_hold_weights(name) and not _SHARD.search(name)
        ]
        for names in checkpoint_manifest.by_folder(source.manifest)
    )
    if resume := source.manifest.details.resume:  # Its models go by their keys.
        files = resume.modules
        if choice and choice not in files:
            raise UsageError(f"{uri} has no model {choice!r}.", fix=choices(choice, files))
        files = [choice or "model"] if choice or "model" in files else files
    elif choice:
        files = [name for name in stored if choice == name or choice.startswith(f"{name}:")]
        if not files:
            own = [name for name in stored if name != checkpoint_manifest.CODE]
            raise UsageError(f"{uri} has no file {choice!r}.", fix=choices(choice, own))

    search = _Search(model, source, scratch, choice)
    search.read(files)
    # The working folder may hold the base model that the job downloaded, so it counts only if
    # nothing in the output folder can be the result.
    if search.best is None and not choice and not search.may_have_missed:
        search.read(others)
    best, fitting, unreadable = search.best, search.fitting, search.unreadable
    if others and not fitting and not choice:
        unreadable.append(f"weights= can name these of the working folder: {', '.join(others[:9])}")
    if len(fitting) > 1:
        raise UsageError(
            f"Several saved states in {uri} could be the model: {', '.join(fitting)}.",
            fix=f'Say which, such as weights="{fitting[-1]}".',
        )
    if best is None:
        raise UsageError(
            f"{uri} holds no weights{f' at {choice}' if choice else ''}. "
            f"Its files: {', '.join(list(stored)[:20]) or 'none'}.",
            fix="Save model.state_dict() in $KFP_TRAINJOB_OUTPUT_DIR as a .pt or .safetensors "
            "file, or name the file with weights=.",
            evidence="\n".join(unreadable),
        )
    if best.problems:
        raise UsageError(
            f"{best.name} does not fit the model {type(model).__name__}.",
            fix="Check model= and model_args=: they must build the model that was trained.",
            evidence="\n".join([*unreadable, *best.problems[:10]]),
        )
    for line in unreadable:
        logger.info(line)
    _check_sound(model, best, uri)
    live = model.state_dict()
    state = {name: shards.cut_like(live[name], value) for name, value in best.state.items()}
    model.load_state_dict(state, strict=True)
    return best.name


def _check_sound(model: nn.Module, saved: _Candidate, uri: str) -> None:
    own = model.state_dict(keep_vars=True)
    for first, second in weight_checks.broken_ties(own, saved.state):
        raise UsageError(
            f"{saved.name} in {uri} has different tensors for {first} and {second}, which the "
            f"model {type(model).__name__} ties, so one would overwrite the other.",
            fix="Check model= and model_args=: they must build the model that was trained.",
        )
    if names := list(weight_checks.not_finite(own, saved.state)):
        raise UsageError(
            f"{saved.name} in {uri} gives the model NaN or infinity in {', '.join(names[:5])}.",
            fix="Use weights from before the training diverged, or train with a lower learning "
            "rate. A mask that needs infinities belongs in a buffer.",
        )


def content_of(source: Committed, file: str, scratch: Path) -> Any:
    """Return all that a file of weights holds, or None if it cannot be read as one."""
    try:
        return _read(source, file, scratch)
    except _Unreadable:
        return None


class _Unreadable(Exception):
    pass


def _read(source: Committed, file: str, scratch: Path) -> Any:
    if source.manifest.details.resume:
        return Reader(source).weights(file)
    path = source.fetch([file], scratch)[file]
    if file.lower().endswith(_INDEX):
        stem = file[: -len(_INDEX)]
        pieces = [name for name in source.manifest.files if _SHARD.sub("", name) == stem != name]
        return {k: v for piece in pieces for k, v in _read(source, piece, scratch).items()}
    try:
        if file.lower().endswith(".safetensors"):
            return load_safetensors(path)
        with torch.serialization.safe_globals(_harmless_types()):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Each reader has its own errors for a file that is not its kind.
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise _Unreadable(
                f"it holds a pickled {refused[1]}, and only tensors and plain values are loaded."
            ) from error
        raise _Unreadable(f"{type(error).__name__}: {str(error).partition('.')[0]}.") from error


def load_safetensors(path: Path) -> State:
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        extra = (file.metadata() or {}).get(_EXTRA_METADATA)
        names = file.keys()
        return {name: file.get_tensor(name) for name in names} | _decode_extra(extra)


def _encode_extra(extra: State) -> str:
    tensors: list[str] = []

    def take(_: str, tensor: Tensor) -> str:
        content = tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes()
        tensors.append(base64.b64encode(content).decode())
        return str(len(tensors) - 1)

    return json.dumps({"state": state_codec.encode(extra, "model", take), "tensors": tensors})


def _decode_extra(text: str | None) -> State:
    stored = json.loads(text) if text else {"state": {"dict": []}}

    def give(node: state_codec.Node) -> Tensor:
        content = base64.b64decode(stored["tensors"][int(node["tensor"])])
        flat = torch.from_numpy(numpy.frombuffer(content, numpy.uint8).copy())
        return flat.view(state_codec.dtype_of(node["dtype"])).reshape(node["shape"])

    return dict(state_codec.decode(stored["state"], give))


def _harmless_types() -> list[Any]:
    """What scripts save beside their weights: their arguments, and scores from numpy."""
    dtypes = [type(numpy.dtype(code)) for code in "?bBhHiIlLefd"]
    rebuilders = [numpy.float64(0).__reduce__()[0], numpy.zeros(0).__reduce__()[0]]
    return [argparse.Namespace, pathlib.PosixPath, numpy.dtype, numpy.ndarray, *dtypes, *rebuilders]


def _states(content: Any, name: str, depth: int = 0) -> Iterator[tuple[str, State]]:
    if depth > 3:
        return
    if isinstance(content, list | tuple):
        content = dict(enumerate(content))
    if not isinstance(content, Mapping):
        return
    tensors = {k: v for k, v in content.items() if isinstance(k, str) and isinstance(v, Tensor)}
    extra = {k: v for k, v in content.items() if str(k).rpartition(".")[2] == _EXTRA_KEY}
    if tensors:
        yield name, tensors | extra
    for key, value in content.items():
        if key not in extra:
            yield from _states(value, f"{name}{'.' if depth else ':'}{key}", depth + 1)


def _fit(model: nn.Module, name: str, saved: State) -> _Candidate:
    own = model.state_dict(keep_vars=True)
    if saved.keys() != own.keys():
        # Both sides are bared, since a model may have a `module` of its own.
        bare = {_WRAPPERS.sub("", key): key for key in own}
        saved = {bare.get(_WRAPPERS.sub("", key), key): value for key, value in saved.items()}
    if "n_averaged" not in own:  # The counter that torch's AveragedModel keeps beside its model.
        saved = {key: value for key, value in saved.items() if key != "n_averaged"}
    # safetensors keeps one name for each set of tied weights.
    memory = {key: weight_checks.memory_of(v) for key, v in own.items() if isinstance(v, Tensor)}
    tied = {memory[key]: value for key, value in saved.items() if key in memory}
    state = {key: tied[place] for key, place in memory.items() if place in tied} | saved
    problems = [f"missing: {key}" for key in own if key not in state]
    for key, value in state.items():
        if key not in own:
            problems.append(f"unexpected: {key}")
        elif key.rpartition(".")[2] == _EXTRA_KEY:
            continue  # Its type and shape are the module's own business.
        elif not nn.parameter.is_lazy(own[key]) and value.shape != own[key].shape:
            problems.append(f"{key} is {list(value.shape)}, the model's {list(own[key].shape)}")
    return _Candidate(name, state, problems)
