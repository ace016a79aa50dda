"""Finds the user's functions and classes by name: `module:name`."""

import contextlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from kfp_trainjob.contract import bundle, records, slicing
from kfp_trainjob.contract.errors import UsageError, choices
from kfp_trainjob.storage.checkpoints import Committed
from kfp_trainjob.trainer.scratch import cached


def resolve(target: str) -> Any:
    module_name, _, name = target.partition(":")
    try:
        found: Any = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"Cannot import {target!r}: there is no module {error.name!r}.",
            fix="Put it in code=, or name its package in packages=.",
        ) from error
    for part in name.split("."):
        if not hasattr(found, part):
            own = [
                key
                for key, value in vars(found).items()
                if getattr(value, "__module__", None) == module_name
            ]
            raise UsageError(f"{module_name!r} has no {part!r}.", fix=choices(part, own))
        found = getattr(found, part)
    return found


def call(target: str, params: Mapping[str, Any], argument: str = "params") -> Any:
    """Calls `target(**params)`. `argument` is what the pipeline calls those values."""
    function = resolve(target)
    try:
        inspect.signature(function).bind(**params)
    except TypeError as error:
        fix = f"Make {argument}= match its arguments."
        if argument == "model_args":
            fix += " To keep this training, give evaluate or export its URI, model and model_args."
        raise UsageError(f"Cannot call {target}: {error}.", fix=fix) from error
    except ValueError:
        pass  # Some callables have no signature to check.
    return function(**params)


def make_data(target: str, params: Mapping[str, Any], *, is_seeded: bool) -> Any:
    """Call a step's data function. `is_seeded` says that a recipe has just set its seed."""
    if not is_seeded and "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)
    return call(target, params, "data_args")


@contextlib.contextmanager
def of_checkpoint(
    source: Committed,
    scratch: Path,
    target: str,
    own_code: bytes | None,
    options: Mapping[str, Any],
) -> Iterator[bytes | None]:
    """Its code, and ahead of that the step's own. Yields the bundle that defines `target`."""
    code = None
    if records.CODE in source.manifest.files:
        code = source.fetch([records.CODE], scratch)[records.CODE].read_bytes()
    script = source.manifest.details["provenance"]["work"].get("script", "")
    targets = [target, *(options.get(name) or "" for name in ("data", "metrics"))]
    with importable(code, script, targets), importable(own_code):
        yield own_code or code


@contextlib.contextmanager
def importable(code: bytes | None, script: str = "", targets: Sequence[str] = ()) -> Iterator[None]:
    """Puts a bundle's modules ahead of any others with their names, and then back.

    `script` is the file that the job ran. If it has no `__main__` guard, importing it would
    train again, so it is cut down to what `targets` need.
    """
    if code is None:
        yield
        return
    files = bundle.read(code)
    home = Path(script).parent
    names = [
        name.partition(".")[0]
        for module, _, name in (target.partition(":") for target in targets)
        if script in (str(home / f"{module}.py"), module.replace(".", "/") + ".py")
    ]
    if names and script in files:
        source = importlib.util.decode_source(files[script])
        if not slicing.has_main_guard(source):
            files[script] = slicing.cut(source, names).source.encode()
            code = bundle.pack(files)
    root = cached(f"code/{bundle.digest(code)[-20:]}", lambda folder: bundle.unpack(code, folder))
    folders = list(dict.fromkeys([root / home, root]))
    provided = {
        path.stem
        for folder in folders
        for path in folder.iterdir()
        if path.suffix == ".py" or (path.is_dir() and any(path.glob("*.py")))
    } - set(sys.stdlib_module_names)

    def take_out() -> dict[str, Any]:
        names = [key for key in sys.modules if key.partition(".")[0] in provided]
        return {key: sys.modules.pop(key) for key in names}

    shadowed = take_out()
    sys.path[:0] = map(str, folders)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for folder in folders:
            sys.path.remove(str(folder))
        take_out()
        sys.modules.update(shadowed)
