"""The compiled YAML, with each step as a pod that gets only what its platform spec asks for."""

import json
import re

import pytest

from helpers import ROOT, cli, pipeline_file, write, write_subset
from messages import EXPORTED, NOTHING_CHANGED, assert_error, assert_line, assert_names
from testbed.images import LAUNCHER_IMAGE, RUNTIME_IMAGE
from testbed.kfp_backend import Run, StepFailed
from testbed.servers import SECRET_KEY, until

IMAGES = f'[images]\nlauncher = "{LAUNCHER_IMAGE}"\nruntime = "{RUNTIME_IMAGE}"\n'


def compiled(folder, pipeline, site):
    write(folder, "site.toml", site)
    cli("compile", pipeline, "-o", "out.yaml", "--site", "site.toml", cwd=folder)
    return folder / "out.yaml"


@pytest.mark.parametrize("storage", ["pvc", "s3"])
def test_the_classifier_runs_step_by_step_as_pods(storage, namespace, real_data, request, tmp_path):
    if storage == "pvc":
        namespace.add_claim()
        write_subset(real_data, namespace.claim_folder() / "data", 3000, 500)
        root, data = "pvc://models/team-a", "pvc://models/data"
        site = f'storage = "{root}"\n{IMAGES}'
    else:
        server = request.getfixturevalue("seaweedfs")
        namespace.add_secret("mlpipeline-minio-artifact")
        root = server.new_uri()
        data = write_subset(real_data, namespace.cluster.kubelet.images.folder / "data", 3000, 500)
        s3 = f'[s3]\nendpoint = "{server.endpoint}"\nsecret = "mlpipeline-minio-artifact"\n'
        site = f'storage = "{root}"\n{IMAGES}{s3}'
    path = compiled(tmp_path, "classifier", site)

    run = Run(namespace, path, epochs=2, data_dir=str(data), gpus=1, formats=["onnx", "pt2"])
    outputs = run.execute()

    assert outputs["accuracy"] > 0.65
    assert outputs["checkpoint_uri"].startswith(root)
    assert outputs["model_uri"].startswith(root)
    assert "[node 0] epoch 2/2" in run.logs["train"]
    assert_line(run.logs["export"], EXPORTED, "pt2")
    (job,) = namespace.jobs_ever()
    assert job["spec"]["trainer"]["image"] == RUNTIME_IMAGE
    assert job["spec"]["trainer"]["resourcesPerNode"]["limits"]["nvidia.com/gpu"] == "1"
    assert "models" not in [volume["name"] for volume in run.pods["train"]["spec"]["volumes"]]

    # Artifacts are pointers, and their metadata is flat text and numbers.
    assert 0 < run.artifacts["train"]["checkpoint"]["size"] < 1000
    assert 0 < run.artifacts["export"]["model"]["size"] < 1000
    metrics = run.artifacts["evaluate"]["metrics"]["metadata"]
    assert metrics == run.parameters["evaluate"]["scores"]
    assert {type(value) for value in metrics.values()} <= {int, float}
    assert run.artifacts["train"]["checkpoint"]["metadata"] == {
        "location": outputs["checkpoint_uri"]
    }
    matrix = run.artifacts["evaluate"]["confusion_matrix"]["metadata"]["confusionMatrix"]
    assert matrix["annotationSpecs"][9] == {"displayName": "Ankle boot"}
    assert sum(sum(row["row"]) for row in matrix["rows"]) == 500
    assert SECRET_KEY not in path.read_text() + json.dumps([run.logs, run.artifacts, job])
    until(lambda: not namespace.leftovers(lease=storage == "s3"), 20)


def test_a_failed_step_ends_its_own_log_with_the_reason(namespace, tmp_path):
    path = compiled(tmp_path, "classifier", f'storage = "pvc://models"\n{IMAGES}')
    with pytest.raises(StepFailed) as failed:
        Run(namespace, path, memory="16GB").execute()
    assert_error(str(failed.value), "16GB", "16Gi")
    assert namespace.jobs_ever() == []


def test_a_stock_image_says_what_it_lacks(namespace, tmp_path):
    path = compiled(tmp_path, "classifier", 'storage = "pvc://models"\n')
    with pytest.raises(StepFailed) as failed:
        Run(namespace, path).execute()
    assert_line(str(failed.value), "kfp-trainjob", "[images]", "requirement")


def test_stock_images_install_the_sites_requirement(namespace, wheel, tmp_path):
    namespace.add_claim()
    copy = namespace.cluster.kubelet.images.wheels / wheel.name
    copy.write_bytes(wheel.read_bytes())
    pipeline_file(
        tmp_path,
        """
        import os, torch

        def net():
            return torch.nn.Linear(3, 2)

        def work(rate, tags):
            assert (rate, type(rate), tags) == (2.0, float, ['a"b', 3]), (rate, tags)
            torch.save(net().state_dict(), os.environ["KFP_TRAINJOB_OUTPUT_DIR"] + "/net.pt")

        @dsl.pipeline
        def own(rate: float = 2.0, tags: list = ['a"b', 3]) -> str:
            trained = train(code=work, params={"rate": rate, "tags": tags}, model=net)
            return export(
                checkpoint=trained.outputs["checkpoint"], formats=["safetensors"], input_shape=[3]
            ).outputs["model_uri"]
        """,
    )
    path = compiled(tmp_path, "pipe.py", f'storage = "pvc://models"\nrequirement = "{copy}"\n')
    run = Run(namespace, path)

    assert run.execute()["Output"].startswith("pvc://models/exports/")
    images = [pod["spec"]["containers"][0]["image"].partition(":")[0] for pod in run.pods.values()]
    assert images == ["python", "pytorch/pytorch"]


def test_a_retraining_of_ones_own_recurs_as_pods_through_the_server(
    namespace, kfp_api, call, tmp_path
):
    namespace.add_claim()
    rows = [
        f"{x / 9 + (x > 4) - 1},{y / 9 - 0.5},{int(x > 4)}\n" for y in range(10) for x in range(10)
    ]
    (namespace.claim_folder() / "table.csv").write_text("".join(rows * 3))
    write(tmp_path, "site.toml", f'storage = "pvc://models/team"\n{IMAGES}')
    api, results = kfp_api(), []

    def execute(run):
        content = api.files[run["pipeline_version_reference"]["pipeline_version_id"]]
        pods = Run(
            namespace, write(tmp_path, "got.yaml", content), **run["runtime_config"]["parameters"]
        )
        try:
            results.append(pods.execute()["Output"])
        except Exception as error:
            run.update(error={"message": repr(error)})
        run.update(state="FAILED" if "error" in run else "SUCCEEDED")

    api.on_run = execute
    words = ["run", ROOT / "examples/own_retrain.py", "--site", "site.toml", "--host", api.url]
    for _ in range(2):
        call(*words, "-p", "table=/kfp-trainjob/pvc/models/table.csv")

    assert_names(results[0], "accuracy", 0.9)
    assert_names(results[1], NOTHING_CHANGED)
    assert len(namespace.jobs_ever()) == 1
    mounted = namespace.claim_folder() / "team"
    assert call("checkpoints", "verify", mounted / "aliases/points").out.startswith("ok")


def test_the_gitops_manifests_pass_the_api_server(namespace, tmp_path):
    for plural in ("pipelines", "pipelineversions"):
        namespace.cluster.plane.install_crd(
            f"pipelines-7b70c7b/pipelines.kubeflow.org_{plural}.yaml"
        )
    write(
        tmp_path, "site.toml", f'storage = "pvc://models"\nnamespace = "{namespace.name}"\n{IMAGES}'
    )
    cli("compile", "retrain", "--site", "site.toml", "--manifests", "-o", "out.yaml", cwd=tmp_path)
    namespace.apply((tmp_path / "out.yaml").read_text())

    path = f"/apis/pipelines.kubeflow.org/v2beta1/namespaces/{namespace.name}/pipelineversions"
    (version,) = namespace.api.items(path)
    assert re.fullmatch("retrain-[0-9a-f]{12}", version["metadata"]["name"])
    assert version["spec"]["pipelineName"] == "retrain"
    assert "models" in json.dumps(version["spec"]["platformSpec"])
