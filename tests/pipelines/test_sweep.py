import json

import pytest

from helpers import cli, pipeline_file
from kfp_trainjob.components.config import search_space
from kfp_trainjob.contract.errors import UsageError
from messages import refused

SWEEP = """
    from kfp_trainjob.components import sweep

    def work(width, rate):
        import os
        assert (width, rate) != (2, 1.0), "out of memory"
        assert (type(width), type(rate)) == (int, float)
        with open(os.environ["KFP_TRAINJOB_OUTPUT_DIR"] + "/score.json", "w") as file:
            file.write('{"val_loss": %s}' % (width + rate))

    @dsl.pipeline
    def p() -> dict:
        space = {"width": [1, 2], "rate": [0.5, 1.0]}
        return sweep(train={"code": work, "kind": "TFJob"}, space=space).params
"""


@pytest.mark.process
def test_the_best_of_the_trials_that_did_not_crash_wins_from_compiled_yaml(call, tmp_path):
    call("compile", pipeline_file(tmp_path, SWEEP), "-o", "sweep.yaml")
    done = cli("run", "sweep.yaml", "--json", cwd=tmp_path)

    assert json.loads(done.stdout)["Output"] == {"width": 1, "rate": 0.5}
    assert "parallelismLimit: 2" in (tmp_path / "sweep.yaml").read_text()
    (report,) = tmp_path.rglob("sweep-select/report.html")
    assert "AssertionError: out of memory" in report.read_text()


@pytest.mark.parametrize("seed", range(5))
def test_a_random_search_is_seeded_within_its_ranges_and_never_repeats(seed):
    space = {"rate": {"min": 1e-5, "max": 1, "log": True}, "depth": {"min": 1, "max": 9}}
    points = search_space.draw(search_space.check(space), 50, seed)
    assert points == search_space.draw(space, 50, seed) != search_space.draw(space, 50, seed + 1)
    assert len(set(map(repr, points))) == 50
    assert all(1e-5 <= each["rate"] <= 1 and each["depth"] in range(1, 10) for each in points)
    assert 10 < sum(each["rate"] < 3e-3 for each in points) < 40


@pytest.mark.parametrize(
    ("space", "facts"),
    [
        ({"rate": 3}, ["space", "rate", 3]),
        ({"rate": {"min": 0, "max": 1, "log": True}}, ["space", "rate", 0]),
        ({"rate": {"min": 0, "max": 1}}, ["trials", search_space.MAX_TRIALS]),
        ({"a": list(range(11)), "b": list(range(10))}, [110, "trials", search_space.MAX_TRIALS]),
    ],
)
def test_a_space_that_cannot_be_searched(space, facts):
    with refused(UsageError, *facts):
        search_space.draw(search_space.check(space), 0, 0)
