"""Checks of each step's arguments as a whole."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from kfp_trainjob.components import _cluster, _resources, _search, _secrets, _values
from kfp_trainjob.components._values import LATER
from kfp_trainjob.contract import direction, env, macros, params, references, uris
from kfp_trainjob.contract.catalog import (
    EXPORT_FORMATS,
    INPUT_DTYPES,
    RECIPES,
    RUNTIME_FRAMEWORKS,
    TASKS,
    BuiltinRecipe,
)
from kfp_trainjob.contract.errors import UsageError, choices

Arguments = dict[str, Any]
Check = Callable[[Any, str], Any]

MAX_NODES = 10_000
MAX_INPUT_VALUES = 2**28
_positive = partial(_values.whole, least=1)
_natural = partial(_values.whole, least=0)
_packages = partial(_values.each, check=_values.requirement)


@_values.when_known
def _recipe(value: Any, name: str) -> str:
    if ":" in _values.text(value, name):
        return str(_values.target(value, name))
    if value.lower().replace("_", "-") not in RECIPES:
        raise UsageError(
            f"There is no recipe {value!r}.",
            fix=f'{choices(value, RECIPES)} Name your own as "module:function".',
        )
    return str(value.lower().replace("_", "-"))


@_values.when_known
def _formats(value: Any, name: str) -> list[str]:
    names = value.split(",") if isinstance(value, str) else _values.sequence(value, name)
    if not names:
        raise UsageError("formats is empty.", fix=choices("", EXPORT_FORMATS))
    return list(dict.fromkeys(_values.one_of(n, "export format", EXPORT_FORMATS) for n in names))


@_values.when_known
def _shape(value: Any, name: str) -> list[int]:
    sizes = [_positive(size, f"A size in {name}") for size in _values.sequence(value, name)]
    if math.prod(size for size in sizes if size is not LATER) > MAX_INPUT_VALUES:
        raise _values.wrong(name, value, f"One example may have {MAX_INPUT_VALUES:,} values.")
    return sizes


@_values.when_known
def _alias(value: Any, name: str) -> str:
    return uris.alias_name(re.sub(r"(?i)^alias://", "", _values.text(value, name)))


@_values.when_known
def _number(value: Any, name: str) -> float:
    if type(value) not in (int, float):
        raise _values.wrong(name, value, "Give a number.")
    return float(value)


@_values.when_known
def _scores(value: Any, name: str) -> dict[str, float]:
    """KFP cannot carry NaN, so a step of the user's may send it as text or as None."""
    checked = {}
    for key, score in (value if isinstance(value, Mapping) else {"score": value}).items():
        if score is None or str(score).lower().lstrip("+-") in ("nan", "inf", "infinity"):
            score = float("nan" if score is None else score)
        checked[key] = _number(score, f"{name}[{key!r}]" if isinstance(value, Mapping) else name)
    return checked


@_values.when_known
def _output(value: Any, name: str) -> int | str:
    if type(value) not in (int, str):
        raise _values.wrong(name, value, "Give an index or a key.")
    return value if isinstance(value, int) else str(value)


@_values.when_known
def _space(value: Any, name: str) -> Any:
    return _search.check(_values.table(value, name))


_FROM_CHECKPOINT: dict[str, Check] = {
    "checkpoint": _values.text,
    "model": _values.target,
    "model_args": _values.table,
    "load": _values.target,
    "any_framework": _values.switch,
    "model_in_step_code": lambda value, _: bool(value),
    "weights": _values.text,
    "classes": partial(_values.each, check=_values.word),
    "packages": _packages,
    "env": _values.environment,
    "trained_env": partial(_values.each, check=_values.environment),
    "has_secret_env": _values.switch,
}
_ARGUMENTS: dict[str, dict[str, Check]] = {
    "train": {
        "command": _values.words,
        "script": _values.text,
        "function": _values.target,
        "recipe": _recipe,
        "manifest": _values.text,
        "trial": _values.text,
        "own_launcher": _values.switch,
        "discard": partial(_values.each, check=_values.text),
        "framework": partial(_values.one_of, known=RUNTIME_FRAMEWORKS),
        "min_nodes": partial(_values.whole, least=0, most=MAX_NODES),
        "parameter_servers": partial(_values.whole, least=0, most=MAX_NODES),
        "ray_cluster": _values.object_name,
        "args": _values.words,
        "params": _values.table,
        "model": _values.target,
        "model_args": _values.table,
        "packages": _packages,
        "image": _values.public_text,
        "env": _values.environment,
        "warm_start": _values.public_text,
        "initializers": _cluster.initializers,
        "num_nodes": partial(_values.whole, least=1, most=MAX_NODES),
        "procs_per_node": _positive,
        "resources_per_node": _resources.check,
        **_cluster.CHECKS,
    },
    "evaluate": {
        **_FROM_CHECKPOINT,
        "data": _values.target,
        "data_args": _values.table,
        "metrics": _values.target,
        "score": _values.text,
        "task": partial(_values.one_of, known=TASKS),
        "output": _output,
        "probabilities": _values.switch,
        "batch_size": _positive,
    },
    "export": {
        **_FROM_CHECKPOINT,
        "formats": _formats,
        "data": _values.target,
        "data_args": _values.table,
        "input_shape": _shape,
        "input_dtype": partial(_values.one_of, known=INPUT_DTYPES),
    },
    "promote": {
        "model": _values.text,
        "scores": _scores,
        "alias": _alias,
        **dict.fromkeys(["metric", "scored_on"], _values.text),
        **dict.fromkeys(["at_least", "at_most"], _number),
        **dict.fromkeys(["higher_is_better", "beat_current", "fail_if_refused"], _values.switch),
    },
    "fingerprint": {
        "alias": _alias,
        "data": partial(_values.each, check=_values.public_text),
        "code": _values.text,
        "settings": _values.table,
        **dict.fromkeys(["force", "warm_start"], _values.switch),
    },
    "trials": {
        "space": _space,
        **dict.fromkeys(["trials", "seed"], _natural),
        "higher_is_better": _values.switch,
    },
    "choose": {"higher_is_better": _values.switch},
    "conclude": {
        "alias": _alias,
        "keep": _positive,
        "promoted": _values.switch,
        **dict.fromkeys(["fingerprint", "model", "reason"], _values.text),
    },
}
STEPS = tuple(_ARGUMENTS)


def check_values(given: Mapping[str, Any]) -> None:
    """Refuse what no step may be given: too much, or a secret. Scores go to no job."""
    params.check_size({name: value for name, value in given.items() if name != "scores"})
    _secrets.check(given)


def check(step: str, given: Mapping[str, Any]) -> Arguments:
    """The arguments in their usual forms. None and empty text mean "not given"."""
    known = _ARGUMENTS[step]
    check_values(_values.table(given, step))
    arguments = {
        name: known[name](value, name)
        for name, value in _values.table(given, step, known).items()
        if value is not None and value != ""
    }
    if isinstance(variables := arguments.get("env"), dict):
        for name in (name for name in variables if variables[name] is not LATER):
            references.check(name, variables[name])
    if step == "train":
        if (trial := arguments.get("trial")) and arguments.get("params") is not LATER:
            own = {} if trial is LATER else params.decode(trial, "trial")["params"]
            arguments["params"] = {**arguments.get("params", {}), **own}
        _check_work(arguments)
        for name in ("args", "command", "params", "env"):
            params.map_leaves(arguments.get(name), partial(_check_tokens, name=name))
    if step == "promote":
        _check_rule(arguments)
    return arguments


def _check_rule(arguments: Arguments) -> None:
    for name in {"scores", "alias"} - arguments.keys():
        raise UsageError(f"promote was given no {name}.", fix=f"Pass {name}=.")
    low, high = (arguments.get(name) for name in ("at_least", "at_most"))
    if low is None and high is None and not arguments.get("beat_current", True):
        raise UsageError(
            "promote has nothing to hold the score to, and would promote any model.",
            fix="Give at_least=, at_most= or beat_current=True.",
        )
    if isinstance(low, float) and isinstance(high, float) and low > high:
        raise UsageError(f"No score is at least {low} and at most {high}.", fix="Swap them.")
    scores = arguments["scores"]
    metric = arguments.get("metric") or (
        isinstance(scores, dict) and len(scores) == 1 and min(scores)
    )
    settings = [arguments.get(name) for name in ("higher_is_better", "beat_current")]
    if isinstance(metric, str) and not any(
        each is LATER for each in (metric, low, high, *settings)
    ):
        higher_is_better(metric, arguments)


def higher_is_better(metric: str, arguments: Mapping[str, Any]) -> bool:
    """Return the direction of a promotion's metric. A range alone, with no rival, needs none."""
    low, high = (name in arguments for name in ("at_least", "at_most"))
    given = arguments.get("higher_is_better")
    if low and high and not arguments.get("beat_current", True):
        return bool(given)
    return direction.settle(metric, given, has_at_least=low, has_at_most=high)


def _check_tokens(value: Any, name: str) -> None:
    """A near miss would become a folder's name, and the model saved there would be lost."""
    macros.refuse_in_path(value, name)
    rest = value.replace(env.OUTPUT_DIR_TOKEN, "") if isinstance(value, str) else ""
    if found := re.search(r"(?i)\{+ *kfp[-_]trainjob\.\w+ *\}+", rest):
        raise UsageError(
            f"{name} holds {found[0]}, which stands for nothing.",
            fix=f"Write {env.OUTPUT_DIR_TOKEN}. In an f-string, that takes four braces a side.",
        )


def _check_work(arguments: Arguments) -> None:
    work = [
        name
        for name in ("script", "function", "command", "recipe", "manifest")
        if arguments.get(name)
    ]
    if not work:
        raise UsageError(
            "train has nothing to run.", fix="Give code=, command=, recipe= or manifest=."
        )
    if len(work) > 1:
        names = ["an entry in code" if name in ("script", "function") else name for name in work]
        raise UsageError(f"train has both {names[0]} and {names[1]}.", fix="Keep one of them.")
    if "recipe" in work and (arguments.get("model") or arguments.get("model_args")):
        raise UsageError("A recipe builds its own model.", fix="Remove model= and model_args=.")
    if recipe := RECIPES.get(arguments.get("recipe", "")):
        if arguments.get("args"):
            raise UsageError("A built-in recipe takes no args.", fix="Pass params= instead.")
        if arguments.get("params", LATER) is not LATER:
            arguments["params"] = _recipe_params(arguments["recipe"], recipe, arguments["params"])
            if arguments["recipe"] == "images":
                _plain_fashion(arguments)


def _plain_fashion(arguments: Arguments) -> None:
    """With no data and no model named, it is the reference training, which holds nothing out."""
    given = arguments["params"]
    if not any(given.get(name) is LATER or given.get(name) for name in ("data", "arch")):
        own = given.keys() & RECIPES["fashion-mnist"].parameters.keys()
        kept = {name: given[name] for name in own if given[name] is LATER or given[name]}
        arguments.update(recipe="fashion-mnist", params=kept)


def _recipe_params(name: str, recipe: BuiltinRecipe, given: Arguments) -> Arguments:
    checked = dict(given)
    for key in (key for key, each in recipe.parameters.items() if each.is_required):
        if not given.get(key):
            raise UsageError(f"The recipe {name} was given no {key}.", fix="Set that parameter.")
    for key, value in given.items():
        if key not in recipe.parameters:
            raise UsageError(
                f"The recipe {name} has no parameter {key!r}.", fix=choices(key, recipe.parameters)
            )
        spec = recipe.parameters[key]
        if value is None or value is LATER:
            continue
        if spec.among:
            checked[key] = _values.one_of(value, key, spec.among)
        elif isinstance(spec.default, str):
            _values.public_text(value, key)
        elif isinstance(spec.default, bool):
            _values.switch(value, key)
        elif isinstance(spec.default, int):
            checked[key] = _values.whole(value, key, int(spec.minimum or 0), spec.maximum)
        elif type(value) not in (int, float) or value < spec.minimum:
            raise _values.wrong(key, value, f"Give a number, {spec.minimum} or more.")
    return checked
