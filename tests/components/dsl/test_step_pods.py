"""The ids, Secrets and folders that the pods of jobs and steps get."""

import json
import os
import re

import pytest
import yaml

from helpers import ROOT, compile_body, pipeline_file, write
from kfp_trainjob.components import Site, evaluate, train
from kfp_trainjob.components.steps.common.subfolder_mounts import Subfolder, provided
from kfp_trainjob.contract import env, uris
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.job_spec import JobSpec
from kfp_trainjob.contract.pod import step_pod
from kfp_trainjob.launcher import kinds
from kfp_trainjob.launcher.kinds.base import ClusterFacts
from kfp_trainjob.launcher.manifests import render
from kfp_trainjob.launcher.request import Placement, Request
from kfp_trainjob.storage import fingerprint
from messages import refused


def pods(site, **more):
    def body():
        trained = train(recipe="fashion-mnist", site=Site(**site), **more)
        evaluate(checkpoint=trained.outputs["checkpoint"])

    return compile_body(body)[1]


@pytest.mark.parametrize("kind", ["TrainJob", "PyTorchJob", "TFJob", "RayJob"])
@pytest.mark.parametrize(("setting", "group"), [("", 1000), ("group = 7", 7), ("group = false", 0)])
def test_every_kind_gets_the_claims_group(kind, setting, group, call, tmp_path):
    write(tmp_path, "site.toml", f'storage = "pvc://models"\nkind = "{kind}"\n{setting}')
    pipeline_file(tmp_path, "@dsl.pipeline\ndef p():\n    train(command=['a'], image='a')")
    job = call("jobs", "render", "pipe.py", "--site", "site.toml", "--trainer", "v2.3").out
    wanted = [str(group)] * job.count("claimName") if group else []
    assert re.findall(r"fsGroup: (\d+)", job) == wanted

    runtime = yaml.safe_load(call("manifests", "runtime", "--site", "site.toml").out)
    assert re.findall(r'"fsGroup": (\d+)', json.dumps(runtime)) == wanted[:1]


def test_ssh_and_openshift_get_no_fs_group():
    def built(kind, facts):
        spec = JobSpec(folder="pvc://models/checkpoints/a", image="a", command=["a"])
        request = Request("a", spec, placement=Placement(group=7), kind=kind)
        return json.dumps(render.build(kinds.named(kind)[0], request, facts, "a-0"))

    mpi = built("MPIJob", ClusterFacts())
    assert ("fsGroup" in mpi, mpi.count('"supplementalGroups": [7]')) == (False, 2)
    assert "securityContext" not in built("PyTorchJob", ClusterFacts(assigns_fs_group=True))


@pytest.mark.parametrize(
    ("site", "group"),
    [
        ({}, None),
        ({"kfp_version": "2.16"}, 1000),
        ({"group": 7}, 7),
        ({"group": 7, "kfp_version": "2.15.2"}, None),
        ({"group": False, "kfp_version": "2.17"}, None),
    ],
)
def test_a_step_gets_the_group_where_the_server_can_give_it(site, group):
    found = pods({"storage": "pvc://models", **site})["exec-evaluate"].get("securityContext")
    assert found == (group and {"runAsGroup": str(group)})


@pytest.mark.parametrize(
    "site", [{"kfp_version": 2.5}, {"kfp_version": "1.8"}, {"group": -1}, {"group": "staff"}]
)
def test_a_bad_release_or_group(site):
    with refused(UsageError, *site):
        Site(**site)


@pytest.mark.parametrize("secret", ["s3", "team.s3"])
def test_kfps_launcher_sees_none_of_our_aws_variables(secret):
    site = {"storage": "s3://models/b", "s3": {"secret": secret}}
    found = pods(site, secret_env={"AWS_SESSION_TOKEN": "other/key"})
    assert sorted(found) == ["exec-evaluate", "exec-train"]
    assert re.findall(r'"envVar": "(AWS_\w+)', json.dumps(found)) == []


def test_the_step_itself_sees_them(tmp_path, monkeypatch):
    monkeypatch.setattr(env, "S3_SECRET_MOUNT", str(tmp_path))
    write(tmp_path, "AWS_ACCESS_KEY_ID", "ours\n")
    os.environ.update(
        AWS_ACCESS_KEY_ID="of KFP", AWS_SESSION_TOKEN="of KFP", **{env.S3_SECRET: "a"}
    )
    os.environ[step_pod.hidden("AWS_REGION")] = "north"
    step_pod.reveal()
    names = ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION")
    assert list(map(os.environ.get, names)) == ["ours", None, "north"]


@pytest.fixture
def claim(tmp_path, monkeypatch):
    monkeypatch.setattr(env, "PVC_MOUNTS", str(tmp_path / "pvc"))
    for name in ("table.csv", "cats/1.png", "dogs/deep/2.png"):
        write(tmp_path, f"pvc/sets/pets/{name}", name)
    (tmp_path / "data").mkdir()
    return tmp_path / "pvc/sets"


def test_a_linked_folder_reads_like_the_claims_and_keeps_what_is_written(claim, tmp_path):
    data, real = tmp_path / "data", claim / "pets"
    with provided([Subfolder(str(data), "sets", "pets", is_linked=True)]):
        assert sorted(path.name for path in data.rglob("*.png")) == ["1.png", "2.png"]
        first, second = (fingerprint.compute([uris.parse(each)]) for each in (data, real))
        assert first == second
        write(data, "cache/index", "new")
        write(data, "next.csv", "replaced").replace(data / "table.csv")
    assert [(real / name).read_text() for name in ("cache/index", "table.csv")] == [
        "new",
        "replaced",
    ]


def test_a_step_never_reads_the_wrong_folder(claim, tmp_path):
    # KFP 2.5 drops the folder, and mounts the whole claim.
    whole = Subfolder(str(claim), "sets", "pets", is_linked=False)
    with refused(UsageError, "pvc://sets/pets", "kfp_version"), provided([whole]):
        pass
    file = Subfolder(str(tmp_path / "data"), "sets", "pets/table.csv", is_linked=True)
    with refused(UsageError, "pvc://sets/pets/table.csv", "2.16"), provided([file]):
        pass


def test_the_cuda_image_has_what_nccl_loads_for_infiniband():
    stage = (ROOT / "images/runtime.Containerfile").read_text().partition(" AS cuda")[2]
    assert {"libibverbs1", "ibverbs-providers"} <= set(stage.partition("\nFROM")[0].split())


def test_the_example_site_is_where_a_profiles_key_may_write():
    example = (ROOT / "docs/site.md").read_text().partition("```toml")[2].partition("```")[0]
    assert "mlpipeline-minio-artifact" in example
    assert re.search(r'(?m)^storage = "s3://mlpipeline/private/[\w-]+"', example)
