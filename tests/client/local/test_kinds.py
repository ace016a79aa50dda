"""The kinds of job on this computer, as far as they need no other framework."""

import json

import numpy
import pytest

from helpers import ROOT, cli, pipeline_file, run_json, write

pytestmark = pytest.mark.process


def test_a_manifest_runs_locally_with_its_config_map(tmp_path):
    uri = run_json(f"{ROOT}/examples/kinds/pipelines.py:own_manifest", cwd=tmp_path)["Output"]
    assert (tmp_path / uri / "ranks.txt").read_text() == "2\n"


def test_a_tfjob_is_wired_and_any_framework_is_scored_and_exported_by_a_function(tmp_path):
    write(
        tmp_path,
        "work.py",
        """
        import json, os, time
        import numpy

        def load(folder):
            return lambda rows: rows @ numpy.load(folder / "weights.npy")

        def data():
            return numpy.eye(3, dtype="float32"), numpy.array([0, 1, 1])

        if __name__ == "__main__":
            config = json.loads(os.environ["TF_CONFIG"])
            if config["task"]["type"] != "chief":
                time.sleep(600)
            print({role: len(hosts) for role, hosts in config["cluster"].items()})
            numpy.save(os.environ["KFP_TRAINJOB_OUTPUT_DIR"] + "/weights.npy", numpy.eye(3))
        """,
    )
    pipeline_file(
        tmp_path,
        """
        @dsl.pipeline
        def p() -> float:
            trained = train(code="work.py", num_nodes=2, parameter_servers=1).outputs["checkpoint"]
            export(checkpoint=trained, load="work:load", input_shape=[3])
            return evaluate(checkpoint=trained, load="work:load", data="work:data").outputs["score"]
        """,
    )
    done = cli("run", "pipe.py", "--json", cwd=tmp_path)

    assert json.loads(done.stdout)["Output"] == 2 / 3
    assert "[chief] {'chief': 1, 'worker': 2, 'ps': 1}" in done.stderr
    (exported,) = tmp_path.glob("*/exports/*/weights.npy")
    assert (numpy.load(exported) == numpy.eye(3)).all()
