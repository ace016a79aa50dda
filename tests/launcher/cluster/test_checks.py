"""What is found before a job starts, by a step and by `doctor`."""

import json
import os
import re

import pytest

from helpers import cli, write
from kfp_trainjob.client.cli.main import main
from messages import NOTE, assert_error, assert_line, assert_names, lines_with, suggests
from testbed.namespace import ACCOUNT
from testbed.servers import until


@pytest.fixture
def doctor(namespace, capsys):
    """Its findings by check, each as a line "level: message fix"."""
    os.environ["KUBECONFIG"] = str(namespace.kubeconfig)

    def doctor(*arguments, status=0):
        capsys.readouterr()
        assert main(["doctor", "--json", *map(str, arguments)]) == status
        found = {}
        for each in json.loads(capsys.readouterr().out):
            line = f"{each['level']}: {each['message']} {each['fix']}\n"
            found[each["check"]] = found.get(each["check"], "") + line
        return found

    return doctor


def refusal(train, namespace):
    running = train.start()
    running.finish(2)
    assert namespace.jobs_ever() == []
    assert namespace.leftovers() == []
    return running


def test_a_healthy_cluster(namespace, tmp_path):
    namespace.add_claim()
    env = {"KUBECONFIG": str(namespace.kubeconfig)}
    lines = cli("doctor", "--storage", "pvc://models", cwd=tmp_path, env=env).stdout.splitlines()
    checks = ["cluster", "trainer", "rbac", "runtime", "pvc"]
    assert [line.split()[:2] for line in lines] == [["ok", check] for check in checks]
    assert_names(lines[1], re.compile(r"v2\.\d"))


def test_an_unknown_runtime_gets_the_list_of_both_kinds(namespace, step):
    namespace.apply(namespace.manifests("runtime"))
    log = refusal(step("true", runtime="torch-distribute"), namespace).log
    # The fix names the command too, so the second kfp-trainjob is the runtime.
    assert_error(log, suggests("torch-distributed"), re.compile("kfp-trainjob(?! manifests)"))


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda _, job, __: job.update(name="Node"), "Node"),
        (
            lambda _, job, __: job["template"].pop("metadata"),
            "trainer.kubeflow.org/trainjob-ancestor-step",
        ),
        (lambda spec, *_: spec["mlPolicy"].pop("torch"), "mlPolicy.torch"),
    ],
    ids=["Node", "label", "policy"],
)
def test_a_runtime_that_would_hang(change, fault, namespace, doctor):
    assert namespace.cluster.trainer  # A real webhook may refuse these.
    namespace.add_runtime("odd", change)
    finding = doctor("--runtime", "odd", status=1)["runtime"]
    assert_line(finding, "error:", "TrainingRuntime", "odd", fault)


def test_initializers_need_a_runtime_that_has_them(namespace, step):
    train = step("true", initializers={"dataset": "hf://owner/data"})
    assert_error(refusal(train, namespace).log, "dataset-initializer", "initializers")


def test_a_gang_runtime_is_named_and_one_without_its_scheduler_warned_of(namespace, doctor):
    namespace.apply(namespace.manifests("runtime", "--gang", "volcano"))
    assert_line(doctor("--runtime", "kfp-trainjob-volcano")["runtime"], "ok:", "volcano")
    namespace.add_runtime("half", lambda spec, *_: spec.update(podGroupPolicy={"coscheduling": {}}))
    assert_line(doctor("--runtime", "half")["runtime"], "warning:", "coscheduling", "schedulerName")


def test_a_readwriteonce_claim_serves_one_machine(namespace, doctor, tmp_path):
    namespace.add_claim(mode="ReadWriteOnce")
    on_claim = ("--storage", "pvc://models")
    assert_line(doctor(*on_claim, status=1)["pvc"], "error:", "models", "ReadWriteOnce", 2)
    assert doctor(*on_claim, "--num-nodes", 1)["pvc"].startswith("ok")
    site = write(tmp_path, "site.toml", 'node_selector = { "kubernetes.io/hostname" = "a" }')
    assert doctor(*on_claim, "--site", site)["pvc"].startswith("ok")


def test_storage_that_the_pods_cannot_reach(namespace, doctor, tmp_path):
    assert_line(doctor("--storage", tmp_path, status=1)["storage"], "error:", tmp_path, "pvc://")
    found = doctor("--storage", "pvc://typo", status=1)
    assert_line(found["pvc"], "error:", "typo", "kfp-trainjob manifests pvc")


def test_s3_behind_localhost_and_a_secret_without_keys(namespace, s3_site, doctor, tmp_path):
    settings = f'[s3]\nendpoint = "{s3_site["s3"]["endpoint"]}"\nsecret = "other"'
    options = ("--site", write(tmp_path, "site.toml", settings), "--storage", s3_site["storage"])
    found = doctor(*options)
    assert_line(found["s3"], s3_site["s3"]["endpoint"], "s3.endpoint")
    assert "skipped: " in found["s3"]  # The shipped Role may read no Secret.
    assert_line(found["storage"], "ok:", s3_site["storage"])
    assert_line(doctor(*options[:3], "s3://typo", status=1)["storage"], "s3://typo", "NoSuchBucket")

    namespace.add_secret("other", {"password": "x"})
    namespace.api.write_kubeconfig(namespace.kubeconfig, namespace=namespace.name)
    assert_line(
        doctor(*options, status=1)["s3"], "error:", "Secret other", "accesskey", "secretkey"
    )


def test_the_keys_of_the_secret_are_tried(namespace, s3_site, doctor, tmp_path):
    namespace.api.write_kubeconfig(namespace.kubeconfig, namespace=namespace.name)
    namespace.add_secret("bad", {"accesskey": os.environ["AWS_ACCESS_KEY_ID"], "secretkey": "typo"})

    def found(secret, status):
        settings = f'[s3]\nendpoint = "{s3_site["s3"]["endpoint"]}"\nsecret = "{secret}"'
        site = write(tmp_path, "site.toml", settings)
        return doctor("--site", site, "--storage", s3_site["storage"], status=status)["s3"]

    assert_line(found("bad", 1), "error:", "Secret bad", "SignatureDoesNotMatch")
    # One finding is for the keys being there, and one for trying them.
    assert len(lines_with(found("s3", 0), "ok:", "Secret s3")) == 2


def test_a_missing_right_is_named_and_the_printed_role_grants_it(namespace, step):
    namespace.revoke("trainjobs", "create")
    train = step("true")
    running = refusal(train, namespace)
    account = f"system:serviceaccount:{namespace.name}:{ACCOUNT}"
    assert_error(running.log, account, "create", "trainjobs.trainer.kubeflow.org")

    namespace.apply("".join(running.lines[running.lines.index("---\n") : -1]))
    train.start().finish(0)


def test_checks_that_the_account_may_not_make_never_block_the_job(namespace, step):
    for resource in ("trainingruntimes", "clustertrainingruntimes", "persistentvolumeclaims"):
        namespace.revoke(resource)
    log = step("echo done").start().finish(0)
    assert_line(log, NOTE, re.compile("trainingruntimes"))
    assert_line(log, NOTE, "persistentvolumeclaims")


def test_a_field_that_the_server_does_not_know_is_refused_by_name(namespace, step):
    running = step(command=["true"], patch={"spec": {"suspended": True}}).start()
    running.finish(2)
    assert 'unknown field "spec.suspended"' in running.last_line
    until(lambda: not namespace.leftovers(), 20)


def test_a_patch_for_a_container_that_the_runtime_lacks(namespace, step):
    train = step("true", patch={"pod": {"spec": {"containers": [{"name": "trainer"}]}}})
    assert_error(refusal(train, namespace).log, "patch", "trainer", "node")


def test_an_administrator_is_told_of_the_namespace(namespace, doctor):
    namespace.api.write_kubeconfig(namespace.kubeconfig, namespace=namespace.name)
    assert namespace.cluster.plane
    found = doctor("-n", "typo", "--storage", "pvc://models", status=1)
    assert list(found) == ["cluster"]
    assert_line(found["cluster"], "error:", "namespace", "typo")
    restricted = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    namespace.api.patch(namespace.core, restricted)
    assert_line(doctor()["runtime"], "restricted", "kfp-trainjob manifests runtime")
