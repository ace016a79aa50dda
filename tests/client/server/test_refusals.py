"""What cannot work on a server is refused before it is started or scheduled there."""

import pytest

from helpers import pipeline_file, write
from messages import WARNING, assert_error, assert_line, lines_with

SITE = 'requirement = "./a.whl"\nstorage = "pvc://models"\n'
OWN = "@dsl.pipeline\ndef p(given: str = ''):\n    {}"


@pytest.fixture
def send(api, call, tmp_path):
    write(tmp_path, "photos/a/1.png", "")

    def send(pipeline, *words, site=SITE, command=("schedule", "--every=6h"), status=0):
        write(tmp_path, "site.toml", site)
        if "(" in pipeline:
            pipeline = pipeline_file(tmp_path, OWN.format(pipeline))
        words = [*command, pipeline, "--site", "site.toml", "--host", api.url, *words]
        said = call(*words, status=status).err
        assert bool(api.calls) == (status == 0)
        return said

    return send


@pytest.mark.parametrize("command", [["run"], ["schedule", "--every=6h"]])
@pytest.mark.parametrize("storage", ["", 'storage = "runs"'])
def test_a_site_without_storage(command, storage, send):
    site = f'requirement = "./a.whl"\n{storage}'
    assert_error(send("classifier", site=site, command=command, status=2), "storage", "pvc://")
    assert_line(send("classifier", site=site, command=["upload"]), WARNING, "storage")


@pytest.mark.parametrize(
    ("pipeline", "parameter", "fact"),
    [
        ("classifier", "data=photos", "photos"),
        ("classifier", "data=./typo", "typo"),
        ("retrain", "data_dir=HERE/photos", "photos"),
        ("retrain", "data_dir=pvc://sets/fashion", "pvc://sets/fashion"),
        ("train(command=['fit', f'--data={given}'])", "given=HERE/photos", "photos"),
        ("train(command=['fit'], args=[given])", "given=pvc://sets/a", "pvc://sets/a"),
        ("train(command=['fit'], env={'A': given})", "given=/kfp-trainjob/pvc/sets/a", "sets"),
        ("train(command=['fit'], warm_start=given)", "given=photos", "photos"),
        ("export(checkpoint=given)", "given=pvc://others/checkpoints/a", "others"),
    ],
)
def test_a_path_that_no_pod_has(pipeline, parameter, fact, send, tmp_path):
    parameter = parameter.replace("HERE", str(tmp_path))
    assert_error(send(pipeline, "-p", parameter, status=2), fact)


LOOPS = """
    @dsl.component(base_image="python:3.11")
    def show(text: str = "", row: dict = {{}}) -> list:
        return []

    @dsl.pipeline
    def p(rows: list = [], mode: str = ""):
        made = show().output
        with {}:
            {}
"""


@pytest.mark.parametrize(
    ("groups", "step", "fact"),
    [
        ("dsl.ParallelFor([{'size': 1}]) as row", "show(text=f'{row.size}')", "size"),
        ("dsl.ParallelFor(made) as row", "show(text=f'{row.size}')", "size"),
        ("dsl.If(mode == ''), dsl.ParallelFor(rows)", "show()", "for-loop-2"),
        ("dsl.If(mode == ''), dsl.ParallelFor(made)", "show()", "for-loop-2"),
        ("dsl.If(mode == ''), dsl.ParallelFor(rows) as row", "show(row=row)", None),
        ("dsl.ParallelFor(made)", "show()", None),
        ("dsl.ParallelFor(made) as row, dsl.ParallelFor(row.tags) as t", "show(text=t)", None),
        ("dsl.ParallelFor(rows) as row", "train(command=['fit', f'-{row.size}'])", None),
    ],
)
def test_a_loop_with_an_input_that_nothing_sets(groups, step, fact, send, call, tmp_path):
    path = pipeline_file(tmp_path, LOOPS.format(groups, step)).name
    if not fact:
        assert not lines_with(send(path), WARNING)
        return
    assert_line(call("compile", path, "-o", "out.yaml").err, WARNING, fact)
    for command in (["run"], ["schedule", "--every=6h"]):
        assert_error(send(path, command=command, status=2), fact)


@pytest.mark.parametrize(
    ("uri", "fact"), [("pvc://sets/other", "mounts"), ("pvc://sets/pets/a", "/data/a")]
)
def test_a_claim_is_not_opened_through_a_mount_elsewhere(uri, fact, send):
    body = f"train(command=['fit', '{uri}'], mounts={{'/data': 'pvc://sets/pets'}})"
    assert_error(send(body, status=2), uri, fact)


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in ("fit.py", "table.csv", "test/a", "runs/a", "home/sets/a", "home/.cache/a"):
        write(tmp_path, name, "")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return lambda arguments: f"train({arguments})".replace("HERE", str(tmp_path))


@pytest.mark.parametrize(
    ("arguments", "fact"),
    [
        ("command=['bash', '-lc', 'cd /app && fit --data=\"HERE/photos\";ls']", "photos"),
        ("command=['sh', '-c'], args=['fit pvc://sets/a | tee log']", "pvc://sets/a"),
        ("command=['fit', 'HERE/photos/*/*.png']", "*.png"),
        ("command=['fit', 'file://HERE/photos']", "photos"),
        ("command=['fit', '--data=~/sets']", "~/sets"),
        ("command=['sh', '-c', 'fit $HOME/sets']", "$HOME/sets"),
        ("command=['python', 'fit.py']", "fit.py"),
        ("code='fit.py', args=['table.csv']", "table.csv"),
        ("code='fit.py', args=['--data-dir', 'photos']", "photos"),
        ("code='fit.py', params={'images': './photos/a/*'}", "photos"),
    ],
)
def test_a_path_of_this_computer_in_any_form(arguments, fact, send, project):
    assert_error(send(project(arguments), status=2), fact)


@pytest.mark.parametrize(
    "arguments",
    [
        "code='fit.py', args=['--split', 'test', '--out', './runs', '*.csv', '.', 'a/b', '~/no']",
        "code='fit.py', args=['--prompt', 'What is in HERE/photos today?', '~/.cache']",
        "code='fit.py', include=['table.csv', 'photos'], args=['./table.csv', 'photos/*/*.png']",
        "code='fit.py', args=['--root', './photos'], discard=['photos/']",
        "command=['python', 'fit.py'], image='mine'",
        "command=['sh', '-c', 'echo HERE/photos; fit pvc://models/a > table.csv  # ./photos']",
    ],
)
def test_ordinary_arguments_are_no_paths_of_this_computer(arguments, send, project):
    assert not lines_with(send(project(arguments)), WARNING)


def test_a_path_that_an_earlier_command_may_make_is_only_warned_of(send, project):
    said = send(project("command=['sh', '-c', 'download\\nfit table.csv']"))
    assert_line(said, WARNING, "table.csv")


def test_run_refuses_it_too(send):
    said = send("classifier", "-p", "data=pvc://sets/a", command=["run"], status=2)
    assert_error(said, "pvc://sets/a", "mounts")


@pytest.mark.parametrize(
    ("pipeline", "parameter"),
    [
        ("classifier", "data=pvc://models/photos"),
        ("classifier", "data=fashion-mnist"),
        ("classifier", "data=/usr/share"),
        ("classifier", "data=/only/in/the/image"),
        ("train(command=['fit', given], mounts={'HERE': 'pvc://a'})", "given=HERE/photos"),
        ("train(command=['fit', given], env={'HOME': given, 'A': '/tmp'})", "given=photos"),
        ("train(command=['fit'], warm_start=given)", "given=pvc://others/checkpoints/a"),
        ("export(checkpoint=given)", "given=alias://production"),
        ("with dsl.If(given == 'a'): train(command=['fit', given])", "given=s3://models/b"),
    ],
)
def test_a_path_that_a_pod_may_have_passes(pipeline, parameter, send, tmp_path):
    pipeline, parameter = (each.replace("HERE", str(tmp_path)) for each in (pipeline, parameter))
    assert not lines_with(send(pipeline, "-p", parameter), WARNING)
