"""The same trainings as pods of the test cluster, with S3 storage."""

import os

import pytest

from helpers import ROOT, write
from testbed.images import FRAMEWORKS_IMAGE
from testbed.servers import until


@pytest.mark.parametrize(
    ("pipeline", "kind", "trained"),
    [
        ("keras_workers", "TFJob", "[worker 0] Trained on 2 workers."),
        ("keras_servers", "TFJob", "[chief] Trained with the weights on /job:ps/"),
        ("mpi", "MPIJob", "Trained on 2 ranks."),
    ],
    ids=lambda value: value.split()[0],
)
def test_the_example_learns(pipeline, kind, trained, namespace, minio, run, tmp_path):
    namespace.cluster.serve_all_kinds()
    namespace.add_secret()
    site = f"""
        storage = "{minio.new_uri()}"
        images = {{ tensorflow = "{FRAMEWORKS_IMAGE}", mpi = "{FRAMEWORKS_IMAGE}" }}
        s3 = {{ endpoint = "{minio.endpoint}", secret = "s3" }}
    """
    os.environ.update(minio.env, KUBECONFIG=str(namespace.kubeconfig))
    options = ["--cluster", "--site", write(tmp_path, "site.toml", site)]
    accuracy, log = run(f"{ROOT}/examples/kinds/pipelines.py:{pipeline}", *options)

    assert accuracy > 0.93
    assert trained in log
    assert [job["kind"] for job in namespace.jobs_ever()] == [kind]
    until(lambda: not namespace.leftovers(), 30)
