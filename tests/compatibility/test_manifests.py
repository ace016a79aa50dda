"""Every stored checkpoint and export is listed, shown and verified as its release did."""

import json
from pathlib import Path

import pytest
from compatibility import samples

from helpers import flip_a_byte
from messages import assert_names

every_storage = pytest.mark.parametrize("name", samples.having("listing"))


@every_storage
def test_the_listing_has_the_recorded_rows(sample, command):
    rows = {row["uri"]: row for row in command("checkpoints", "list")}
    recorded = list(map(sample.with_uri, sample.expected["listing"]))
    # A later release may also list what a job left unfinished, and more columns.
    committed = [uri for uri in rows if rows[uri]["state"] == "committed"]
    assert committed == [row["uri"] for row in recorded if row["state"] == "committed"]
    for row in recorded:
        assert {column: rows[row["uri"]][column] for column in row} == row


@every_storage
def test_everything_verifies_and_shows_each_stored_field(sample, command):
    states = {row["uri"]: row["state"] for row in command("checkpoints", "verify")}
    for row in map(sample.with_uri, sample.expected["listing"]):
        assert states[row["uri"]] == "ok"
        stored = json.loads(Path(row["uri"], "manifest.json").read_text())
        shown = command("checkpoints", "show", row["uri"])
        assert {field: shown[field] for field in stored} == stored


@pytest.mark.parametrize("name", samples.named("recipe"))
def test_damage_to_a_stored_file_is_still_found(sample, call):
    export = sample.storage / sample.expected["artifacts"]["model_uri"]
    flip_a_byte(export / "model.safetensors")
    rows = json.loads(call("checkpoints", "verify", "--json", status=1).out)
    (damaged,) = (row for row in rows if row["state"] != "ok")
    assert (damaged["uri"], damaged["state"]) == (str(export), "damaged")
    assert_names(damaged["problem"], "model.safetensors")
