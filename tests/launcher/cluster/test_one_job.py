"""One job for each step, and never an orphan."""

import signal
import time

import pytest

from messages import (
    ALREADY_DONE,
    DELETED,
    JOB_ADOPTED,
    SUSPENDED,
    assert_error,
    assert_line,
    assert_names,
)
from testbed.servers import until
from testbed.step import GATE


def names(jobs):
    return [job["metadata"]["name"] for job in jobs]


def test_a_killed_step_adopts_its_job_and_picks_up_the_logs(namespace, step):
    train = step(GATE, num_nodes=2)
    first = train.start()
    first.expect("] started", times=2)
    first.kill()

    second = train.start()
    second.expect("[node 1] started 1")
    namespace.open_gate()
    log = second.finish(0)

    assert_line(log, JOB_ADOPTED, "TrainJob")
    assert log.count("] finished") == 2
    assert len(namespace.jobs_ever()) == 1
    assert train.outputs["checkpoint_uri"].startswith("pvc://models/checkpoints/train-")
    until(lambda: not namespace.leftovers(lease=False), 20)


@pytest.mark.parametrize(
    "call", ["POST jobs", "POST configmaps", "POST trainjobs", "DELETE trainjobs"]
)
def test_a_step_killed_just_after_a_write_still_has_one_job(call, namespace, proxy, step):
    train = step("echo done")
    proxy.done = lambda made: made.matches(*call.split()) and train.kill()
    train.start().finish(-signal.SIGKILL)
    proxy.done = lambda made: None

    train.start().finish(0)

    assert len(namespace.jobs_ever()) == 1
    until(lambda: not namespace.leftovers(lease=False), 20)


def test_a_finished_step_on_s3_is_not_trained_again(namespace, step, s3_site):
    train = step(command=["true"], site=s3_site)
    train.start().finish(0)
    until(lambda: not namespace.leftovers(), 20)

    assert_names(train.start().finish(0), ALREADY_DONE)
    assert len(namespace.jobs_ever()) == 1


def test_other_runs_and_other_tasks_get_their_own_jobs(namespace, step):
    train = step(GATE)
    running = [train.start()]
    train.new_task()
    running.append(train.start())
    train.new_run()
    running.append(train.start())
    for each in running:
        each.expect("[node 0] started")
    assert len(set(names(namespace.jobs()))) == 3
    namespace.open_gate()
    for each in running:
        each.finish(0)


def test_sigterm_deletes_the_job_even_if_sigkill_follows_in_a_second(namespace, step):
    train = step(GATE, site={"lease_seconds": 300}, keep_job=True)
    running = train.start()
    running.expect("[node 0] started")
    running.kill(signal.SIGTERM)
    time.sleep(1)
    running.kill()
    until(lambda: not namespace.leftovers(), 20)


def test_a_job_that_someone_deleted_fails_the_step(namespace, step):
    running = step(GATE, num_nodes=2).start()
    running.expect("] started", times=2)
    namespace.api.delete(f"{namespace.trainer}/trainjobs/{names(namespace.jobs())[0]}")
    running.finish(1, 20)

    assert_error(running.log, DELETED)
    assert len(namespace.jobs_ever()) == 1
    until(lambda: not namespace.leftovers(), 20)


def test_a_kept_job_outlives_its_lease_and_takes_its_code_when_it_goes(namespace, step):
    log = step("echo done", keep_job=True, site={"lease_seconds": 10}).start().finish(0)
    (name,) = names(namespace.jobs())
    assert f"kfp-trainjob jobs delete {name} -n {namespace.name}" in log
    namespace.api.delete(f"{namespace.batch}/jobs/{name[:-1]}lease", propagationPolicy="Foreground")
    until(lambda: namespace.leftovers() == namespace.leftovers(lease=False), 30)
    assert namespace.leftovers().count(name) == 2
    assert len(namespace.pods()) == 1

    namespace.api.delete(f"{namespace.trainer}/trainjobs/{name}")
    until(lambda: not namespace.leftovers(), 20)


def test_a_kept_failure_holds_no_pods_and_is_never_adopted(namespace, step):
    script = '[ -e /kfp-trainjob/pvc/models/go ] || exit 3; echo "this time it works"'
    train = step(script, keep_job=True)
    assert_line(train.start().finish(1), SUSPENDED, "kfp-trainjob jobs delete")
    until(lambda: not namespace.pods(), 20)
    namespace.open_gate()

    assert "this time it works" in train.start().finish(0)
    assert [name[-2:] for name in names(namespace.jobs())] == ["-0", "-1"]


def test_without_the_right_to_a_lease_no_job_starts_unless_the_site_wants_none(namespace, step):
    namespace.revoke("jobs")
    assert_error(step("true").start().finish(2), "jobs.batch", "lease_seconds")
    assert namespace.jobs_ever() == []
    step("true", site={"lease_seconds": 0}).start().finish(0)
    until(lambda: not namespace.leftovers(), 20)
