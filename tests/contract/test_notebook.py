"""What a notebook's definitions give in the kernel, they give in the module that is shipped."""

import contextlib
import linecache
import subprocess
import sys
import textwrap
import types

import numpy
import pytest
import torch

from helpers import write
from kfp_trainjob.components._dsl.bundle import bundle_functions
from kfp_trainjob.contract import bundle
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.slicing import notebook
from messages import refused


@pytest.fixture
def ship(tmp_path, monkeypatch):
    """Runs cells as IPython does, and returns what `work()` gives there and in another Python."""
    module = types.ModuleType("cells")
    monkeypatch.setitem(sys.modules, "cells", module)
    monkeypatch.chdir(tmp_path)

    def ship(cells):
        module._ih = list(map(textwrap.dedent, cells))
        for number, cell in enumerate(module._ih):
            name = f"<cell {number}>"
            monkeypatch.setitem(linecache.cache, name, (0, None, cell.splitlines(True), name))
            with contextlib.suppress(ZeroDivisionError):
                exec(compile(cell, name, "exec"), vars(module))
        files = bundle_functions.collect({"function": module.work}, ["function"])
        bundle.unpack(bundle.pack(files), tmp_path / "job")
        command = [sys.executable, "-S", "-c", "import notebook; print(notebook.work())"]
        return str(module.work()), subprocess.check_output(command, cwd="job", text=True).strip()

    return ship


CONFIG = "from dataclasses import dataclass\n@dataclass\nclass Config:\n    size: int = {}"
RATE = "RATE = 0.5"
CELLS = {
    "constants and imports": [
        "import math as m, xml.sax.saxutils\nfrom math import floor\nmax = 4",
        "def root(): return floor(m.sqrt(max))",
        "def work(): return root(), xml.sax.saxutils.escape('<')",
    ],
    "a base, a decorator and a default come first": [
        """
        def times(n, f): return lambda self: n * f(self)
        def twice(f): return times(2, f)
        class Zbase:
            def size(self): return 1
        class Net(Zbase):
            @twice
            def size(self): return super().size() + 1
            @property
            def name(self): return "a"
            @name.setter
            def name(self, value): pass
        Model = Net
        def work(model=Model()): return model.size(), model.name, Zbase().size()
        """
    ],
    "a redefined class": [
        "class Net:\n    def size(self): return 1",
        "def work(): return Net().size()",
        "class Net:\n    def size(self): return 2",
        "1 / 0\nclass Net:\n    def size(self): return 3",
    ],
    "a redefined class without methods": [
        CONFIG.format(1),
        CONFIG.format(2),
        "1 / 0\n" + CONFIG.format(3),
        "def work(): return Config()",
    ],
    "a changed class attribute": [
        "class Config:\n    rate = 0.1",
        "Config.rate = 0.5\ndef work(): return Config.rate",
    ],
    "values that are no literals": [
        "import math, pathlib\nclass Net: pass\nbest, root = math.inf, pathlib.Path('/data')",
        "table = {'net': Net, 'steps': range(3), 'more': (math.floor, [-best])}",
        "def work(): return best, root, table['net'].__name__, table['steps'], table['more']",
    ],
    "a cell that was run again": [
        RATE,
        "def same(n): return n\nclass Config:\n  RATE = RATE\n  b = RATE * 2\n  c = same(RATE)",
        "def work(n=RATE, config: Config = None): return n, Config.b, Config.c",
        RATE,
    ],
    "generated classes and wrapped functions": [
        """
        from __future__ import annotations
        import enum, functools
        from typing import NamedTuple, Optional
        class Mode(enum.Enum):
            FAST = 1
        class Pair(NamedTuple):
            a: Optional[Pair] = None
            b: int = 2
        @functools.cache
        def pair(): return Pair()
        half = lambda n: n / 2
        def work(): return Mode.FAST, pair(), half(1)
        """
    ],
}


@pytest.mark.parametrize("cells", CELLS.values(), ids=CELLS)
def test_the_module_gives_what_the_kernel_gives(cells, ship):
    in_kernel, in_job = ship(cells)
    assert in_job == in_kernel


def test_a_module_beside_the_notebook_is_shipped(ship, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write(tmp_path, "beside.py", "def one(): return 1").parent)
    assert ship(["from beside import one\ndef work(): return one()"]) == ("1", "1")
    del sys.modules["beside"]


@pytest.mark.parametrize(
    ("cell", "fact"),
    [
        ("Net = object()", "object"),
        ("class Net:\n    def f(self): pass\ndef f(self): return 1\nNet.f = f", "Net.f"),
        ("class Old: pass\nNet = Old\nclass Old: size = 2", "Old"),
        ("def make(n):\n  class Net:\n    def f(self): return n\n  return Net\nNet = make(1)", "n"),
    ],
)
def test_what_would_differ_in_the_job_is_refused(cell, fact, ship):
    with refused(UsageError, "Net", fact):
        ship([cell, "def work(): return Net"])


@pytest.mark.parametrize(
    "definition",
    [
        "def Net(rate=RATE): pass",
        "def Net(*, rate=RATE * 2): pass",
        "Net = lambda rate=RATE: rate",
        "def get(): return RATE\ndef Net(rate=get()): pass",
        "class Net:\n  def f(self, rate=RATE): pass",
        "class Net:\n  RATE = RATE",
        "import dataclasses as d\n@d.dataclass\nclass Net:\n  rate: float = RATE",
        "import dataclasses as d\n@d.dataclass\nclass Net:\n  rate: float = d.field(default=RATE)",
        "def scaled(n): return lambda f: f\n@scaled(RATE)\ndef Net(): pass",
        "class Net(Base): pass",
        "def Net(rate=table['rate']): pass",
    ],
)
def test_a_definition_that_holds_an_older_value_is_refused_until_it_is_run_again(definition, ship):
    before = "RATE = 0.5\ntable = {'rate': 0.5}\nclass Base: pass"
    after = "RATE = 0.01\ntable['rate'] = 0.01\nclass Base: size = 2\ndef work(): return bool(Net)"
    with refused(UsageError, "Net", "again"):
        ship([before, definition, after])
    assert ship([before, definition, after, definition]) == ("True", "True")


def test_a_question_about_the_hardware_is_asked_again_in_the_job(ship, tmp_path, monkeypatch):
    probe = "import sys\ndef is_available(): return bool(sys.flags.no_site)"
    monkeypatch.syspath_prepend(write(tmp_path, "accelerator.py", probe).parent)
    cell = "import accelerator\ndevice = 'cuda' if accelerator.is_available() else 'cpu'"
    assert ship([cell, "def work(): return device"]) == ("cpu", "cuda")
    del sys.modules["accelerator"]


def test_the_small_values_of_torch_and_numpy_keep_their_types():
    values = [torch.bfloat16, torch.device("cuda", 1), numpy.float32(0.1), numpy.int64(2**62 + 1)]
    written = {}
    exec(notebook.module_source([uses_values], {"values": values}), written)
    assert repr(written["uses_values"]()) == repr(values)


def uses_values():
    return values  # noqa: F821
