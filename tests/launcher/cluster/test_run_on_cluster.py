"""`kfp-trainjob run --cluster`: the steps here, and the job on the test cluster."""

import json
import os
import signal
import time

import pytest

from helpers import COMMAND, cli, pipeline_file, write, write_subset
from kfp_trainjob.contract import checkpoint_manifest
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from messages import INSTALLING, OWN_ERROR, assert_error, assert_line
from testbed.servers import SECRET_KEY, until


@pytest.fixture
def on_s3(namespace, minio, tmp_path):
    """The arguments and environment of a run whose storage is the S3 server."""
    assert namespace.cluster.kubelet
    namespace.add_secret()
    uri = minio.new_uri()
    site = f'storage = "{uri}"\n[s3]\nendpoint = "{minio.endpoint}"\nsecret = "s3"\n'
    write(tmp_path, "site.toml", site)
    os.environ.update(minio.env, KUBECONFIG=str(namespace.kubeconfig))
    return uri


@pytest.fixture
def on_claim(namespace, tmp_path):
    write(tmp_path, "site.toml", 'storage = "pvc://models/team"\n')
    os.environ["KUBECONFIG"] = str(namespace.kubeconfig)
    namespace.add_claim()


RUN = ("run", "--cluster", "--site", "site.toml")


@pytest.mark.slow
def test_the_classifier_trains_as_a_trainjob_on_the_stock_image(
    namespace, on_s3, minio, real_data, tmp_path
):
    data = write_subset(real_data, namespace.cluster.kubelet.images.folder / "data", 3000, 500)
    done = cli(
        *RUN, "classifier", "-p", f"data_dir={data}", "-p", "epochs=2", "--json", cwd=tmp_path
    )

    outputs = json.loads(done.stdout)
    assert outputs["accuracy"] > 0.65
    assert {"manifest.json", "model.onnx"} <= set(minio.keys(outputs["model_uri"]))
    assert minio.keys(outputs["checkpoint_uri"]) == [
        checkpoint_manifest.TRAINED_ON,
        "manifest.json",
        "model.safetensors",
    ]
    assert Committed.open(outputs["checkpoint_uri"]).manifest.details.step == 30
    assert_line(done.stderr, "[node 1]", INSTALLING, "safetensors", "boto3")
    assert "[node 0] epoch 2/2  step 30/30" in done.stderr
    (job,) = namespace.jobs_ever()
    assert "image" not in job["spec"]["trainer"]
    assert job["spec"]["trainer"]["resourcesPerNode"]["limits"] == {"memory": "4Gi"}
    assert SECRET_KEY not in json.dumps(job) + done.stderr
    until(lambda: not namespace.leftovers(), 20)


def test_text_survives_kubernetes_and_pods_are_as_promised(namespace, on_claim, tmp_path):
    write(
        tmp_path,
        "look.py",
        """
        import json, os, shutil, sys
        seen = {
            "args": sys.argv[1:], "env": os.environ["TEXT"], "uid": os.getuid(),
            "sh": shutil.which("sh"), "tools": "/opt/tools" in os.get_exec_path(),
            "params": json.loads(os.environ["KFP_TRAINJOB_PARAMS"]),
            "shm": shutil.disk_usage("/dev/shm").total, "world": os.environ["WORLD_SIZE"],
            "cache": os.environ["KFP_TRAINJOB_CACHE"],
        }
        os.chdir(os.environ["KFP_TRAINJOB_OUTPUT_DIR"])
        with open(f"{os.environ['RANK']}.json", "w") as file:
            json.dump(seen, file)
        """,
    )
    text = "$(PET_NNODES) $$ $(KFP_TRAINJOB_CACHE) ${local_rank} 'python3' \"é\""
    pipeline_file(
        tmp_path,
        f"""
        @dsl.pipeline
        def look(text: str) -> str:
            return train(
                code="look.py", args=[text, {text!r}], num_nodes=2,
                env={{"TEXT": text, "PATH": "/opt/tools:$PATH"}},
                params={{"n": 3, "none": None, "text": text}}, resources_per_node={{"cpu": 4}},
            ).outputs["checkpoint_uri"]
        """,
    )
    uri = json.loads(cli(*RUN, "pipe.py", "-p", f"text={text}", "--json", cwd=tmp_path).stdout)[
        "Output"
    ]

    assert uri.startswith("pvc://models/team/")
    seen = json.loads(
        (namespace.claim_folder() / uri.removeprefix("pvc://models/") / "1.json").read_text()
    )
    assert seen.pop("shm") > 64 * 2**20
    # Only in `env` is a reference to a variable expanded.
    expanded = text.replace("$(PET_NNODES)", "2").replace(
        "$(KFP_TRAINJOB_CACHE)", seen.pop("cache")
    )
    assert seen == {
        "args": [text, text],
        "env": expanded,
        "params": {"n": 3, "none": None, "text": text},
        "uid": 0,  # The stock runtime and its image name no user.
        "sh": "/usr/bin/sh",
        "tools": True,
        "world": "2",
    }


def test_a_rank_that_raises_fails_the_run_without_crash_loops(namespace, on_claim, start, tmp_path):
    pipeline_file(
        tmp_path,
        """
        def work():
            import torch, torch.distributed as dist
            dist.init_process_group("gloo")
            dist.barrier()
            if dist.get_rank() == 1:
                print("about to raise")
                raise ValueError("bad batch on rank one")
            dist.all_reduce(torch.ones(1))

        @dsl.pipeline
        def broken():
            train(code=work, num_nodes=2)
        """,
    )
    running = start(COMMAND, *RUN, "pipe.py")
    running.expect("[node 1] about to raise")
    raised = time.monotonic()
    log = running.finish(1)

    assert time.monotonic() - raised < 30
    *_, cause, verdict = log.splitlines()
    assert cause == "ValueError: bad batch on rank one"
    assert_error(verdict, "rank 1", "node 1", "code 1", OWN_ERROR)
    assert len(namespace.jobs_ever()) == 1
    until(lambda: not namespace.leftovers(), 45)
    assert not list(namespace.folder.rglob("manifest.json"))


SLEEPER = """
    @dsl.pipeline
    def sleeper():
        train(command=["sh", "-c", "echo started; sleep 600"])
"""


def test_ctrl_c_deletes_the_job(namespace, on_claim, start, tmp_path):
    running = start(COMMAND, *RUN, pipeline_file(tmp_path, SLEEPER))
    running.expect("[node 0] started")
    os.killpg(running.process.pid, signal.SIGINT)
    running.finish(130)
    until(lambda: not namespace.leftovers(), 20)


def test_a_namespaced_runtime_wins_and_keeps_none_of_its_args(namespace, on_claim, tmp_path):
    own = {"args": ["--old"], "env": [{"name": "FROM", "value": "ours"}]}
    namespace.add_runtime("torch-distributed", lambda _, __, pod: pod["containers"][0].update(own))
    pipeline_file(
        tmp_path,
        """
        @dsl.pipeline
        def echo():
            train(command=["sh", "-c", 'echo "runtime: $FROM, args: $#"', "sh"])
        """,
    )
    assert "[node 0] runtime: ours, args: 0" in cli(*RUN, "pipe.py", cwd=tmp_path).stderr


def test_a_claim_is_refused_when_a_step_here_would_have_to_read_it(namespace, on_claim, tmp_path):
    done = cli(*RUN, "classifier", cwd=tmp_path, status=2)
    assert_error(done.stderr, "pvc://models/team", "s3://", "--cluster")
    assert namespace.jobs_ever() == []
