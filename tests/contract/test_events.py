"""Events cross a log unchanged, and the documented text lines are read rightly."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kfp_trainjob.contract import env, events
from kfp_trainjob.contract.events import DataSummary, Metrics, Progress, Resumed, Saved
from kfp_trainjob.contract.events.text_events import parse
from kfp_trainjob.contract.util import line_reader, log
from kfp_trainjob.launcher.job_output import JobOutput

STEPS, FLOATS = st.integers(0, events.MAX_STEP), st.floats()
LOOKALIKE = events.encode(Saved(7, 1.0, "/x"))
TEXTS = st.text(max_size=20) | st.sampled_from(["\udcff", "a\r\nb\u2028", LOOKALIKE])
EVENTS = st.one_of(
    st.builds(Progress, STEPS, STEPS, STEPS, STEPS, FLOATS, FLOATS, FLOATS),
    st.builds(Metrics, STEPS, st.dictionaries(TEXTS, FLOATS), st.booleans(), st.booleans()),
    st.builds(Saved, STEPS, FLOATS, TEXTS),
    st.builds(Resumed, STEPS, TEXTS, STEPS),
    st.builds(DataSummary, TEXTS),
)


@given(EVENTS, st.sampled_from(["", "[rank 0] ", " 40%|## |", LOOKALIKE[:30]]), st.integers(1, 50))
def test_an_event_is_strict_json_and_survives_any_chunks_and_prefix(event, before, size):
    json.loads(events.encode(event), parse_constant=pytest.fail)
    data = f"{before}{events.encode(event)}\n".encode()
    (line,) = line_reader.split(data[at : at + size] for at in range(0, len(data), size))
    assert repr(events.find(line)) == repr((before, event))
    assert events.render(line).isprintable()


@pytest.mark.parametrize(
    "rest",
    [
        'saved"}',
        'unknown", "step": 1}',
        'saved", "step": "1", "seconds": 1, "uri": ""}',
        'saved", "step": -1, "seconds": 1, "uri": ""}',
        'saved", "step": 1, "seconds": 1',
        'metrics", "step": 1, "metrics": {"a": [1]}}',
        'metrics", "step": 1, "metrics": {"a": ' + "9" * 400 + "}}",
        'metrics", "step": 1, "metrics": ' + "[" * 100_000,
    ],
    ids=range(8),
)
def test_a_line_that_only_looks_like_an_event_stays_text(rest):
    line, written = '{"kfp_trainjob_event": "' + rest, []
    output = JobOutput(write=written.append)
    output.lines("node 0", [line, "Saved step 5 in 0.1 s: /x", "Resuming from step 5: /x"])
    assert written[0].splitlines()[0] == f"[node 0] {line}"
    history = output.history
    assert (history.saves.count, history.restarts.count, history.series) == (0, 0, {})


def test_many_metrics_leave_in_lines_that_a_pipe_delivers_whole(monkeypatch, capfd):
    monkeypatch.setenv(env.EVENTS, "1")
    metrics = {f"語/{number}": number / 7 for number in range(1000)}
    with log.at_level("warning"):
        events.emit(Metrics(3, metrics))
    lines = capfd.readouterr().err.splitlines()
    assert max(len(line.encode()) for line in lines) < 4096
    assert {k: v for line in lines for k, v in events.find(line)[1].values.items()} == metrics


@pytest.mark.parametrize("level", ["info", "warning"])
def test_neither_a_flood_nor_the_log_level_loses_an_event(level):
    written, flood = [], ["x" * 1000] * 100
    sent = [Progress(1, 1, 4, 9, 3e-5, 1, 1), Saved(4, 1, "/x"), Metrics(4, {"a": math.inf})]
    output = JobOutput(1000, written.append)
    with log.at_level(level):
        output.lines("node 0", [*flood, *map(events.encode, sent), *flood])
        output.flush(everything=True)
    last = {name: series.last_value for name, series in output.history.series.items()}
    assert last == {"loss": 3e-5, "examples_per_second": 1, "a": math.inf}
    assert (output.history.saves.steps, output.progress.step) == ([4], 4)
    assert ("step 4/9  loss 3e-05" in "".join(written)) == (level == "info")


def test_text_metrics_come_from_rank_0_of_one_node():
    output = JobOutput(write=lambda _: None)
    output.lines("node 0", ["[rank 1] Metrics at step 1: a 1", "[rank 0] Metrics at step 1: a 2"])
    output.lines("node 1", ["Metrics at step 1: a 3"])
    assert [point.value for point in output.history.series["a"].points] == [2]


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("Metrics at step 5: tokens 1,234,567", {"tokens": 1234567}),
        ("Metrics at step 5: tokens 1,234, a 1,b -2E-4", {"tokens": 1234, "a": 1, "b": -2e-4}),
        ("Validation at step 5: a, b 2.0000 (best)", {"validation/a, b": 2}),
        ("Metrics at step 5: top 5 (%) .5, b -Infinity", {"top 5 (%)": 0.5, "b": -math.inf}),
        ("Metrics at step 5: a 1, decimal comma 0,125", {"a": 1}),
        (str(Progress(1, 1, 5, 9, 3e-5, 1, 1)), {"loss": 3e-5, "examples_per_second": 1}),
        (
            "epoch 1/3  step 5/9  loss 1.5e+07  1,200.5 examples/s  7 s left",
            {"loss": 1.5e7, "examples_per_second": 1200.5},
        ),
    ],
)
def test_a_text_line_gives_whole_names_and_numbers(line, values):
    assert (parse(line).step, parse(line).values) == (5, values)


def test_a_progress_line_has_the_documented_form():
    event = Progress(1, 3, 5, 90, 0.5, 1200, 7)
    assert str(event) == "epoch 1/3  step 5/90  loss 0.5000  1,200 examples/s  7 s left"
    assert parse(f"[node 0] {event}") == event


WORDS = st.lists(st.text("abz_/()%", min_size=1, max_size=4), min_size=1, max_size=3)
NAMES = st.builds(str.join, st.sampled_from([" ", ", "]), WORDS)


@given(st.dictionaries(NAMES, FLOATS, min_size=1), st.sampled_from(["{}", "{:,}", "{:.17e}"]))
def test_any_floats_that_a_script_prints_read_back(metrics, form):
    items = ", ".join(f"{name} {form.format(value)}" for name, value in metrics.items())
    assert repr(parse(f"Metrics at step 1: {items}").values) == repr(metrics)
