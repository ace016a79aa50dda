"""Writes docs/options.md from the command's parser and the built-in pipelines: `make docs`."""

import argparse
import importlib
import inspect
import json
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path

from kfp_trainjob import pipelines
from kfp_trainjob.client.cli.options import parser

PAGE = Path(__file__).resolve().parents[1] / "docs" / "options.md"
_HEAD = """# Options and parameters

`make docs` writes this page from the code. [The command](command.md) says what each one is for.
Every command also takes `--site FILE`, `-q`, `-v`, `--debug` and `--help`.
"""


def commands(group: argparse.ArgumentParser) -> Iterator[argparse.ArgumentParser]:
    nested = [each for each in group._actions if isinstance(each, argparse._SubParsersAction)]
    for each in nested[0].choices.values() if nested else ():
        yield from commands(each)
    if not nested:
        yield group


def built_in() -> dict[str, object]:
    names = [module.name for module in pkgutil.iter_modules(pipelines.__path__)]
    return {n: getattr(importlib.import_module(f"{pipelines.__name__}.{n}"), n) for n in names}


def table(columns: list[str], rows: list[list[str]]) -> str:
    lines = [
        [cell.replace("|", r"\|") for cell in row]
        for row in (columns, ["---"] * len(columns), *rows)
    ]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _command(command: argparse.ArgumentParser) -> str:
    rows = []
    for each in command._actions:
        value = "|".join(each.choices or []) or each.metavar or each.dest.upper()
        written = ", ".join(each.option_strings) + f" {value}" * (each.nargs != 0)
        if each.dest not in ("help", "debug", "log_level", "site"):
            rows.append([f"`{written.strip()}`", each.help + " (required)" * _is_needed(each)])
    summary = f"{command.description[0].upper()}{command.description[1:]}."
    title = command.prog.removeprefix("kfp-trainjob ")
    return f"## {title}\n\n{summary}\n\n{table(['Argument', 'Meaning'], rows)}"


def _is_needed(action: argparse.Action) -> bool:
    return bool(action.option_strings) and action.required


def _pipeline(name: str, pipeline: object) -> str:
    text = inspect.getdoc(pipeline.pipeline_func)
    meanings = dict(re.findall(r"(?m)^    (\w+): (.*)", text))
    rows = [
        [f"`{key}`", f"`{json.dumps(each.default)}`", meanings[key]]
        for key, each in inspect.signature(pipeline.pipeline_func).parameters.items()
    ]
    outputs = ", ".join(f"`{key}`" for key in pipeline.component_spec.outputs)
    summary = f"{text.splitlines()[0]} Its outputs: {outputs}."
    listed = table(["Parameter", "Default", "Meaning"], rows)
    return f"## The pipeline {name}\n\n{summary}\n\n{listed}"


def page() -> str:
    parts = [*map(_command, commands(parser())), *(_pipeline(*e) for e in built_in().items())]
    return "\n".join([_HEAD, *parts])


if __name__ == "__main__":
    PAGE.write_text(page())
