"""Checks of each step's arguments as a whole."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from kfp_trainjob.components.config import job_options, resources, search_space, validators
from kfp_trainjob.components.config.validators import LATER
from kfp_trainjob.contract import env, metric_direction, params, uris
from kfp_trainjob.contract.catalog import RECIPES, TASKS, BuiltinRecipe
from kfp_trainjob.contract.errors import UsageError, choices
from kfp_trainjob.contract.export_formats import EXPORT_FORMATS, INPUT_DTYPES
from kfp_trainjob.contract.secrets import secret_guard
from kfp_trainjob.contract.util import kfp_macros
from kfp_trainjob.launcher import frameworks

Arguments = dict[str, Any]
Check = Callable[[Any, str], Any]

MAX_NODES = 10_000
MAX_INPUT_VALUES = 2**28
_positive = partial(validators.whole, least=1)
_natural = partial(validators.whole, least=0)
_packages = partial(validators.each, check=validators.requirement)


@validators.when_known
def _recipe(value: Any, name: str) -> str:
    if ":" in validators.text(value, name):
        return str(validators.target(value, name))
    if value.lower().replace("_", "-") not in RECIPES:
        raise UsageError(
            f"There is no recipe {value!r}.",
            fix=f'{choices(value, RECIPES)} Name your own as "module:function".',
        )
    return str(value.lower().replace("_", "-"))


@validators.when_known
def _formats(value: Any, name: str) -> list[str]:
    names = value.split(",") if isinstance(value, str) else validators.sequence(value, name)
    if not names:
        raise UsageError("formats is empty.", fix=choices("", EXPORT_FORMATS))
    return list(dict.fromkeys(validators.one_of(n, "export format", EXPORT_FORMATS) for n in names))


@validators.when_known
def _shape(value: Any, name: str) -> list[int]:
    sizes = [_positive(size, f"A size in {name}") for size in validators.sequence(value, name)]
    if math.prod(size for size in sizes if size is not LATER) > MAX_INPUT_VALUES:
        raise validators.wrong(name, value, f"One example may have {MAX_INPUT_VALUES:,} values.")
    return sizes


@validators.when_known
def _alias(value: Any, name: str) -> str:
    return uris.alias_name(re.sub(r"(?i)^alias://", "", validators.text(value, name)))


@validators.when_known
def _number(value: Any, name: str) -> float:
    if type(value) not in (int, float):
        raise validators.wrong(name, value, "Give a number.")
    return float(value)


@validators.when_known
def _scores(value: Any, name: str) -> dict[str, float]:
    """KFP cannot carry NaN, so a step of the user's may send it as text or as None."""
    checked = {}
    for key, score in (value if isinstance(value, Mapping) else {"score": value}).items():
        if score is None or str(score).lower().lstrip("+-") in ("nan", "inf", "infinity"):
            score = float("nan" if score is None else score)
        checked[key] = _number(score, f"{name}[{key!r}]" if isinstance(value, Mapping) else name)
    return checked


@validators.when_known
def _output(value: Any, name: str) -> int | str:
    if type(value) not in (int, str):
        raise validators.wrong(name, value, "Give an index or a key.")
    return value if isinstance(value, int) else str(value)


@validators.when_known
def _space(value: Any, name: str) -> Any:
    return search_space.check(validators.table(value, name))


_FROM_CHECKPOINT: dict[str, Check] = {
    "checkpoint": validators.text,
    "model": validators.target,
    "model_args": validators.table,
    "load": validators.target,
    "any_framework": validators.switch,
    "model_in_step_code": lambda value, _: bool(value),
    "weights": validators.text,
    "classes": partial(validators.each, check=validators.word),
    "packages": _packages,
    "env": validators.environment,
    "trained_env": partial(validators.each, check=validators.environment),
    "has_secret_env": validators.switch,
}
_ARGUMENTS: dict[str, dict[str, Check]] = {
    "train": {
        "command": validators.words,
        "script": validators.text,
        "function": validators.target,
        "recipe": _recipe,
        "manifest": validators.text,
        "trial": validators.text,
        "own_launcher": validators.switch,
        "discard": partial(validators.each, check=validators.text),
        "framework": partial(validators.one_of, known=frameworks.OF_RUNTIMES),
        "min_nodes": partial(validators.whole, least=0, most=MAX_NODES),
        "parameter_servers": partial(validators.whole, least=0, most=MAX_NODES),
        "ray_cluster": validators.object_name,
        "args": validators.words,
        "params": validators.table,
        "model": validators.target,
        "model_args": validators.table,
        "packages": _packages,
        "image": validators.public_text,
        "env": validators.environment,
        "warm_start": validators.public_text,
        "initializers": job_options.initializers,
        "num_nodes": partial(validators.whole, least=1, most=MAX_NODES),
        "procs_per_node": _positive,
        "resources_per_node": resources.check,
        **job_options.CHECKS,
    },
    "evaluate": {
        **_FROM_CHECKPOINT,
        "data": validators.target,
        "data_args": validators.table,
        "metrics": validators.target,
        "score": validators.text,
        "task": partial(validators.one_of, known=TASKS),
        "output": _output,
        "probabilities": validators.switch,
        "batch_size": _positive,
    },
    "export": {
        **_FROM_CHECKPOINT,
        "formats": _formats,
        "data": validators.target,
        "data_args": validators.table,
        "input_shape": _shape,
        "input_dtype": partial(validators.one_of, known=INPUT_DTYPES),
    },
    "promote": {
        "model": validators.text,
        "scores": _scores,
        "alias": _alias,
        **dict.fromkeys(["metric", "scored_on"], validators.text),
        **dict.fromkeys(["at_least", "at_most"], _number),
        **dict.fromkeys(["higher_is_better", "beat_current", "fail_if_refused"], validators.switch),
    },
    "fingerprint": {
        "alias": _alias,
        "data": partial(validators.each, check=validators.public_text),
        "code": validators.text,
        "settings": validators.table,
        **dict.fromkeys(["force", "warm_start"], validators.switch),
    },
    "trials": {
        "space": _space,
        **dict.fromkeys(["trials", "seed"], _natural),
        "higher_is_better": validators.switch,
    },
    "choose": {"higher_is_better": validators.switch},
    "conclude": {
        "alias": _alias,
        "keep": _positive,
        "promoted": validators.switch,
        **dict.fromkeys(["fingerprint", "model", "reason"], validators.text),
    },
}
STEPS = tuple(_ARGUMENTS)


def check_values(given: Mapping[str, Any]) -> None:
    """Refuse what no step may be given: too much, or a secret. Scores go to no job."""
    params.check_size({name: value for name, value in given.items() if name != "scores"})
    secret_guard.check(given)


def check(step: str, given: Mapping[str, Any]) -> Arguments:
    """The arguments in their usual forms. None and empty text mean "not given"."""
    known = _ARGUMENTS[step]
    check_values(validators.table(given, step))
    arguments = {
        name: known[name](value, name)
        for name, value in validators.table(given, step, known).items()
        if value is not None and value != ""
    }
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
    return metric_direction.settle(metric, given, has_at_least=low, has_at_most=high)


def _check_tokens(value: Any, name: str) -> None:
    """A near miss would become a folder's name, and the model saved there would be lost."""
    kfp_macros.refuse_in_path(value, name)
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
            checked[key] = validators.one_of(value, key, spec.among)
        elif isinstance(spec.default, str):
            validators.public_text(value, key)
        elif isinstance(spec.default, bool):
            validators.switch(value, key)
        elif isinstance(spec.default, int):
            checked[key] = validators.whole(value, key, int(spec.minimum or 0), spec.maximum)
        elif type(value) not in (int, float) or value < spec.minimum:
            raise validators.wrong(key, value, f"Give a number, {spec.minimum} or more.")
    return checked
