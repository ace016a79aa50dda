"""Finds a model's weights among whatever a script saved, and loads them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, nn

from kfp_trainjob.contract import checkpoint_manifest
from kfp_trainjob.contract.checkpoint_manifest import may_hold_weights
from kfp_trainjob.contract.errors import UsageError, choices
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.trainer.checkpoint import weight_checks, weight_files
from kfp_trainjob.trainer.checkpoint.tensors import shards
from kfp_trainjob.trainer.checkpoint.weight_files import State
from kfp_trainjob.trainer.internals.torch import uncompiled_key

_ALSO_FOR_OTHER_DATA = (".pkl", ".bin")
_EXTRA_KEY = "_extra_state"  # A state dict holds the result of `get_extra_state` under this name.
_CHECK_MODEL = "Check model= and model_args=: they must build the model that was trained."
_PARALLEL_PREFIX = re.compile(r"^(module\.)+")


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
                content = weight_files.read(self.source, file, self.scratch)
            except weight_files.Unreadable as why:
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
    """Load the one saved state that fits `model` exactly, and return its name."""
    uri, stored = source.store.uri, source.manifest.files
    files, others = (
        [name for name in names if may_hold_weights(name) and not weight_files.SHARD.search(name)]
        for names in checkpoint_manifest.by_folder(source.manifest)
    )
    # A save of a series names its models by their keys.
    if resume := source.manifest.details.resume:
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
            fix=_CHECK_MODEL,
            evidence="\n".join([*unreadable, *best.problems[:10]]),
        )
    for line in unreadable:
        logger.info(line)
    _check_values(model, best, uri)
    live = model.state_dict()
    state = {name: shards.cut_like(live[name], value) for name, value in best.state.items()}
    model.load_state_dict(state, strict=True)
    return best.name


def _check_values(model: nn.Module, saved: _Candidate, uri: str) -> None:
    own = model.state_dict(keep_vars=True)
    if tie := weight_checks.first_broken_tie(own, saved.state):
        raise UsageError(
            f"{saved.name} in {uri} has different tensors for {' and '.join(tie)}, which the "
            f"model {type(model).__name__} ties, so one would overwrite the other.",
            fix=_CHECK_MODEL,
        )
    if names := list(weight_checks.not_finite(own, saved.state)):
        raise UsageError(
            f"{saved.name} in {uri} gives the model NaN or infinity in {', '.join(names[:5])}.",
            fix="Use weights from before the training diverged, or train with a lower learning "
            "rate. A mask that needs infinities belongs in a buffer.",
        )


def _states(content: object, name: str, depth: int = 0) -> Iterator[tuple[str, State]]:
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
        # Unwrap both sides, since a model may have a `module` of its own.
        unwrapped = {_unwrapped_key(key): key for key in own}
        saved = {unwrapped.get(_unwrapped_key(key), key): value for key, value in saved.items()}
    if "n_averaged" not in own:  # The counter that torch's AveragedModel keeps beside its model.
        saved = {key: value for key, value in saved.items() if key != "n_averaged"}
    # safetensors keeps one name for each set of tied weights.
    memory = {key: weight_checks.memory_of(v) for key, v in own.items() if isinstance(v, Tensor)}
    tied = {memory[key]: value for key, value in saved.items() if key in memory}
    state = {key: tied[address] for key, address in memory.items() if address in tied} | saved
    problems = [f"missing: {key}" for key in own if key not in state]
    for key, value in state.items():
        if key not in own:
            problems.append(f"unexpected: {key}")
        elif key.rpartition(".")[2] == _EXTRA_KEY:
            continue  # Its type and shape are the module's own business.
        elif not nn.parameter.is_lazy(own[key]) and value.shape != own[key].shape:
            problems.append(f"{key} is {list(value.shape)}, the model's {list(own[key].shape)}")
    return _Candidate(name, state, problems)


def _unwrapped_key(key: str) -> str:
    return _PARALLEL_PREFIX.sub("", uncompiled_key(key))
