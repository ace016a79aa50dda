"""`jobs check`, without a cluster."""

import copy
import json
import random
import re
import runpy

import pytest
import yaml

from helpers import ROOT, upstream_examples
from kfp_trainjob import Error
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.launcher.lint import document
from kfp_trainjob.launcher.manifests import user_manifest
from kfp_trainjob.launcher.manifests.review import review
from messages import EMPTY, WARNING, assert_error, assert_names, names, refused, suggests
from testbed.controlplane import upstream

INPUTS = ROOT / "tests/inputs/manifests"


@pytest.fixture
def check(call, tmp_path):
    def check(source, status=0):
        if isinstance(source, str | bytes):
            content = source.encode() if isinstance(source, str) else source
            (source := tmp_path / "job.yaml").write_bytes(content)
        printed = call("jobs", "check", source, "--offline", "--json", status=status)
        return json.loads(printed.out) if printed.out else printed.err

    return check


# As their README has it: the worst level, then the end of each finding's field and its facts.
EXPECTED = {
    "pytorchjob-container-name": (
        "error",
        [("Worker.template.spec.containers[0].name", "pytorch")],
    ),
    "pytorchjob-endless-restarts": ("warning", [("restartPolicy", "runPolicy.backoffLimit")]),
    "tfjob-no-replica-map": ("error", [("spec.Worker", "spec.tfReplicaSpecs")]),
    "tfjob-old-field": ("warning", [("spec.cleanPodPolicy", "runPolicy", "train(manifest=)")]),
    "mpijob-no-mpirun": ("warning", [("command", "mpirun")]),
    "rayjob-workers-misplaced": ("error", [("workerGroupSpecs", "spec.rayClusterSpec", "workers")]),
    "trainjob-plain-python": ("warning", [("command", "RANK", "WORLD_SIZE", "torchrun")]),
    "trainjob-placeholder": ("error", [("namespace", "<project>"), ("image", "REPLACE_ME")]),
    "runtime-never-starts": (
        "error",
        [
            ("replicatedJobs[0].name", "node"),
            ("containers[0].name", "node"),
            ("labels", "trainer.kubeflow.org/trainjob-ancestor-step"),
        ],
    ),
    "trainjob-v2.1-with-script": ("note", [("podTemplateOverrides", "v2.1")]),
    "jobset-rule-name": ("none", []),
    "special-token-argument": ("none", []),
    "pytorchjob-fixed-node-rank": ("warning", [("command", "node rank 0", 3)]),
    "pytorchjob-variable-without-shell": ("warning", [("command[1]", "${RANK}", "$(RANK)")]),
}


def assert_found(found, field, *facts):
    """A finding is at this field, and its own text has the facts."""
    there = [f"{each['message']} {each['fix']}" for each in found if each["field"].endswith(field)]
    assert there, found
    assert not facts or any(names(text, *facts) for text in there), there


@pytest.mark.parametrize("path", sorted(INPUTS.glob("*.yaml")), ids=lambda path: path.stem)
def test_each_vendors_fault_is_found_however_the_file_is_saved(path, check):
    level, expected = EXPECTED[path.stem]
    status, text = 2 * (level == "error"), path.read_text()
    found = check(path, status)
    order = ["error", "warning", "note", "none"]
    assert min([*(each["level"] for each in found), "none"], key=order.index) == level
    for finding in expected:
        assert_found(found, *finding)
    assert all(0 < each["line"] <= text.count("\n") and each["fix"] for each in found)

    assert check(text.replace("\n", "\r\n").encode("utf-8-sig"), status) == found
    assert check(text.encode("utf-16"), status) == found
    as_json = json.dumps({"kind": "List", "items": list(yaml.safe_load_all(text))}, indent="\t")
    assert {each["field"] for each in check(as_json, status)} == {each["field"] for each in found}


def test_placeholders_are_given_with_their_lines(check):
    path = INPUTS / "trainjob-placeholder.yaml"
    lines = path.read_text().splitlines()
    for each, placeholder in zip(check(path, 2), ["<project>", "REPLACE_ME"], strict=True):
        assert placeholder in lines[each["line"] - 1]
        assert_names(each["message"], placeholder)


@pytest.mark.parametrize("path", upstream_examples())
def test_upstreams_examples_have_no_errors(path, check):
    assert [each for each in check(path) if each["level"] == "error"] == []


RAY = """
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: a}
spec:
  entrypoint: python a.py
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.43.0
    headGroupSpec:
      template: {spec: {containers: [{name: h, image: "rayproject/ray:2.43.0"}]}}
    workerGroupSpecs:
      - groupName: w
        template: {spec: {containers: [{name: w, image: "rayproject/ray:2.43.0-gpu"}]}}
"""
TORCH = (ROOT / "examples/kinds/job.yaml").read_text()


@pytest.mark.parametrize(
    ("text", "old", "new", "level", "expected"),
    [
        (RAY, "2.43.0-gpu", "2.9.0", "error", ["image", "2.9.0", "rayVersion", "2.43.0"]),
        (RAY, "Finishes: true", "Finishes: false", "warning", ["shutdownAfterJobFinishes", "true"]),
        (RAY, "  rayClusterSpec:", "rayClusterSpec:", "error", ["rayClusterSpec", "spec"]),
        (RAY, "python a.py", "python <your script>", "warning", ["entrypoint", "<your script>"]),
        (RAY, "ray.io/v1", "ray.io/v1alpha1", "error", ["apiVersion", "RayJob", "ray.io/v1"]),
        (RAY, "{name: a}", "{name: My_Job}", "error", ["metadata.name", 47]),
        (TORCH, 'nprocPerNode: "1"', "nprocPerNode: 1", "error", ["nprocPerNode", 1]),
        (TORCH, "-m, torch.distributed.run, ", "", "warning", ["command", "LOCAL_RANK"]),
        (TORCH, "replicas: 1", "replica: 1", "error", ["replica", suggests("replicas")]),
        (TORCH, "  name: count-ranks", "  labels: {}", "error", ["metadata.name"]),
        (
            TORCH,
            "volumes: [{name: script",
            "volumes: [{name: x",
            "error",
            ["volumeMounts[0].name", "script", "volumes"],
        ),
        (TORCH, "kind: ConfigMap", "kind: configmap", "error", ["kind", "configmap", "ConfigMap"]),
        (TORCH, "Never", "never", "error", ["restartPolicy", suggests("Never")]),
        (TORCH, "run, ", "run, --standalone, ", "warning", ["command", "--standalone", 2]),
        (TORCH, "run, ", "run, --nnodes=3, ", "warning", ["command", "--nnodes", 3, 2]),
        (TORCH, "run, ", "run, --master_addr=localhost, ", "warning", ["command", "localhost"]),
        (TORCH, "run, ", "run, --rdzv-endpoint, '127.0.0.1:1', ", "warning", ["command", 2]),
        (TORCH, "run, ", "run, --node-rank, '1', ", "warning", ["command", "node rank 1"]),
        (TORCH, "run, ", "run, --rdzv_backend, c10d, ", "warning", ["command", "--rdzv_endpoint"]),
        (TORCH, "run, ", "run, --nproc_per_nod3=1, ", "warning", ["command", "--nproc_per_node"]),
        (TORCH, "run, ", "run, python, ", "warning", ["command", "python", "--no-python"]),
        (TORCH, "python3, -m,", "python3 -m,", "error", ["command"]),
        (TORCH, "image: pytorch/", "image: gcr.io/PROJECT_ID/", "error", ["image", "PROJECT_ID"]),
        (TORCH, "replicas: 1", "replicas: {{ .n }}", "error", ["replicas", "helm template"]),
        (RAY, "h, ", "h, resources: {limits: {memory: 16GB}}, ", "error", ["memory", "16GB"]),
        (RAY, "h, ", "h, resources: {limits: {memory: 512m}}, ", "warning", ["memory", "512Mi"]),
        (RAY, "h, ", "h, resources: {requests: {a.com/gpu: 1}}, ", "error", ["gpu", "limits"]),
        (
            RAY,
            "{containers",
            "{resources: {limits: {a.com/gpu: 1}}, containers",
            "error",
            ["spec.resources", "container"],
        ),
        (TORCH, "Worker: *role", "Master: *role", "error", ["pytorchReplicaSpecs.Master"]),
    ],
    ids=lambda value: str(value)[:20].strip(),
)
def test_one_change_to_a_sound_manifest_is_one_kind_of_finding(
    text, old, new, level, expected, check
):
    assert check(text) == []
    found = check(text.replace(old, new), 2 * (level == "error"))
    assert_found([each for each in found if each["level"] == level], *expected)


@pytest.mark.parametrize(
    ("text", "old", "new"),
    [
        (RAY, "h, ", "h, command: [echo 123], "),
        (RAY, "h, ", "h, volumeMounts: [{name: ray-token, mountPath: /token}], "),
        (RAY, "a.py", "a.py --separator <end_of_turn> --name YOUR_TURN"),
        (TORCH, "run, ", "run, '--node_rank=$(RANK)', '--master_addr=$(MASTER_ADDR)', "),
        (TORCH, "run, ", "run, a.py, --node_rank=0, --master_addr=localhost, --standalone, "),
    ],
    ids=["ray's shell", "ray's volume", "tokens", "variables", "the script's options"],
)
def test_what_works_on_a_cluster_is_no_error(text, old, new, check):
    assert old in text
    found = check(text.replace(old, new))
    assert not found or "YOUR_TURN" in new


@pytest.mark.parametrize(
    ("text", "old", "new"),
    [
        (RAY, "  entrypoint:", "  ofANewerRelease: {a: 1}\n  entrypoint:"),
        (RAY, "  entrypoint:", "  entrypointNumTpus: 1\n  entrypoint:"),
        (RAY, "ray:2.43.0-gpu", 'ray:2.43.0-gpu", ofANewerRelease: "1'),
    ],
    ids=["unknown", "like a typo", "in a container"],
)
def test_a_field_that_a_newer_release_may_have_is_left_to_the_server(text, old, new, capsys):
    (job,) = user_manifest.read(text.replace(old, new), "job.yaml", log_warnings=True)
    assert job == yaml.safe_load(text.replace(old, new))
    assert_names(capsys.readouterr().err, WARNING, re.compile("ofANewerRelease|entrypointNumTpus"))


@pytest.mark.parametrize("name", [n for n, (level, _) in EXPECTED.items() if level == "error"])
def test_a_certain_fault_blocks_train(name):
    with refused(UsageError, "job.yaml", re.compile(r"line \d+")):
        user_manifest.read((INPUTS / f"{name}.yaml").read_text(), "job.yaml")


def test_what_trainers_webhooks_refuse_is_found_offline(check):
    runtime = upstream("runtimes/trainer-v2.3.0/torch_distributed.yaml")
    runtime["spec"]["template"]["spec"]["replicatedJobs"][0]["replicas"] = 2
    assert_found(check(json.dumps(runtime), 2), "replicatedJobs[0].replicas", 1)
    job = yaml.safe_load((INPUTS / "special-token-argument.yaml").read_text())
    job["spec"]["runtimePatches"] = [{"manager": "mine"}]
    assert_found(check(json.dumps(job), 2), "runtimePatches[0].manager", "mine")
    job["spec"]["runtimePatches"] = [{"manager": "example.com/mine"}]
    assert check(json.dumps(job)) == []


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(30)
)


@pytest.mark.parametrize(
    ("text", "facts"),
    [
        ("#" * (2**20 + 1), ["1 MiB"]),
        ("[" * 100_000, [64]),
        ("[" * 100_000 + "]" * 100_000, [64]),
        (BOMB, ["100,000"]),
        ("a: &a [*a]", ["alias", "line 1"]),
        ("# nothing\n---\n", [EMPTY]),
        ("just text", ["line 1", "Kubernetes"]),
        ("a:\n\tb: 1", ["line 2", "YAML"]),
        ("```yaml\na: 1\n```", ["```", "line 1"]),
        ("a:\xa0b\nc: d", [re.compile(r"[Ll]ine 1\b"), "no-break space"]),
        (b"a: \xe9\n", ["line 1", "UTF-8"]),
    ],
    ids=lambda value: str(value)[:12],
)
def test_what_cannot_be_read_is_refused(text, facts, check):
    assert_error(check(text, 2), "job.yaml", *facts)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_no_damage_to_a_manifest_gives_a_traceback():
    rng, odd = random.Random(0), [None, "", "x", 0, -1, True, [], {}, ["x"], [{}], {"x": 1}]
    texts = [RAY, TORCH, *(path.read_text() for path in sorted(INPUTS.glob("*.yaml")))]
    samples, blocked = [list(yaml.safe_load_all(text)) for text in texts], 0
    for _ in range(2000):
        bodies = copy.deepcopy(rng.choice(samples))
        holder, key = rng.choice(list(places(bodies)))
        holder[key] = rng.choice(odd)
        try:
            found = review(document.parse(json.dumps(bodies), "job.json"))
        except Error:
            continue
        blocked += any(each.level == "error" for each in found)
    assert blocked > 1000


def test_the_shipped_fields_are_those_of_the_crds():
    derive = runpy.run_path(str(ROOT / "scripts/derive_fields.py"))["derive"]
    shipped = (ROOT / "launcher/lint/fields.json").read_text()
    assert derive() == shipped, "Run `make fields`."


def trainjob(script, **more):
    trainer = {"numNodes": 2, "command": ["bash", "-c", script], **more}
    spec = {"runtimeRef": {"name": "torch-distributed"}, "trainer": trainer}
    head = {"apiVersion": "trainer.kubeflow.org/v1alpha1", "kind": "TrainJob"}
    return yaml.safe_dump({**head, "metadata": {"name": "a"}, "spec": spec})


@pytest.mark.parametrize(
    ("script", "fact"),
    [
        ("torchrun --rdzv-backend=c10d a.py", "--rdzv_endpoint"),
        ("torchrun", "script"),
        ("cd /a && torchrun --nnodes 2\n  a.py", "script"),
        ("torchrun --nodes 2 a.py", "--nnodes"),
        ("A=1 /bin/torchrun --tee 3 python3 a.py", "python3"),
    ],
)
def test_a_torchrun_line_that_cannot_work_is_warned_of(script, fact, check):
    found = check(trainjob(script))
    assert [each["level"] for each in found] == ["warning"]
    assert_found(found, "command", fact)


@pytest.mark.parametrize(
    "script",
    [
        "which torchrun; torchrun --help",
        "torchrun --nproc-per-node $(nvidia-smi -L | wc -l) \\\n -r 3 --max-r=1 -m a --own",
        "torchrun --no-python python a.py",
        "torchrun --rdzv_backend c10d $MORE a.py",
        "PET_RDZV_ENDPOINT=a:1 torchrun --rdzv_backend c10d a.py",
        "torchrun --rdzv_backend c10d --rdzv_endpoint $PET_MASTER_ADDR a.py",
    ],
)
def test_a_torchrun_line_that_may_work_is_no_finding(script, check):
    assert check(trainjob(script)) == []


def test_an_endpoint_may_come_from_a_variable_or_the_operator(check):
    variables = [{"name": "PET_RDZV_ENDPOINT", "value": "a:1"}]
    assert check(trainjob("torchrun --rdzv_backend c10d a.py", env=variables)) == []
    elastic = TORCH.replace("run, ", "run, --rdzv_backend=c10d, ")
    assert check(elastic.replace("  nprocPerNode:", "  elasticPolicy: {}\n  nprocPerNode:")) == []
