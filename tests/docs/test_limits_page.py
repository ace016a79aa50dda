"""Each figure on the page of limits is a constant of the source."""

import importlib
import re

import pytest

from helpers import ROOT

# The start of each row, with its figures in their order, as `module:expression`.
FIGURES = {
    "Code that travels": "contract.bundle:MAX_ENCODED_BYTES, MAX_UNPACKED_BYTES",
    "A step's other arguments": "contract.params:MAX_ENCODED_BYTES, MAX_DEPTH",
    "Nodes of a job": "components._checks:MAX_NODES",
    "Processes of a job": "launcher.local:MAX_PROCESSES",
    "Trials of a sweep": "components._search:MAX_TRIALS",
    "Code and arguments of each trial": "cli.gaps:_TRIAL_BYTES",
    "Values of an `input_shape`": "components._checks:MAX_INPUT_VALUES",
    "A file of manifests": "launcher.review.document:MAX_BYTES, MAX_DEPTH, MAX_VALUES",
    "Misplaced or mistyped fields": "launcher.review.fields:MAX_FAULTS",
    "A path in a job's arguments": "storage.named_files:_MAX_BYTES, _MAX_FILES",
    "A compiled pipeline": "cli.loading:MAX_YAML_BYTES, MAX_YAML_DEPTH, MAX_REPEATED_VALUES",
    "A site file": "components.site:_MAX_BYTES",
    "Files of a checkpoint": "contract.records:MAX_FILES, MAX_LISTED_BYTES",
    "A manifest of a checkpoint": "contract.records:MAX_MANIFEST_BYTES",
    "A text file": "trainer.working_folder:_MAX_PARSED_BYTES, _MAX_SEARCHED_BYTES",
    "A token file": "cli.server.login:_MAX_TOKEN_BYTES",
    "A schedule's": "cli.server.cron:_LEAST_SECONDS, _MOST_SECONDS / 86400",
    "A folder of data": "trainer.data.sources:MAX_NAMES, MAX_DEPTH",
    "An image": "trainer.data.image_files:MAX_PIXELS",
    "Memory for decoding": "trainer.data.image_files:DECODING_BYTES",
    "`image_size`": "contract.catalog:RECIPES['images'].parameters['image_size'].maximum",
    "An IDX file": "trainer.recipes.idx:MAX_BYTES",
    "A line of a CSV": "trainer.data.text_files:MAX_LINE",
    "A cell": "trainer.data.tables:MAX_CELL",
    "Columns of a table": "trainer.data.tables:MAX_COLUMNS",
    "A JSON file that is one list": "trainer.data.tables:MAX_JSON_BYTES",
    "Rows above a table's header": "trainer.data.tables:_HEAD_ROWS - 1",
    "A label": "trainer.data.labels:MAX_CHARS",
    "Classes of a table": "trainer.data.texts:MAX_CLASSES",
    "Turns of a chat": "trainer.data.chats:MAX_TURNS",
    "`max_length`": "trainer.recipes.tokenizing:MAX_TOKENS",
    "Bytes that decide": "contract.decoding:SAMPLE_BYTES",
    "Scores from your": "trainer.scoring.limits:MAX_SCORES, MAX_SCORES_A_CLASS",
    "The name of a score": "trainer.scoring.limits:MAX_NAME_CHARS",
    "Scores in KFP's": "trainer.scoring.limits:MAX_CARRIED_BYTES",
    "Classes with built-in scores": "trainer.scoring.metrics:MAX_LISTED_CLASSES",
    "A `classes.txt`": "trainer.scoring.class_names:_MAX_BYTES",
    "A trial's": "trainer.gather:_MAX_SCORE_BYTES",
    "A job's output": "launcher.output:_BURST_CHARS, _CHARS_A_SECOND",
    "A line that does not end": "contract.lines:MAX_LINE_CHARS",
    "A report": "components._reports:_MAX_ROWS, _MAX_MATRIX; components._html:_MAX_TEXT",
    "Parameters that go to MLflow": "trainer.tracking.to_mlflow:_MAX_PARAMS, _MAX_VALUE",
    "Idle entries": "trainer.cache:MAX_BYTES, MAX_ENTRIES",
}
_UNITS = {"": 1, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}
ROWS = re.findall(r"(?m)^\| (?!Input |---)(.*?) \| (.*) \|$", (ROOT / "docs/limits.md").read_text())


def in_source(sources):
    for module, _, expression in (source.partition(":") for source in sources.split("; ")):
        yield from eval(f"[{expression}]", vars(importlib.import_module(f"kfp_trainjob.{module}")))


@pytest.mark.parametrize(("name", "limit"), ROWS, ids=[name for name, _ in ROWS])
def test_a_rows_figures_are_those_of_the_source(name, limit):
    (sources,) = [sources for start, sources in FIGURES.items() if name.startswith(start)]
    figures = re.findall(r"\b(\d+(?:,\d{3})*)\b(?: ([KMG]i))?", limit)
    stated = [int(digits.replace(",", "")) * _UNITS[unit] for digits, unit in figures]
    assert stated == list(in_source(sources))


def test_no_row_is_missing():
    assert len(ROWS) == len(FIGURES)
