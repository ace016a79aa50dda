"""The docs cannot drift from the code."""

import dataclasses
import inspect
import re
import textwrap

import pytest

from helpers import ROOT
from kfp_trainjob.components import Site, evaluate, export, promote, retrain, sweep, train
from kfp_trainjob.launcher import rights
from kfp_trainjob.trainer import Checkpointer, Recipe

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_readmes_pipeline_is_the_tested_example():
    assert (ROOT / "examples/own_script/pipeline.py").read_text() in PAGES[0].read_text()


@pytest.mark.parametrize("item", [train, evaluate, export, promote, retrain, sweep, Recipe])
def test_every_argument_is_documented(item):
    page = (ROOT / "docs/components.md").read_text()
    section = re.split(r"\n## ", page[page.index(f"\n## {item.__name__}") + 1 :])[0]
    assert [name for name in inspect.signature(item).parameters if f"`{name}`" not in section] == []


def test_the_checkpointer_is_documented_with_the_tested_example():
    page = (ROOT / "docs/checkpoints.md").read_text()
    names = [*inspect.signature(Checkpointer).parameters, *vars(Checkpointer)]
    assert [name for name in names if name[0] != "_" and f"`{name}" not in page] == []
    loop = re.search(r"(?s)\n\n(loader = .*?)```", page)[1]
    assert textwrap.indent(loop, "    ") in (ROOT / "examples/own_loop.py").read_text()


def test_every_site_key_is_documented_and_the_example_loads(tmp_path):
    page = (ROOT / "docs/site.md").read_text()
    assert [key.name for key in dataclasses.fields(Site) if f"`{key.name}" not in page] == []
    (tmp_path / "site.toml").write_text(re.search(r"(?s)```toml\n(.*?)```", page)[1])
    assert Site.load(tmp_path / "site.toml").storage == "s3://models/team-a"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_message_on_the_troubleshooting_page_is_in_the_source():
    paths = [
        p
        for f in ("launcher", "components", "trainer", "storage", "contract", "cli")
        for p in ROOT.glob(f"{f}/**/*.py")
    ]
    source = "".join(path.read_text() for path in paths)
    rows = re.findall(r"(?m)^\| (`.*?`) \|", (ROOT / "docs/troubleshooting.md").read_text())
    parts = [part.strip() for row in rows for part in re.split("`, `|…", row.strip("`"))]
    assert len(parts) > 40
    assert [part for part in parts if part not in source] == []


def test_the_rights_in_the_docs_are_the_shipped_ones():
    page = (ROOT / "docs/cluster.md").read_text()
    assert [
        r for r in rights.NAMESPACED + rights.CLUSTER_WIDE if f"`{r.resource}" not in page
    ] == []
