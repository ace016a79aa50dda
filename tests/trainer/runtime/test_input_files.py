"""Which changes to the files that a job's arguments name stop its next attempt."""

import os

import pytest

from helpers import write
from kfp_trainjob.contract.job_spec import JobSpec
from kfp_trainjob.storage import named_files
from kfp_trainjob.trainer.runtime.input_files import InputFiles
from messages import assert_names
from testbed.servers import until


def spec(folder, in_pod=False, **paths):
    paths = {label: str(folder / name) for label, name in paths.items()}
    return JobSpec(f"{folder}/storage/checkpoints/train-1", paths=paths, in_pod=in_pod)


@pytest.mark.parametrize("word", ["data/a.csv", "data", "data/*.csv", "."])
def test_content_counts_and_neither_a_time_nor_the_storage_does(word, tmp_path):
    job, path = spec(tmp_path, table=word), write(tmp_path, "data/a.csv", "1")
    first = InputFiles(job, {}).digests
    os.utime(path, (1, 1))
    write(tmp_path, "storage/runs/log", "")
    assert InputFiles(job, first).changes() == []
    path.write_text("2")
    (change,) = InputFiles(job, first).changes()
    assert_names(change, "table")


def test_a_folder_that_the_job_writes_to_is_known_before_a_hard_kill(tmp_path):
    job, stored = spec(tmp_path, logs="logs", base="base.txt"), {}
    write(tmp_path, "logs/old.txt", "of another job")
    write(tmp_path, "base.txt", "1")
    files = InputFiles(job, {})
    with files.watched(lambda: stored.update(files.digests)):
        write(tmp_path, "logs/new.txt", "1")
        until(lambda: stored)
        at_the_kill = dict(stored)
    write(tmp_path, "logs/new.txt", "2")
    write(tmp_path, "base.txt", "2")
    (change,) = InputFiles(job, at_the_kill).changes()
    assert_names(change, "base")


@pytest.mark.parametrize("in_pod", [False, True])
def test_large_data_is_sampled_and_a_pod_may_get_a_new_copy(in_pod, tmp_path, monkeypatch):
    monkeypatch.setattr(named_files, "_MAX_BYTES", 10)
    job, path = spec(tmp_path, in_pod, model="base"), write(tmp_path, "base", "a" * 99)
    first = InputFiles(job, {}).digests
    os.utime(path, (1, 1))
    assert bool(InputFiles(job, first).changes()) != in_pod
    path.write_text("b" * 99)
    assert InputFiles(job, first).changes()


def test_a_file_in_s3_counts(minio, tmp_path):
    os.environ.update(minio.env)
    uri = minio.new_uri()
    bucket, prefix = uri.removeprefix("s3://").split("/")
    job = JobSpec(f"{tmp_path}/checkpoints/train-1", paths={"base": f"{uri}/base"})
    minio.client.put_object(Bucket=bucket, Key=f"{prefix}/base", Body=b"1")
    first = InputFiles(job, {}).digests
    assert InputFiles(job, first).changes() == []
    minio.client.put_object(Bucket=bucket, Key=f"{prefix}/base", Body=b"2")
    assert InputFiles(job, first).changes()
