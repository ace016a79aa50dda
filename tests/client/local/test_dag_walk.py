"""A local run does with a compiled pipeline what a KFP server does. Steps run in this process."""

import contextlib
import json
import logging
import os
import random
import signal
import sys
import threading
from collections import Counter
from pathlib import Path
from typing import List, NamedTuple, Optional  # noqa: UP035

import kfp
import pytest
from kfp import dsl
from kfp.dsl.executor import Executor

from kfp_trainjob.client.local import conditions
from kfp_trainjob.client.local.dag_walk import step_folder
from kfp_trainjob.client.local.runner import Runner
from kfp_trainjob.contract.errors import Error, Stopped, UsageError
from messages import refused

component = dsl.component(base_image="python:3.11")
CALLS, HOOKS, STEPS = [], {}, []


@component
def add(a: int, b: int = 0, label: str = "") -> int:
    CALLS.append((label, a + b))
    return a + b


@component
def span(n: int) -> List[int]:  # noqa: UP006
    return list(range(n % 3 + 1))


@component
def weigh(values: List[int]) -> int:  # noqa: UP006
    return int(sum(place * value for place, value in enumerate(values, 1)))


@component
def save(value: int, data: dsl.Output[dsl.Dataset]):
    Path(data.path).write_text(str(value))
    data.metadata["value"] = value


@component
def load(data: dsl.Input[dsl.Dataset]) -> int:
    assert type(data) is dsl.Dataset
    return int(Path(data.path).read_text())


@component
def load_all(data: dsl.Input[List[dsl.Dataset]]) -> list:  # noqa: UP006
    return [each.metadata["value"] for each in data]


@component
def say(text: str = "default") -> str:
    CALLS.append(text)
    return HOOKS.get(text, lambda: text)()


@component
def echo(values: dict) -> dict:
    return values


@component
def report(status: dsl.PipelineTaskFinalStatus):
    CALLS.append((status.state, status.pipeline_task_name, status.error_code))


@dsl.pipeline
def inner(x: int, step: int = 100) -> int:
    return add(a=x, b=step, label="inner").output


def execute(words):
    """Run a step's function under kfp's own executor."""
    given = json.loads(words[words.index("--executor_input") + 1])
    Executor(given, globals()[words[words.index("--function_to_execute") + 1]]).execute()


@pytest.fixture
def run(tmp_path, monkeypatch):
    def in_process(_runner, step, _command, variables, _grace):
        STEPS.append((step.name, variables))
        try:
            execute(json.loads((step.folder / "step.json").read_text())["arguments"])
        except ZeroDivisionError:
            raise Error(f"Step {step.name} failed.") from None

    def run(pipeline, **values):
        CALLS.clear()
        STEPS.clear()
        built = pipeline if hasattr(pipeline, "pipeline_spec") else dsl.pipeline(pipeline)
        run.runner = Runner(tmp_path / "run-1", "run-1", env={"EXTRA": "yes"})
        return run.runner.run(built.pipeline_spec, values)

    HOOKS.clear()
    HOOKS["fail"] = lambda: 1 / 0
    monkeypatch.setattr(Runner, "_execute", in_process)
    return run


def generate(rng, depth, known, for_kfp_local):
    """Return a block of statements. Each reads earlier values by index, and adds one value."""
    block = []
    for _ in range(rng.randint(1, 3 if depth == 2 else 2)):
        kind = rng.choice(["add", "file", "inner", *["if", "loop"] * 2 * bool(depth)])
        each = {"kind": kind, "a": rng.randrange(known), "b": rng.randrange(known)}
        each["label"] = f"step {rng.random()}"
        if kind == "if":
            each["limits"] = sorted(rng.sample(range(12), rng.randint(1, 2)))
            each["blocks"] = [
                generate(rng, depth - 1, known, for_kfp_local)
                for _ in range(len(each["limits"]) + 1)
            ]
            each["file"] = not for_kfp_local and rng.random() < 0.5
        if kind == "loop":
            each["items"] = rng.choice([None, [rng.randrange(9) for _ in range(3)]])
            # kfp.local gives a loop's body the item in place of every upstream output.
            each["visible"] = 1 if for_kfp_local else known
            each["block"] = generate(rng, depth - 1, each["visible"] + 1, for_kfp_local)
            each["items"] = each["items"] or ([1, 5] if for_kfp_local else None)
        block.append(each)
        known += 1
    return block


def build(block, values):
    values = list(values)
    for each in block:
        a, b, kind = values[each["a"]], values[each["b"]], each["kind"]
        if kind == "file":
            a = load(data=save(value=a).output).output
        elif kind == "inner":
            a = inner(x=a).output
        elif kind == "if":
            ends = []
            for index, branch in enumerate(each["blocks"]):
                limit = each["limits"][index : index + 1]
                with [dsl.If, dsl.Elif][bool(index)](a < limit[0]) if limit else dsl.Else():
                    end = build(branch, values)
                    ends.append(save(value=end).output if each["file"] else end)
            a = load(data=dsl.OneOf(*ends)).output if each["file"] else dsl.OneOf(*ends)
        elif kind == "loop":
            with dsl.ParallelFor(each["items"] or span(n=a).output) as item:
                end = build(each["block"], [*values[: each["visible"]], item])
            a = weigh(values=dsl.Collected(end)).output
        values.append(add(a=a, b=b, label=each["label"]).output)
    return values[-1]


def interpret(block, values, calls):
    """Give the block's meaning in plain Python."""
    values = list(values)
    for each in block:
        a, b, kind = values[each["a"]], values[each["b"]], each["kind"]
        if kind == "inner":
            calls.append(("inner", a := a + 100))
        elif kind == "if":
            a = interpret(each["blocks"][sum(a >= n for n in each["limits"])], values, calls)
        elif kind == "loop":
            visible, items = values[: each["visible"]], each["items"] or range(a % 3 + 1)
            ends = [interpret(each["block"], [*visible, item], calls) for item in items]
            a = sum(place * end for place, end in enumerate(ends, 1))
        values.append(a + b)
        calls.append((each["label"], a + b))
    return values[-1]


def generated(seed, for_kfp_local):
    rng = random.Random(seed)
    block, start = generate(rng, 2, 1, for_kfp_local), rng.randrange(8)

    @dsl.pipeline
    def flow(x: int) -> int:
        return build(block, [x])

    return flow, block, start


@pytest.mark.parametrize("seed", range(20))
def test_a_generated_pipeline_computes_what_plain_python_does(seed, run):
    flow, block, start = generated(seed, for_kfp_local=False)
    expected = []
    assert run(flow, x=start) == {"Output": interpret(block, [start], expected)}
    assert Counter(CALLS) == Counter(expected)


@pytest.mark.skipif(kfp.__version__ < "2.18", reason="An older kfp.local has less control flow.")
@pytest.mark.parametrize("seed", range(100, 110))
def test_a_generated_pipeline_computes_what_kfp_local_does(seed, run, tmp_path, monkeypatch):
    from kfp import local
    from kfp.local import config, status, subprocess_task_handler

    def in_process(handler):
        execute(handler.full_command)
        return status.Status.SUCCESS

    flow, _, start = generated(seed, for_kfp_local=True)
    ours, our_calls = run(flow, x=start), Counter(CALLS)
    CALLS.clear()
    monkeypatch.setattr(subprocess_task_handler.SubprocessTaskHandler, "run", in_process)
    monkeypatch.setattr(config.LocalExecutionConfig, "instance", None)
    monkeypatch.setattr(logging.root, "handlers", [])  # kfp.local replaces them.
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    # It also replaces `print` while a step runs, and its threads can leave that in place.
    monkeypatch.setattr("builtins.print", print)
    folders = {"pipeline_root": str(tmp_path / "kfp"), "workspace_root": str(tmp_path)}
    local.init(local.SubprocessRunner(use_venv=False), **folders)
    assert ours == flow(x=start).outputs
    assert our_calls == Counter(CALLS)


def test_step_folders_keep_the_names_that_stored_runs_have(run):
    def flow():
        first = inner(x=1)
        with dsl.ParallelFor([1, 2], parallelism=1) as item, dsl.If(item == 2):
            inner(x=first.output)
        say().after(first)

    run(flow)
    assert {name for name, _ in STEPS} == {
        "inner/add",
        "for-loop-2-iteration-1/condition-3/inner-2/add-2",
        "say",
    }


def test_loop_items_and_their_fields_reach_conditions_strings_and_inner_loops(run):
    def flow(rows: list):
        with dsl.ParallelFor(rows, parallelism=1) as row:
            say(text=f"{row.id}!")
            with dsl.If(row.size == 2), dsl.ParallelFor(row.tags, parallelism=1) as tag:
                say(text=f"{row.id}{row.size} {tag}")

    run(flow, rows=[{"id": "a", "size": 1}, {"id": "b", "size": 2.0, "tags": ["x", "y"]}])
    assert sorted(CALLS) == ["a!", "b!", "b2 x", "b2 y"]


def test_a_loop_that_never_reads_its_item_still_gets_its_items(run):
    def flow(names: list):
        numbers = span(n=2).output
        with dsl.ParallelFor([{"n": 7}]) as row, dsl.If(row.n == 7):
            with dsl.ParallelFor(names):
                say(text="name")
            with dsl.ParallelFor(numbers):
                say(text="number")

    run(flow, names=["a", "b"])
    assert Counter(CALLS) == {"name": 2, "number": 3}


def test_a_loop_collects_artifacts_flat_parameters_nested_and_nothing_from_a_skipped_item(run):
    @dsl.pipeline
    def saved() -> List[dsl.Dataset]:  # noqa: UP006
        with dsl.ParallelFor([5, 6]) as number:
            data = save(value=number)
        return dsl.Collected(data.output)

    def flow() -> NamedTuple("Out", [("flat", list), ("nested", list), ("again", list)]):
        with dsl.ParallelFor([10, 20]) as tens, dsl.ParallelFor([1, 2, 3]) as ones:
            number = add(a=tens, b=ones)
            with dsl.If(ones != 2):
                data = save(value=number.output)
        files = dsl.Collected(data.output)
        with dsl.ParallelFor(saved().output) as file:
            again = load(data=file)
        outputs = load_all(data=files).output, dsl.Collected(number.output)
        return NamedTuple("Out", [("flat", list), ("nested", list), ("again", list)])(
            *outputs, dsl.Collected(again.output)
        )

    flat, nested = [11, 13, 21, 23], [[11, 12, 13], [21, 22, 23]]
    assert json.dumps(run(flow), sort_keys=True) == json.dumps(
        {"again": [5, 6], "flat": flat, "nested": nested}
    )


@pytest.mark.parametrize(("parallelism", "width"), [(None, 2), (1, 1), (3, 3)])
def test_a_loop_runs_as_many_items_at_once_as_it_asks_for(parallelism, width, run):
    barrier, threads = threading.Barrier(width, timeout=60), set()
    HOOKS["meet"] = lambda: threads.add(threading.get_ident()) or str(barrier.wait())

    def flow():
        with dsl.ParallelFor(["meet"] * 6, parallelism=parallelism) as text:
            say(text=text)

    run(flow)
    assert (len(CALLS), len(threads)) == (6, width)


@pytest.mark.parametrize(
    ("text", "state", "code"), [("ok", "SUCCEEDED", None), ("fail", "FAILED", 1)]
)
def test_an_exit_task_and_a_task_that_ignores_failures_run_in_either_case(text, state, code, run):
    def flow():
        with dsl.ExitHandler(report()):
            first = say(text=text)
            second = say(text="second").after(first)
            say(text=second.output).ignore_upstream_failure()

    with refused(Error, "exit-handler-1/say") if code else contextlib.nullcontext():
        run(flow)
    between = ["default"] if code else ["second", "second"]
    assert [text, *between, (state, "exit-handler-1", code)] == CALLS


def test_a_failure_spares_the_other_items_and_the_tasks_that_do_not_depend_on_it(run):
    def flow():
        with dsl.ParallelFor(["fail", "item"], parallelism=1) as text:
            said = say(text=text)
        echo(values={}).after(said)
        say(text="apart")

    with refused(Error, "for-loop-2-iteration-0/say"):
        run(flow)
    assert sorted(CALLS) == ["apart", "fail", "item"]
    assert len(STEPS) == 3


@pytest.mark.parametrize("retries", [1, 2, 5])
def test_a_step_is_retried_until_it_succeeds(retries, run):
    HOOKS["flaky"] = lambda: str(1 / (len(CALLS) == 3))

    def flow() -> str:
        return say(text="flaky").set_retry(retries).output

    with refused(Error, "say") if retries == 1 else contextlib.nullcontext():
        assert run(flow) == {"Output": "1.0"}
    assert [env["KFP_RETRY_INDEX"] for _, env in STEPS] == ["0", "1", "2"][: retries + 1]


def test_an_unset_value_gives_way_to_the_default_and_is_refused_at_once_without_one(run):
    def flow(text: Optional[str] = None, n: Optional[int] = None) -> int:  # noqa: UP045
        return inner(x=1, step=n).after(say(text=text)).output

    assert (run(flow, text=None, n=None), CALLS[0]) == ({"Output": 101}, "default")

    def lacking(n: Optional[int] = None):  # noqa: UP045
        inner(x=n).after(say())

    with refused(UsageError, "add", "a"):
        run(lacking, n=None)
    assert not STEPS


def test_placeholders_are_filled_in_constants_and_never_in_a_steps_output(run, tmp_path):
    hostile = "{{$.pipeline_job_uuid}} {{$}} /kfp-workspace python3 \"'"
    HOOKS["hostile"] = lambda: hostile
    config = dsl.PipelineConfig(workspace=dsl.WorkspaceConfig(size="1Gi"))

    @dsl.pipeline
    def wrapped(text: str) -> dict:
        return echo(values={"text": text}).output

    @dsl.pipeline(pipeline_config=config)
    def flow(n: int = 3, job: str = dsl.PIPELINE_JOB_ID_PLACEHOLDER) -> dict:
        say(text=f"{dsl.WORKSPACE_PATH_PLACEHOLDER}/a /kfp-workspace/b s3://kfp-workspace")
        say(text=dsl.PIPELINE_TASK_NAME_PLACEHOLDER + " {{$.unknown}}")
        return wrapped(text=f"{n} {job} {say(text='hostile').output}").output

    assert run(flow) == {"Output": {"text": f"3 run-1 {hostile}"}}
    workspace = tmp_path / "run-1/workspace"
    assert CALLS[:2] == [f"{workspace}/a {workspace}/b s3://kfp-workspace", "say-2 {{$.unknown}}"]
    assert workspace.is_dir()
    given = "{{$.pipeline_job_name}}"
    assert run(flow, job=given) == {"Output": {"text": f"3 {given} {hostile}"}}


@pytest.mark.parametrize("download", [False, True])
def test_an_importer_gives_an_artifact_with_its_metadata(download, run, tmp_path):
    (tmp_path / "seven").write_text("7")

    @dsl.pipeline(pipeline_config=dsl.PipelineConfig(workspace=dsl.WorkspaceConfig(size="1Gi")))
    def flow(uri: str, tag: str = "v1") -> dsl.Dataset:
        metadata = {"tag": f"is {tag}", "n": 2}
        data = dsl.importer(uri, dsl.Dataset, metadata=metadata, download_to_workspace=download)
        add(a=load(data=data.output).output)
        return data.output

    data = run(flow, uri=str(tmp_path / "seven"))["Output"]
    assert (CALLS, data.metadata) == ([("", 7)], {"tag": "is v1", "n": 2})
    assert Path(data.uri).is_relative_to(tmp_path / "run-1/workspace") == download


@component
def write_paths(
    flag: dsl.OutputPath(bool), rate: dsl.OutputPath(float), page: dsl.Output[dsl.HTML]
):
    if not HOOKS.get("lazy"):
        Path(flag).write_text("True")
    Path(rate).write_text("3")
    Path(page.path).write_text("<p>")


def test_outputs_have_their_declared_types_and_none_is_left_from_an_earlier_run(run, tmp_path):
    def flow() -> NamedTuple("Out", [("flag", bool), ("rate", float)]):
        outputs = write_paths().outputs
        return NamedTuple("Out", [("flag", bool), ("rate", float)])(
            outputs["flag"], outputs["rate"]
        )

    assert json.dumps(run(flow)) == '{"flag": true, "rate": 3.0}'
    assert run.runner.reports == [tmp_path / "run-1/write-paths/page.html"]
    HOOKS["lazy"] = True
    assert run(flow)["flag"] is None


@pytest.mark.parametrize("text", ["it's", 'a "b"', "a\\n", "x) && !(y", "1", "é\n", "", "true"])
def test_a_string_in_a_condition_stays_text(text, run):
    def flow(given: str):
        with dsl.If(given == text):
            say(text="same")
        with dsl.Else():
            say(text="other")

    for given, expected in ((text, "same"), (text + "0", "other")):
        run(flow, given=given)
        assert [expected] == CALLS


@pytest.mark.parametrize(
    ("condition", "value", "expected"),
    [
        ("X >= 1e-05", 0.00001, True),
        ("double(int(X)) > -0.5", 0.0, True),
        ("'int(X)' == '3'", 3.0, True),
        ("X == 'true'", True, True),
        ("X == '2'", 2.5, False),
        ("!(X == true) && X != true", False, True),
    ],
)
def test_conditions_convert_their_operands(condition, value, expected):
    text = condition.replace("X", "inputs.parameter_values['x']")
    assert conditions.holds(text, {"x": value}) is expected


@pytest.mark.parametrize("fault", ["condition", "cycle", "executor", "selector", "name"])
def test_what_cannot_be_run_is_refused_before_any_step_starts(fault, run):
    @dsl.pipeline
    def flow(n: int = 1):
        with dsl.If(add(a=n).output > 0):
            add(a=n)

    spec = flow.pipeline_spec
    tasks, last = spec.root.dag.tasks, spec.components["comp-condition-1"].dag.tasks["add-2"]
    if fault == "condition":
        tasks["condition-1"].trigger_policy.condition = "size('a') > 0"
    elif fault == "cycle":
        tasks["add"].dependent_tasks.append("condition-1")
    elif fault == "executor":
        spec.deployment_spec["executors"]["exec-add-2"] = {"resolver": {}}
    elif fault == "selector":
        last.inputs.parameters["a"].parameter_expression_selector = "string_value.size()"
    else:
        spec.components["comp-../x"].CopyFrom(spec.components["comp-add-2"])
        last.component_ref.name = "comp-../x"
    with refused(UsageError):
        run(flow)
    assert not STEPS


def test_a_run_leaves_the_process_alone_and_any_thread_can_stop_it(run):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return handlers, dict(os.environ), list(logging.root.handlers), sys.stdout

    before, seen = state(), []
    HOOKS["stop"] = lambda: seen.append(state()) or run.runner.stop() or ""

    def flow():
        with dsl.ExitHandler(report()):
            say(text=say(text="stop").output)

    with refused(Stopped):
        run(flow)
    assert (CALLS, seen, state()) == (["stop"], [before], before)
    assert STEPS[0][1]["EXTRA"] == "yes"


def test_an_interrupt_stops_the_run_and_is_raised_when_its_step_has_ended(run):
    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        CALLS.append(run.runner._stopping.wait(60))
        return ""

    def flow():
        say(text=say(text="interrupt").output)

    HOOKS["interrupt"] = interrupt
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run(flow)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert CALLS == ["interrupt", True]


def test_a_retraining_that_0_1_0_started_keeps_the_folder_that_names_its_job(tmp_path):
    (stored := tmp_path / "condition-branches-4/condition-5/train-2").mkdir(parents=True)
    branch = tmp_path / "condition-branches-retrain-2/condition-retrain-changed-2"
    assert step_folder(branch, "train-2") == stored
    assert step_folder(branch, "export-2") == branch / "export-2"
