"""`Client`, as a Python program uses it."""

import concurrent.futures
import html.parser
import json
import os
import pathlib
import signal
import sys

import numpy
import pytest
from kfp import dsl

import kfp_trainjob
from helpers import pipeline_file, write
from kfp_trainjob import Client, JobFailed, Run, RunFailed, UsageError
from kfp_trainjob.client import parameters
from kfp_trainjob.components import Site, evaluate, train
from messages import refused
from testbed.snippets import snippet

SITES = [
    Site(storage=f"pvc://{name}", images={"launcher": f"{name}:1", "runtime": f"{name}:2"})
    for name in ("first", "second")
]


@pytest.fixture(autouse=True)
def _process_left_as_it_was(tmp_path, monkeypatch):
    def state():
        handlers = [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
        own = {name: value for name, value in os.environ.items() if name.startswith("KFP_")}
        return own, handlers, os.getcwd(), list(sys.path)

    monkeypatch.chdir(tmp_path)
    before = state()
    yield
    assert state() == before


def side_by_side(function, items):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return list(pool.map(function, items))


def define(site):
    @dsl.pipeline
    def score(checkpoint: dsl.Input[dsl.Model]):
        evaluate(checkpoint=checkpoint)

    @dsl.pipeline
    def fit() -> dsl.Model:
        return train(recipe="fashion-mnist", site=site).outputs["checkpoint"]

    @dsl.pipeline(display_name="Both", description="It nests two pipelines.")
    def both():
        score(checkpoint=fit().output)

    return both


def test_a_decorated_function_gets_each_clients_site_as_if_its_steps_named_it():
    plain = define(None)
    expected = [Client().compile(define(site)) for site in SITES]
    assert expected[0] != expected[1]
    assert side_by_side(lambda site: Client(site).compile(plain), SITES * 2) == expected * 2
    assert "first:1" not in Client().compile(plain)


def test_a_decorated_function_ships_the_current_code_and_never_another_loop_value(tmp_path):
    script, made = write(tmp_path, "fit.py", "print(1)"), []
    for rate in (0.1, 0.2):

        @dsl.pipeline(name="p")
        def p():
            train(code=script, args=[rate])  # noqa: B023

        made.append(p)
    first, last = (Client().compile(each) for each in made)
    assert first != last
    with refused(UsageError, "p", "@dsl.pipeline"):
        Client(SITES[0]).compile(made[0])
    write(tmp_path, "fit.py", "print(2)")
    assert last != Client().compile(made[1]) == Client().compile(dsl.pipeline(p.pipeline_func))


def test_two_pipeline_files_each_get_the_modules_beside_them(tmp_path):
    for name in "ab":
        write(tmp_path, f"{name}/names/word.py", f"WORD = 'word-{name}'")
        body = "from names.word import WORD\n@dsl.pipeline(name=WORD)\ndef p(): train(command='a')"
        pipeline_file(tmp_path / name, body)
    texts = side_by_side(Client().compile, [tmp_path / "a/pipe.py", "b/pipe.py:p"])
    assert ["name: word-a" in texts[0], "name: word-b" in texts[1]] == [True, True]


def typed(n: int = 1, x: float = 1, on: bool = False, s: str = "", items: list = []):  # noqa: B006
    train(command=["echo", n, x, on, s], params={"items": items})


def test_parameters_are_python_values_or_text():
    spec = dsl.pipeline(typed).pipeline_spec
    given = {"n": numpy.int64(3), "x": 2, "on": "yes", "s": pathlib.Path("a"), "items": (1, "b")}
    values = {"n": 3, "x": 2.0, "on": True, "s": "a", "items": [1, "b"]}
    assert repr(parameters.resolve(spec, given)) == repr(values)


@pytest.mark.parametrize(
    "given", [{"n": 1.5}, {"n": True}, {"n": None}, {"on": 1}, {"s": 7}, {"items": 3}, {"m": 1}]
)
def test_a_wrong_parameter_is_refused_before_a_run_begins(given):
    with refused(UsageError, *given) as caught:
        Client().run(typed, given)
    assert (caught.value.run_id, Client().runs()) == (None, [])


@pytest.mark.parametrize("pipeline", [None, 3, dsl.component(typed, base_image="a")])
def test_what_is_no_pipeline_is_refused(pipeline):
    with refused(UsageError, type(pipeline).__name__):
        Client().run(pipeline)


def test_a_refusal_names_the_argument_as_well_as_the_option():
    with refused(UsageError, "service_account", "--service-account", "host", "--host"):
        Client().run(typed, service_account="trainer")
    with refused(UsageError, "max_concurrency", "--max-concurrency"):
        Client().schedule(typed, every="6h", max_concurrency=0)


def test_on_a_server(kfp_api, capsys):
    api = kfp_api(multi_user=True)
    client = Client(SITES[0], api.url, "team-a")
    version = client.upload(typed).version
    schedule = client.schedule(typed, {"n": 2}, every="6h")
    assert (schedule.action, schedule.version) == ("created", version)
    assert list(api.schedules) == [schedule.id]

    run = client.run(typed, {"items": [1]})
    assert api.runs[run.id]["runtime_config"]["parameters"] == {"items": [1]}
    api.on_run = lambda run: run.update(state="FAILED")
    with refused(RunFailed, api.url) as caught:
        client.run(typed)
    assert client.runs() == [caught.value.run, run]
    assert [(each.id, each.state) for each in client.runs()] == [
        (caught.value.run_id, "FAILED"),
        (run.id, "SUCCEEDED"),
    ]
    assert capsys.readouterr().out == ""


@pytest.mark.process
def test_two_s3_sites_at_once(minio, seaweedfs, call, tmp_path):
    os.environ.update(minio.env)
    del os.environ["AWS_ENDPOINT_URL"]
    seaweedfs.client.create_bucket(Bucket="second")
    sites = [
        Site(storage=minio.new_uri(), s3={"endpoint": minio.endpoint}),
        Site(storage="s3://second/team", s3={"endpoint": seaweedfs.endpoint}),
    ]

    @dsl.pipeline
    def note(word: str) -> str:
        command = ["sh", "-c", 'printf %s "$0" > "$KFP_TRAINJOB_OUTPUT_DIR/word"', word]
        return train(command=command).outputs["checkpoint_uri"]

    before = dict(os.environ)
    runs = side_by_side(lambda site: Client(site).run(note, {"word": site.storage}), sites)
    assert dict(os.environ) == before
    for site, server, run in zip(sites, (minio, seaweedfs), runs, strict=True):
        assert run.outputs["Output"].startswith(f"{site.storage}/")
        bucket, _, key = run.outputs["Output"].removeprefix("s3://").partition("/")
        stored = server.client.get_object(Bucket=bucket, Key=f"{key}/word")["Body"].read()
        assert stored.decode() == site.storage
        assert Client(site).runs() == [run]

    # The commands, too, know the endpoint only from the site.
    text = f'storage = "{site.storage}"\n[s3]\nendpoint = "{server.endpoint}"'
    options = ["--json", "--site", write(tmp_path, "site.toml", text)]
    assert json.loads(call("reproduce", run.outputs["Output"], *options).out)["identical"]
    verified = json.loads(call("checkpoints", "verify", *options).out)
    assert [each["state"] for each in verified] == ["ok", "ok"]


@pytest.mark.process
def test_a_failed_job_has_its_type_and_is_resumed_by_its_id(tmp_path):
    def pipeline():
        train(command=["sh", "-c", '! mkdir "$0"', str(tmp_path / "tried")])

    names = {"client": Client(), "pipeline": pipeline}
    exec(snippet("docs/client.md", "except JobFailed"), names)
    assert [(run.id, run.state) for run in Client().runs()] == [(names["run"].id, "SUCCEEDED")]
    assert names["JobFailed"] is JobFailed is kfp_trainjob.JobFailed


def test_runs_that_were_killed_or_kept_no_record(tmp_path):
    record = '{"state": "RUNNING", "pipeline": "p", "started": "2026-01-01T00:00:00+00:00", '
    record += '"outputs": {}, "reports": [], "storage": "before it was moved"}'
    for name, text in {
        "old/train/step.log": "",
        "new/run.lock": "",
        "new/run.json": record,
    }.items():
        write(tmp_path / "kfp-trainjob-runs/runs", name, text)
    assert [(r.id, r.state) for r in Client().runs()] == [("new", "CANCELED"), ("old", "UNKNOWN")]


def test_a_displayed_run_keeps_text_as_text_and_reports_in_a_sandbox(tmp_path):
    text = "\"'></td></iframe><script>alert(1)</script>&amp;"
    report = write(tmp_path, "<b>/report.html", text)
    run = Run(id=text, state=text, url=text, outputs={text: text}, reports=[report, tmp_path / "x"])
    tags, words, parser = {}, [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update({tag: dict(attributes)})
    parser.handle_data = words.append
    parser.feed(run._repr_html_())
    assert ("script" in tags, words.count(text), tags["a"]["href"]) == (False, 3, text)
    assert (tags["iframe"]["sandbox"], tags["iframe"]["srcdoc"]) == ("", text)
    assert "Report of <b>" in words
