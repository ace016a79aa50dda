"""The docs cannot drift from the code."""

import dataclasses
import inspect
import re

import pytest

from helpers import ROOT
from kfp_trainjob.components import Site, evaluate, export, train
from kfp_trainjob.trainer import Recipe

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_readmes_pipeline_is_the_tested_example():
    assert (ROOT / "examples/own_script/pipeline.py").read_text() in PAGES[0].read_text()


@pytest.mark.parametrize("item", [train, evaluate, export, Recipe])
def test_every_argument_is_documented(item):
    page = (ROOT / "docs/components.md").read_text()
    section = re.split(r"\n## ", page[page.index(f"\n## {item.__name__}") + 1 :])[0]
    assert [name for name in inspect.signature(item).parameters if f"`{name}`" not in section] == []


def test_every_site_key_is_documented_and_the_example_loads(tmp_path):
    page = (ROOT / "docs/site.md").read_text()
    assert [key.name for key in dataclasses.fields(Site) if f"`{key.name}" not in page] == []
    (tmp_path / "site.toml").write_text(re.search(r"(?s)```toml\n(.*?)```", page)[1])
    assert Site.load(tmp_path / "site.toml").storage == "s3://models/team-a"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
