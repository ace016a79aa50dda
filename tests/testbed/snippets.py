"""The fenced blocks of the docs, for tests to run as they are written."""

import ast
import os
import re
import shlex
import subprocess
import sys

from testbed import install

ROOT = install.ROOT
PAGES = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"]
PAGES += sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))


def blocks(page):
    """Each one's language and text."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", (ROOT / page).read_text())


def snippet(page, part):
    """The one block that holds `part`. `tests/docs` looks for these calls, so give literals."""
    (text,) = [text for _, text in blocks(page) if part in text]
    return text


def taken_by_tests(source):
    """The blocks that the tests in a module's source take, themselves or through a fixture.

    A call at the top of the module runs nothing, and neither does a test that is always skipped.
    """
    functions = {f.name: f for f in ast.parse(source).body if isinstance(f, ast.FunctionDef)}
    reached = [
        function
        for name, function in functions.items()
        if name.startswith("test_")
        and not any(
            re.match(r"pytest\.mark\.skip\b", ast.unparse(d)) for d in function.decorator_list
        )
    ]
    for function in reached:
        fixtures = (functions.get(argument.arg) for argument in function.args.args)
        reached += [fixture for fixture in fixtures if fixture and fixture not in reached]
    return {
        snippet(*map(ast.literal_eval, node.args))
        for function in reached
        for node in ast.walk(function)
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "snippet"
    }


def shell(text, cwd, *, smaller="", python=sys.executable, instead=None):
    """Returns what it printed. `smaller` is added to each `run`; `instead` replaces addresses."""
    for example, real in (instead or {}).items():
        text = text.replace(example, str(real))
    command = f"{shlex.quote(str(python))} -m kfp_trainjob.client.cli"
    start = f'kfp-trainjob() {{ {command} "$@" $([ "$1" != run ] || echo {smaller}); }}'
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", f"{start}\n{text}"],
        cwd=cwd,
        env={**os.environ, "PATH": f"{install.SERVERS / 'bin'}{os.pathsep}{os.environ['PATH']}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout
