"""`doctor` for the account and the pods of a real run, and the ids that those pods get."""

import os

import pytest

from helpers import write
from messages import assert_line, lines_with
from testbed import identity
from testbed.images import LAUNCHER_IMAGE, RUNTIME_IMAGE
from testbed.servers import ACCESS_KEY, SECRET_KEY, until

IMAGES = f'[images]\nlauncher = "{LAUNCHER_IMAGE}"\nruntime = "{RUNTIME_IMAGE}"\n'


@pytest.fixture
def doctor(namespace, call, tmp_path):
    """As an administrator runs it."""
    admin = namespace.api.write_kubeconfig(tmp_path / "admin", namespace=namespace.name)
    os.environ["KUBECONFIG"] = str(admin)

    def doctor(site, *words, status=0):
        path = write(tmp_path, "site.toml", site)
        return call("doctor", "--site", path, "--num-nodes", 1, *words, status=status).out

    return doctor


def test_the_rights_of_open_data_hubs_account_are_checked_and_granted(namespace, doctor):
    account = "pipeline-runner-dspa"
    namespace.api.create(f"{namespace.core}/serviceaccounts", {"metadata": {"name": account}})
    assert_line(doctor("", status=1), "error", account, "create", "--service-account")
    assert not lines_with(doctor("", "--service-account", "pipeline-runner"), account)
    assert_line(doctor("", "--service-account", "typo", status=1), "error", "typo")

    namespace.apply(namespace.manifests("rbac", "--open-data-hub"))
    assert_line(doctor(""), "ok", account)


def test_a_pytorchjob_and_a_step_share_a_new_claim(cluster, namespace, doctor):
    cluster.serve_all_kinds()
    namespace.add_claim(permissions=0o755)
    said = doctor(f'storage = "pvc://models/team"\nkind = "PyTorchJob"\n{IMAGES}', "--probe")
    assert len(lines_with(said, "ok", "probe", "pvc://models/team")) == 2
    assert [path for path in namespace.claim_folder().rglob("*") if path.is_file()] == []
    until(lambda: not namespace.leftovers(), 20)


def test_a_step_that_cannot_write_beside_the_job_is_found(namespace, doctor, tmp_path):
    if not identity.is_enforced():
        pytest.skip("only root can give pods other ids")
    namespace.add_claim(permissions=0o755)
    namespace.apply(namespace.manifests("runtime"))
    # The stock image runs as root, which without capabilities is a stranger to the job's folders.
    said = doctor('storage = "pvc://models/team"\nruntime = "kfp-trainjob"', "--probe", status=1)
    assert_line(said, "ok", "probe", "TrainJob")
    assert_line(said, "error", "probe", "Permission denied", "kfp_version")


def test_the_probe_reaches_s3_with_the_secret(namespace, s3_site, doctor, minio):
    keys = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
    namespace.add_secret("connection", keys)
    storage, s3 = s3_site["storage"], f'[s3]\nendpoint = "{minio.endpoint}"\nsecret = "connection"'
    said = doctor(f'storage = "{storage}"\n{IMAGES}{s3}', "--probe")
    assert len(lines_with(said, "ok", "probe", storage)) == 2
    prefix = storage.removeprefix("s3://models/")
    assert minio.client.list_objects_v2(Bucket="models", Prefix=prefix)["KeyCount"] == 0
