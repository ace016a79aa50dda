"""Each Trainer release's real schema, on a real API server."""

import os

import pytest

from helpers import cli, pipeline_file, write
from testbed import install
from testbed.cluster import Cluster, Namespace
from testbed.servers import until

FIELDS = {
    "v2.0.0": "podSpecOverrides",
    "v2.1.0": "podTemplateOverrides",
    "v2.2.1": "runtimePatches",
    "v2.3.0": "runtimePatches",
}


@pytest.fixture(scope="module", params=install.TRAINER_TAGS)
def release(request, images, tmp_path_factory):
    if request.param == "v2.3.0":
        yield request.param, request.getfixturevalue("cluster")
        return
    cluster = Cluster(tmp_path_factory.mktemp("cluster"), images, request.param)
    yield request.param, cluster
    cluster.stop()


def test_the_manifest_is_accepted_and_its_volumes_reach_the_pods(release, tmp_path):
    tag, cluster = release
    namespace = Namespace(cluster)
    claim = namespace.add_claim()
    os.environ["KUBECONFIG"] = str(namespace.kubeconfig)
    site = """
        storage = "pvc://models"
        queue = "team-a"
        labels = { team = "a" }
        tolerations = [{ key = "gpu", operator = "Exists" }]
    """
    write(tmp_path, "site.toml", site)
    pipeline_file(
        tmp_path,
        """
        @dsl.pipeline
        def p():
            script = 'echo $WORLD_SIZE > "$KFP_TRAINJOB_OUTPUT_DIR/world"'
            train(command=["sh", "-c", script], resources_per_node={"gpu": 2, "memory": "1Gi"})
        """,
    )
    cli("run", "pipe.py", "--cluster", "--site", "site.toml", cwd=tmp_path)

    assert [path.read_text() for path in claim.rglob("final/world")] == ["2\n"]
    (stored,) = namespace.jobs_ever()
    for kept in ("claimName", "configMap", "/dev/shm", "Memory", "Exists"):
        assert kept in str(stored["spec"][FIELDS[tag]])
    assert stored["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "team-a"
    assert stored["metadata"]["labels"]["team"] == "a"
    until(lambda: not namespace.leftovers(), 20)

    if tag == "v2.0.0":
        write(tmp_path, "site.toml", 'storage = "pvc://models"\npull_secrets = ["registry"]')
        log = cli(
            "run", "pipe.py", "--cluster", "--site", "site.toml", cwd=tmp_path, status=2
        ).stderr
        assert "Trainer v2.0 cannot set imagePullSecrets" in log
