"""An unfinished training goes on from its stored state, to the result that its release reached."""

import hashlib
import os
import runpy
from pathlib import Path

import pytest
from compatibility import samples
from compatibility.internals import UsageError
from compatibility.samples import close_to
from golden_samples import outputs

from kfp_trainjob.trainer import load_model
from messages import assert_error, refused


def _job_name(runs, run_id):
    """Return the name that a local run's train step gives its job, which depends on its folder."""
    key = f"{run_id} {runs}/{run_id}/train/checkpoint"
    return f"train-{hashlib.sha256(key.encode()).hexdigest()[:16]}"


def _rename_job(sample):
    """Give the job the name that its release would have given it in the sample's new folder."""
    about, jobs = sample.expected["resume"], sample.storage / "checkpoints"
    old_runs, run_id = Path(sample.expected["home"], about["runs"]), about["run_id"]
    assert _job_name(old_runs, run_id) == about["job"]
    return (jobs / about["job"]).rename(jobs / _job_name(sample.folder / about["runs"], run_id))


def _resume(sample, command, **which):
    about = sample.expected["resume"]
    os.chdir(sample.project)
    uri = command(*about["command"], "--resume", about["run_id"])["Output"]
    state = load_model(uri, **which).state_dict()
    assert state.keys() == about["weights"].keys()
    for key, recorded in about["weights"].items():
        assert outputs.rounded(state[key]) == close_to(recorded), key
    return uri


@pytest.mark.process
@pytest.mark.parametrize("name", samples.named("recipe-unfinished"))
def test_a_users_recipe_resumes_and_reaches_the_recorded_weights(sample, command):
    """The recipe is preempted at step 7, so a job that starts again from step 0 fails."""
    job = _rename_job(sample)
    assert _resume(sample, command) == str(job / "final")


def _assert_script_resumes(sample, command):
    """The script's log has its earlier epochs, and the time stamp of the file that it found."""
    uri = _resume(sample, command, weights="last.pt:model")
    command("checkpoints", "pull", uri, sample.folder / "pulled")
    log = (sample.folder / "pulled/logs/epochs.txt").read_text()
    assert log == sample.expected["resume"]["log"]


@pytest.mark.process
@pytest.mark.parametrize("name", samples.named("script-unfinished"))
def test_a_script_finds_its_output_folder(sample, command):
    _rename_job(sample)
    _assert_script_resumes(sample, command)


@pytest.mark.process
@pytest.mark.parametrize("name", samples.named("script-unfinished-s3"))
def test_a_script_finds_the_copy_of_its_output_folder_on_s3(sample, command, minio):
    _rename_job(sample)
    storage = minio.new_uri()
    bucket, prefix = storage.removeprefix("s3://").split("/")
    for path in filter(Path.is_file, sample.storage.rglob("*")):
        minio.client.upload_file(str(path), bucket, f"{prefix}/{path.relative_to(sample.storage)}")
    os.environ.update(minio.env, KFP_TRAINJOB_STORAGE=storage)
    os.environ["KFP_TRAINJOB_CACHE"] = str(sample.folder / "cache")
    _assert_script_resumes(sample, command)


@pytest.mark.process
@pytest.mark.parametrize("name", samples.named("script-unfinished"))
@pytest.mark.usefixtures("command")
def test_a_work_folder_is_not_continued_by_other_code(sample, call):
    job, about = _rename_job(sample), sample.expected["resume"]
    os.chdir(sample.project)
    Path("fit.py").write_text(Path("fit.py").read_text().replace("lr=0.5", "lr=0.1"))
    printed = call(*about["command"], "--resume", about["run_id"], status=2)
    assert_error(printed.err, job, "KFP_TRAINJOB_RESUME_CHANGED")


@pytest.fixture
def loop(sample):
    return runpy.run_path(str(sample.project / "own_loop.py"))


@pytest.mark.parametrize("name", samples.named("checkpointer"))
def test_a_checkpointer_restores_every_type_of_value(sample, loop):
    recorded = sample.expected["continued"]
    # With another seed, whatever is not restored differs.
    first, values, notes = loop["train"](sample.storage / "series", recorded["to"], seed=1)
    assert (first, values) == (recorded["from"], close_to(recorded["values"]))
    assert repr(notes) == repr(loop["notes"]())


@pytest.mark.parametrize("name", samples.named("checkpointer"))
def test_a_series_is_not_continued_with_another_config(sample, loop):
    with refused(UsageError, "rate", 0.05, 0.5):
        loop["train"](sample.storage / "series", until=9, config={"rate": 0.5})


@pytest.mark.parametrize("name", samples.named("checkpointer"))
def test_pruning_a_series_keeps_its_newest_and_its_best_save(sample, command):
    removed = command("checkpoints", "prune", "--keep", 1)
    assert removed == list(map(sample.uri, sample.expected["pruned"]))
