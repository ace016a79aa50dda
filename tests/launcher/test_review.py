"""`jobs check`, without a cluster."""

import copy
import json
import random
import runpy

import pytest
import yaml

from helpers import ROOT, upstream_examples
from kfp_trainjob import Error
from kfp_trainjob.launcher import review
from kfp_trainjob.launcher.review import document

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


# As their README has it.
EXPECTED = {
    "pytorchjob-container-name": ("error", ["The Worker's container must be named pytorch"]),
    "pytorchjob-endless-restarts": ("warning", ["backoffLimit, a crash restarts for ever"]),
    "tfjob-no-replica-map": ("error", ["spec.Worker: It belongs under spec.tfReplicaSpecs"]),
    "tfjob-old-field": ("warning", ["belongs under runPolicy", "as train(manifest=) does"]),
    "mpijob-no-mpirun": ("warning", ["Without mpirun, only the launcher runs the script"]),
    "rayjob-workers-misplaced": ("error", ["under spec.rayClusterSpec", "have no workers"]),
    "trainjob-plain-python": ("warning", ["no RANK or WORLD_SIZE", "torchrun"]),
    "trainjob-placeholder": ("error", ["The placeholder"] * 2),
    "runtime-never-starts": (
        "error",
        ["job must be named node", "container must be named node", "trainer label is missing"],
    ),
    "trainjob-v2.1-with-script": ("note", []),
}


@pytest.mark.parametrize("path", sorted(INPUTS.glob("*.yaml")), ids=lambda path: path.stem)
def test_each_vendors_fault_is_found_however_the_file_is_saved(path, check):
    level, words = EXPECTED[path.stem]
    status, text = 2 * (level == "error"), path.read_text()
    found = check(path, status)
    said = " ".join("{field}: {message} {fix}".format(**each) for each in found)
    assert min((each["level"] for each in found), key=["error", "warning", "note"].index) == level
    assert [word for word in words if said.count(word) < words.count(word)] == []
    assert all(0 < each["line"] <= text.count("\n") and each["fix"] for each in found)

    assert check(text.replace("\n", "\r\n").encode("utf-8-sig"), status) == found
    assert check(text.encode("utf-16"), status) == found
    as_json = json.dumps({"kind": "List", "items": list(yaml.safe_load_all(text))}, indent="\t")
    assert {each["field"] for each in check(as_json, status)} == {each["field"] for each in found}


def test_placeholders_are_given_with_their_lines(check):
    path = INPUTS / "trainjob-placeholder.yaml"
    lines = path.read_text().splitlines()
    for each in check(path, 2):
        assert each["message"].split()[2] in lines[each["line"] - 1]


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
        (RAY, "2.43.0-gpu", "2.9.0", "error", "It has Ray 2.9.0, and rayVersion has 2.43.0"),
        (RAY, "Finishes: true", "Finishes: false", "warning", "The cluster is never shut down"),
        (RAY, "  rayClusterSpec:", "rayClusterSpec:", "error", "It belongs under spec"),
        (RAY, "python a.py", "python <your script>", "error", "The placeholder <your script>"),
        (RAY, "ray.io/v1", "ray.io/v1alpha1", "error", "No current operator serves"),
        (RAY, "{name: a}", "{name: My_Job}", "error", "so it would never start"),
        (TORCH, 'nprocPerNode: "1"', "nprocPerNode: 1", "error", "must be text"),
        (TORCH, "-m, torch.distributed.run, ", "", "warning", "but no LOCAL_RANK"),
        (TORCH, "replicas: 1", "replica: 1", "error", "no such field"),
        (TORCH, "  name: count-ranks", "  labels: {}", "error", "It has no name"),
        (TORCH, "volumes: [{name: script", "volumes: [{name: x", "error", "has no volume script"),
        (TORCH, "kind: ConfigMap", "kind: configmap", "error", "There is no kind configmap"),
        (TORCH, "Never", "never", "error", "It is 'never'"),
        (TORCH, "run, ", "run, --standalone, ", "warning", "each of the 2 pods trains alone"),
        (TORCH, "run, ", "run, --nnodes=3, ", "warning", "so it hangs"),
        (TORCH, "python3, -m,", "python3 -m,", "error", "No shell reads it"),
        (TORCH, "image: pytorch/", "image: gcr.io/PROJECT_ID/", "error", "placeholder PROJECT_ID"),
        (TORCH, "replicas: 1", "replicas: {{ .n }}", "error", "still a template"),
        (RAY, "h, ", "h, resources: {limits: {memory: 16GB}}, ", "error", "16GB is no amount"),
        (RAY, "h, ", "h, resources: {limits: {memory: 512m}}, ", "warning", "thousandths"),
        (RAY, "h, ", "h, resources: {requests: {a.com/gpu: 1}}, ", "error", "and has none"),
        (
            RAY,
            "{containers",
            "{resources: {limits: {a.com/gpu: 1}}, containers",
            "error",
            "no GPUs",
        ),
        (TORCH, "Worker: *role", "Master: *role", "error", "It is there twice"),
    ],
    ids=lambda value: value[:20].strip(),
)
def test_one_change_to_a_sound_manifest_is_one_kind_of_finding(
    text, old, new, level, expected, check
):
    assert check(text) == []
    found = check(text.replace(old, new), 2 * (level == "error"))
    assert [each for each in found if expected in each["message"] and each["level"] == level]


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(30)
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#" * (2**20 + 1), "over the limit of 1 MiB"),
        ("[" * 100_000, "nested more than 64 levels"),
        ("[" * 100_000 + "]" * 100_000, "nested more than 64 levels"),
        (BOMB, "with its aliases it has over 100,000 values"),
        ("a: &a [*a]", "inside itself"),
        ("# nothing\n---\n", "it is empty"),
        ("just text", "is no Kubernetes object"),
        ("a:\n\tb: 1", "line 2, is not YAML"),
        ("```yaml\na: 1\n```", "Remove the ``` on line 1"),
        ("a:\xa0b\nc: d", "Line 1 has a no-break space"),
        (b"a: \xe9\n", "line 1, is not UTF-8"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_what_cannot_be_read_is_refused(text, expected, check):
    assert expected in check(text, 2)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_no_damage_to_a_manifest_gives_a_traceback():
    rng, odd = random.Random(0), [None, "", "x", 0, -1, True, [], {}, ["x"], [{}], {"x": 1}]
    texts = [RAY, TORCH, *(path.read_text() for path in sorted(INPUTS.glob("*.yaml")))]
    samples, refused = [list(yaml.safe_load_all(text)) for text in texts], 0
    for _ in range(2000):
        bodies = copy.deepcopy(rng.choice(samples))
        holder, key = rng.choice(list(places(bodies)))
        holder[key] = rng.choice(odd)
        try:
            found = review.review(document.parse(json.dumps(bodies), "job.json"))
        except Error:
            continue
        refused += any(each.level == "error" for each in found)
    assert refused > 1000


def test_the_shipped_fields_are_those_of_the_crds():
    derive = runpy.run_path(str(ROOT / "scripts/derive_fields.py"))["derive"]
    shipped = (ROOT / "launcher/review/fields.json").read_text()
    assert derive() == shipped, "Run `make fields`."
