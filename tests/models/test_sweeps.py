from helpers import ROOT


def test_a_recipes_trial_crashes_and_the_winner_alone_is_scored_and_exported(run, tmp_path):
    outputs, log = run(ROOT / "examples/own_sweep.py", widths="[1, -1, 32, 2]")
    assert (outputs["params"], outputs["accuracy"] > 0.9) == ({"width": 32}, True)
    assert "Trial 2 has failed, and the sweep goes on." in log
    assert (log.count("Evaluated "), len(list(tmp_path.glob("*/exports/*")))) == (1, 1)


def test_the_built_in_sweep(run, small_data):
    space = '{"learning_rate": [0.0001, 0.05]}'
    outputs, _ = run("sweep", space=space, epochs=1, data_dir=small_data)
    assert (outputs["params"], outputs["accuracy"] > 0.5) == ({"learning_rate": 0.05}, True)
