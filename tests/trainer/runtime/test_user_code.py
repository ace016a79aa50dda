"""Stored code sees what it saw in its job, and its data function gives the job's split."""

import contextlib
import os
import random
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch
from sklearn.model_selection import train_test_split

from kfp_trainjob.contract import bundle, checkpoint_manifest, env
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.manifest_details import Details, Provenance
from kfp_trainjob.contract.models.options import ModelOptions
from kfp_trainjob.trainer.runtime import user_code
from messages import refused

HEAD = """
import json, os, random, sys
import numpy, torch
from random import shuffle
from sklearn.model_selection import train_test_split
from torch.utils.data import random_split
def shuffled(rows):
    shuffle(rows)
    return rows
"""
# Each split, and the same one from a generator with the seed 7.
SPLITS = {
    "torch.randperm(20).tolist()": lambda: torch.randperm(20, generator=seven()).tolist(),
    "list(random_split(range(20), [20])[0])": lambda: torch.randperm(
        20, generator=seven()
    ).tolist(),
    "numpy.random.permutation(20).tolist()": lambda: list(
        numpy.random.RandomState(7).permutation(20)
    ),
    "train_test_split(range(20))[1]": lambda: train_test_split(range(20), random_state=7)[1],
    "random.sample(range(20), 9)": lambda: random.Random(7).sample(range(20), 9),
    "shuffled(list(range(20)))": lambda: (r := list(range(20)), random.Random(7).shuffle(r))[0],
}
SEED = "random.seed(7); numpy.random.seed(7); torch.manual_seed(7)"
GUARD = 'if __name__ == "__main__":'


def seven():
    return torch.Generator().manual_seed(7)


@pytest.fixture
def stored(tmp_path):
    @contextlib.contextmanager
    def stored(source, target="fit:data", work=None, params=None, **others):
        files = {"fit": HEAD + textwrap.dedent(source), **others}
        code = tmp_path / "code"
        code.write_bytes(bundle.pack({f"{name}.py": text.encode() for name, text in files.items()}))
        provenance = Provenance(work=work or {"script": "fit.py"}, params=params or {})
        manifest = SimpleNamespace(
            files=[checkpoint_manifest.CODE], details=Details(provenance=provenance)
        )
        checkpoint = SimpleNamespace(
            manifest=manifest, fetch=lambda *_: {checkpoint_manifest.CODE: code}
        )
        with user_code.of_checkpoint(checkpoint, tmp_path, "", None, ModelOptions(data=target)):
            yield lambda: user_code.make_data(target, {}, is_seeded=False)

    return stored


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(
    "layout",
    [
        "{seed}\ndef data(): return {split}\n{guard}\n    data()",
        "{seed}\ndef data(): return {split}\ndata().fit()",
        "def data():\n    {seed}\n    return {split}",
        "{seed}\nrows = {split}\ndef data(): return rows\nrows.copy().fit()",
    ],
    ids=["guarded", "unguarded", "seeded inside", "at the top"],
)
def test_a_seeded_split_is_the_jobs_at_each_call(split, layout, stored):
    with stored(layout.format(seed=SEED, split=split, guard=GUARD)) as data:
        for _ in range(2):
            assert data() == SPLITS[split]()
            torch.rand(1), numpy.random.rand(), random.random()


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(
    "layout",
    [
        "def data(): return {split}\ndef main():\n    {seed}\n    data()\n{guard}\n    main()",
        "{seed}\ndef data(): return {split}\n{guard}\n    {draw}\n    data()",
        "{seed}\ndef data(): return {split}\n{guard}\n    {seed}\n    data()",
    ],
    ids=["seeded in main", "drawn from before", "seeded again"],
)
def test_a_split_from_an_unknown_state_is_refused(split, layout, stored):
    draw = "torch.nn.Linear(2, 2), numpy.random.rand(), random.random()"
    source = layout.format(seed=SEED, split=split, guard=GUARD, draw=draw)
    stock = torch.randperm, numpy.random.mtrand._rand, random.shuffle
    with stored(source) as data, refused(UsageError, "fit:data", "generator"):
        data()
    assert stock == (torch.randperm, numpy.random.mtrand._rand, random.shuffle)


@pytest.mark.parametrize("first", ["pass", "torch.nn.Linear(2, 2)"])
def test_a_split_is_judged_by_the_jobs_own_cut_of_a_pipeline_file(first, stored):
    shared = "torch.manual_seed(7)\ndef data(): return torch.randperm(20).tolist()\n"
    source = f"{shared}def work():\n    {first}\n    data()"
    own = bundle.pack({"fit.py": (HEAD + shared).encode()})
    with stored(source, work={"function": "fit:work"}) as data, user_code.importable(own):
        if first == "pass":
            assert data() == torch.randperm(20, generator=seven()).tolist()
        else:
            with refused(UsageError, "fit:data", "line 11", "randperm", "generator"):
                data()


@pytest.mark.parametrize("seed", ["pass", "if sys.argv[1:]: torch.manual_seed(7)"])
def test_an_unseeded_split_that_an_import_makes_is_refused(seed, stored):
    source = f"{seed}\nrows = torch.randperm(9)\ndef data(): return rows\n{GUARD}\n    pass"
    with stored(source) as data, refused(UsageError, "fit.py", "line 11", "randperm"):
        data()


@pytest.mark.parametrize(
    "values",
    [
        "torch.randn(5).tolist()",
        "numpy.random.choice(9, 5).tolist()",
        "torch.randperm(9, generator=torch.Generator().manual_seed(1)).tolist()",
        "train_test_split(range(20), random_state=1)[1]",
        "__import__('sklearn.datasets').datasets.make_moons(5, noise=1)[0].tolist()",
    ],
)
def test_synthetic_data_and_own_generators_are_allowed(values, stored):
    with stored(f"def data(): return {values}") as data:
        assert data() == data()


def test_a_script_gets_the_command_line_and_parameters_of_its_job(stored):
    source = """
        given = sys.argv[1:], json.loads(os.environ["KFP_TRAINJOB_PARAMS"])
        def data(): return given
    """
    before = list(sys.argv)
    work = {"script": "fit.py", "args": ["--seed", "5", f"{env.OUTPUT_DIR_TOKEN}/a"]}
    with stored(source, work=work, params={"n": 3}) as data:
        (*words, output), params = data()
        assert (words, params) == (["--seed", "5"], {"n": 3})
        assert Path(output).parent.is_dir()
    assert (sys.argv, os.environ.get(env.PARAMS)) == (before, None)


@pytest.mark.parametrize(
    ("target", "work"),
    [
        ("other:data", {"script": "fit.py"}),
        ("fit:data", {"command": ["python", "./fit.py"]}),
        ("fit:data", {"script": "go.sh"}),
    ],
)
def test_a_script_is_not_run_again_however_it_is_reached(target, work, stored):
    source = "ROWS = [1]\ndef data(): return ROWS\ntorch.zeros(1).backward()"
    other = "import fit\ndef data(): return fit.ROWS"
    with stored(source, target, work, other=other) as data:
        assert data() == [1]
        with user_code.importable(bundle.pack({"fit.py": (HEAD + source).encode()})):
            assert data() == [1]  # The step's own code= may hold the script too.
