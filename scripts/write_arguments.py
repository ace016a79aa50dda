"""Writes the docs' tables of arguments from the fields that declare them: `make docs`."""

import re
from pathlib import Path

from kfp_trainjob.components._dsl.step_function import PARAMETERS
from kfp_trainjob.components.config import fields
from kfp_trainjob.components.config.job_options import JobSettings
from write_options import table

DOCS = Path(__file__).resolve().parents[1] / "docs"
_MERGES = {"replace": "replaces", "add": "adds", "deep": "merges"}


def _meaning(rule: fields.Rule) -> str:
    only = f" Only a {' or a '.join(rule.kinds)} takes it." if rule.kinds else ""
    return rule.description + only


def _yes(condition: bool) -> str:
    return "yes" if condition else ""


def _of_step(name: str) -> str:
    rules = PARAMETERS[name]
    if name != "train":
        return table(["Argument", "Meaning"], [[f"`{k}`", _meaning(r)] for k, r in rules.items()])
    rows = [
        [
            f"`{key}`",
            _meaning(rule),
            _MERGES[rule.merge] if key in fields.rules(JobSettings) else "",
            _yes(rule.with_manifest),
            _yes(rule.affects_result),
        ]
        for key, rule in rules.items()
    ]
    return table(["Argument", "Meaning", "Site", "Manifest", "Retrain"], rows)


def _of_site() -> str:
    rules = fields.rules(JobSettings).items()
    rows = [[f"`{key}`", _meaning(rule), _MERGES[rule.merge]] for key, rule in rules]
    return table(["Key", "Meaning", "A step's value"], rows)


def _with_table(page: Path, text: str, heading: str, new: str) -> str:
    """Replace the first table of arguments or keys under a heading."""
    before, found, rest = text.partition(f"\n## {heading}\n")
    new = new.replace(f"]({page.name}#", "](#")
    rest, count = re.subn(r"(?m)^\| (Argument|Key) \|.*\n(\|.*\n)*", lambda _: new, rest, count=1)
    assert count, f"{page.name} needs a table under the heading {heading}."
    return before + found + rest


def pages() -> dict[Path, str]:
    steps, site = DOCS / "components.md", DOCS / "site.md"
    text = steps.read_text()
    for name in PARAMETERS:
        text = _with_table(steps, text, name, _of_step(name))
    return {steps: text, site: _with_table(site, site.read_text(), "Job defaults", _of_site())}


if __name__ == "__main__":
    for path, written in pages().items():
        path.write_text(written)
