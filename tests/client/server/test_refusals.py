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
