"""Builds a pipeline from a function, a built-in name, a Python file or compiled YAML."""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import pkgutil
import re
import runpy
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import yaml
from kfp import components, dsl
from kfp.components import BaseComponent

from kfp_trainjob import pipelines
from kfp_trainjob.client.target import PathName, Target
from kfp_trainjob.components._dsl import inner_pipelines, kfp_internals, pipeline_secret_scan
from kfp_trainjob.contract.errors import Error, UsageError, choices
from kfp_trainjob.contract.util import decoding

# What a KFP server accepts.
MAX_YAML_BYTES = 32 * 1024 * 1024
MAX_YAML_DEPTH, MAX_REPEATED_VALUES = 100, 100_000
YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

PipelineSource = Callable[..., object] | PathName

_FORMS = "Give a pipeline function, the name of a built-in pipeline, or a .py or .yaml file."
# KFP keeps the pipeline that it is building in a global, and Python's imports are global too.
_BUILDING = threading.RLock()


def is_compiled(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def load(source: PipelineSource, target: Target) -> BaseComponent:
    """Return the pipeline, whose steps have the target's site unless they name their own."""
    site = target.load_site()
    if not callable(source) and not isinstance(source, str | os.PathLike):
        raise UsageError(f"A {type(source).__name__} is not a pipeline.", fix=_FORMS)
    # Without a given site, a file may still set $KFP_TRAINJOB_SITE before its steps read it.
    with _BUILDING, inner_pipelines.default_site(site if target.site or callable(source) else None):
        return _from_function(source) if callable(source) else _from_name(os.fspath(source))


def _from_function(function: Callable[..., object]) -> BaseComponent:
    if isinstance(function, kfp_internals.GraphComponent):
        pipeline = inner_pipelines.up_to_date(function)
    elif inspect.isfunction(function):
        pipeline = dsl.pipeline(function)
    else:
        raise UsageError(f"A {type(function).__name__} is not a pipeline.", fix=_FORMS)
    pipeline_secret_scan.check(pipeline.pipeline_spec)
    return pipeline


def _from_name(name: str) -> BaseComponent:
    builtin = [module.name for module in pkgutil.iter_modules(pipelines.__path__)]
    if name in builtin:
        # Not imported, since the site is fixed into it and an import would keep the first one.
        return runpy.run_path(str(Path(pipelines.__path__[0], f"{name}.py")))[name]
    source = re.fullmatch(r"(?is)(.+\.py)(?::(\w+))?", name)
    if not source and not is_compiled(name):
        raise UsageError(
            f"There is no built-in pipeline {name!r}.",
            fix=f"{choices(name, builtin)} Or name file.py, file.py:function or file.yaml.",
        )
    path = Path(source[1] if source else name).expanduser()
    if not path.is_file():
        raise UsageError(f"There is no file {path}.", fix="Correct the pipeline's path.")
    if not source:
        return _from_yaml(path)
    pipeline = _choose(_import(path.resolve()), path, source[2])
    pipeline_secret_scan.check(pipeline.pipeline_spec)
    return pipeline


def _import(path: Path) -> ModuleType:
    name = path.stem if path.stem not in sys.modules else f"_pipeline_{path.stem}"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    try:
        with _importing_from(path.parent, module):
            loader.exec_module(module)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename.startswith(str(path.parent))]
        own = [frame for frame in own if "site-packages" not in frame.filename]
        line = next((f.lineno for f in reversed(frames) if f.filename == str(path)), None)
        where = path.name + (f", line {line}" if line else "")
        if isinstance(error, Error):
            raise type(error)(f"{where}: {error.message}", fix=error.fix) from error
        shown = [*traceback.format_list(own), *traceback.format_exception_only(error)]
        raise UsageError(
            f"Cannot load {where}.", fix="Correct the error above.", evidence="".join(shown)
        ) from error
    return module


@contextlib.contextmanager
def _importing_from(folder: Path, module: ModuleType) -> Iterator[None]:
    """Let a pipeline file import the modules beside it, and forget them afterwards.

    Otherwise the next file would get this one's `utils`, or an inner pipeline with this site.
    """
    search_path, known = list(sys.path), set(sys.modules)
    sys.path.insert(0, str(folder))
    sys.modules[module.__name__] = module
    try:
        yield
    finally:
        added = set(sys.path) - set(search_path) | {str(folder)}
        new = sys.modules.keys() - known
        own = {module.__name__} | {name for name in new if _is_source_in(name, added)}
        for name in new:
            if name in own or name.partition(".")[0] in own:
                del sys.modules[name]
        sys.path[:] = search_path


def _is_source_in(name: str, folders: set[str]) -> bool:
    """Say whether a top-level module was found in one of the folders, and is not installed."""
    spec = getattr(sys.modules[name], "__spec__", None)
    if spec is None or "." in name:
        return False
    places = map(Path, spec.submodule_search_locations or [spec.origin or ""])
    homes = {Path(folder).absolute() for folder in folders if not folder.endswith("-packages")}
    return any(place.absolute().parent in homes for place in places)


def _choose(module: ModuleType, path: Path, function: str | None) -> BaseComponent:
    found = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, kfp_internals.GraphComponent)
    }
    if not found:
        raise UsageError(f"{path} has no pipeline.", fix="Decorate a function with @dsl.pipeline.")
    if function:
        if function not in found:
            raise UsageError(f"{path} has no pipeline {function!r}.", fix=choices(function, found))
        return found[function]
    own = {k: v for k, v in found.items() if v.pipeline_func.__module__ == module.__name__} or found
    if len(own) > 1:
        raise UsageError(
            f"{path} has several pipelines: {', '.join(own)}.",
            fix=f"Name one, as in {path}:{list(own)[-1]}.",
        )
    return next(iter(own.values()))


def _from_yaml(path: Path) -> BaseComponent:
    fix = "Give a file that `kfp-trainjob compile` or the KFP compiler wrote."
    if path.stat().st_size > MAX_YAML_BYTES:
        raise UsageError(f"{path} is over the limit of {MAX_YAML_BYTES >> 20} MiB.", fix=fix)
    try:
        text = decoding.decode(path.read_bytes(), path.name, among=decoding.UNICODE)
        if "\nkind: PipelineVersion" in text:
            fix = "Apply it with kubectl, or compile it again without manifests (--manifests)."
            raise ValueError("it holds Kubernetes manifests")
        _check_growth(text)
        pipeline = components.load_component_from_text(text.replace("\r\n", "\n"))
        if not pipeline.pipeline_spec.root.dag.tasks:
            raise ValueError("it has no tasks")
    except Error:
        raise
    except Exception as error:  # kfp raises whatever its parsers do.
        detail = " ".join(str(error).split())[:200]
        raise UsageError(f"{path} is not a compiled pipeline: {detail}.", fix=fix) from error
    pipeline_secret_scan.check_loaded(pipeline.pipeline_spec)
    return pipeline


def _check_growth(text: str) -> None:
    """Count from the parser's events what YAML aliases repeat, before anything is built."""
    total = repeated = 0
    blocks: list[tuple[str | None, int]] = []  # Those that are open: anchor and start.
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, YAML_LOADER):
        if isinstance(event, yaml.CollectionStartEvent):
            sizes.pop(event.anchor, None)
            blocks.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = blocks.pop()
            sizes[anchor] = total - start
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // 256
            total += sizes[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in sizes:
                raise ValueError("an alias in it is unknown, or inside itself")
            total, repeated = total + sizes[event.anchor], repeated + sizes[event.anchor]
        if len(blocks) > MAX_YAML_DEPTH:
            raise ValueError(f"it is nested over the limit of {MAX_YAML_DEPTH} levels")
        if repeated > MAX_REPEATED_VALUES:
            raise ValueError(f"its aliases repeat over the limit of {MAX_REPEATED_VALUES:,} values")
