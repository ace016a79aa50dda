"""The launcher's state machines and parsers, over seeded random histories."""

import copy
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from kfp_trainjob.components.config.job_options import seconds
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.failure import Failure, first_failure
from kfp_trainjob.contract.util.formatting import duration
from kfp_trainjob.launcher.job_output import JobOutput
from kfp_trainjob.launcher.kinds.merge import merge
from kfp_trainjob.launcher.kube.pod_status import Pod
from kfp_trainjob.launcher.kube.rbac import Denial
from kfp_trainjob.launcher.limits import Clock, Limits
from kfp_trainjob.launcher.monitor.disruptions import DisruptionTracker
from kfp_trainjob.launcher.state import LimitUsage, Phase, State
from messages import EVICTED, LINES_LEFT_OUT, REBOOTED, assert_names

PHASES = st.sampled_from([Phase.QUEUED, Phase.STARTING, Phase.RUNNING])


@given(st.lists(st.tuples(PHASES, st.integers(1, 40))))
def test_each_limit_counts_only_its_own_phase(history):
    clock = Clock(Limits(timeout=100, startup_timeout=50), LimitUsage(), now=0)
    now = running = starting = 0
    for phase, span in history:
        now += span
        running += span * (phase is Phase.RUNNING)
        starting = starting + span if phase is Phase.STARTING else 0
        passed = clock.advance(State(phase), now)
        assert bool(passed) == (running > 100 or starting > 50)
        if passed:
            assert_names(passed, "timeout" if running > 100 else "startup_timeout")
            return


def pod(node, evidence=None, *, deleting=False, evicted=False):
    """Running, or ended with `evidence` in its report."""
    state = {"running": {}}
    if evidence is not None:
        report = Failure(node, 1, 0, evidence=evidence, followed=deleting)
        state = {"terminated": {"exitCode": 1, "message": report.dumps()}}
    mark = {"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}
    meta = {"name": f"pod-{node}", "uid": str(node)}
    status = {"phase": "Running", "containerStatuses": [{"name": "node", "state": state}]}
    body = {
        "metadata": {**meta, **({"deletionTimestamp": "2026-01-01T00:00:00Z"} if deleting else {})},
        "status": {**status, "conditions": [mark] if evicted else []},
        "spec": {},
    }
    return Pod(body, node, "node")


def watch(changes):
    health, pods = DisruptionTracker(), {node: pod(node) for node in range(4)}
    for changed in changes:
        pods[changed.node] = changed
        health.observe(list(pods.values()))
    return health


ECHOES = [pod(node, "Connection reset by peer") for node in (1, 2, 3)]


@given(st.permutations([pod(0, deleting=True, evicted=True), *ECHOES]))
def test_an_eviction_is_a_disruption_whenever_its_echoes_arrive(changes):
    assert_names(watch(changes).disruption.cause, "node 0", EVICTED)


def test_a_reboot_is_a_disruption():
    lost = pod(0)
    ending = {"terminated": {"exitCode": 255, "reason": "Unknown"}}
    lost.body["status"]["containerStatuses"][0]["state"] = ending
    assert_names(watch([lost]).disruption.cause, "node 0", REBOOTED)


def test_a_pod_that_is_taken_before_it_starts_counts_only_if_its_job_fails_for_it():
    unstarted = pod(0, deleting=True, evicted=True)
    unstarted.body["status"]["containerStatuses"] = []
    health = watch([unstarted])
    assert health.disruption is None
    assert_names(health.confirmed.cause, "node 0", EVICTED)
    assert watch([unstarted, pod(1, "ValueError")]).confirmed is None


@given(st.permutations([pod(0, "ValueError"), *ECHOES[:2]]), st.integers(1, 3))
def test_a_bug_is_never_a_disruption_though_the_job_then_deletes_its_pods(changes, position):
    changes.insert(position, pod(3, deleting=True))
    health = watch([*changes, pod(3, "stopped", deleting=True)])
    assert health.disruption is None
    assert first_failure(health.failures).evidence == "ValueError"


@given(st.permutations([pod(node, "stopped", deleting=True) for node in range(4)]))
def test_pods_that_end_because_of_a_suspension_are_no_failure(changes):
    health = DisruptionTracker()
    health.ignore([pod(node) for node in range(4)])
    for changed in changes:
        health.observe([changed])
        health.observe([], gone=[changed])
    assert (health.failures, health.disruption) == ([], None)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 300), st.floats(0, 8)), max_size=12))
def test_every_line_is_shown_in_order_or_counted_and_the_last_is_shown(batches):
    written, now, sent = [], [0.0], [0, 0, 0]
    output = JobOutput(1000, written.append, lambda: now[0])
    for node, size, pause in batches:
        now[0] += pause
        output.lines(str(node), [f"{sent[node] + n} {'x' * 300}" for n in range(size)])
        output.flush()
        sent[node] += size
    output.flush(everything=True)

    for node, total in enumerate(sent):
        expected = 0
        for line in re.findall(rf"(?m)^\[{node}\] (.*)", "\n".join(written)):
            if lost := LINES_LEFT_OUT.match(line):
                expected += int(lost[1].replace(",", ""))
            else:
                assert int(line.split()[0]) == expected
                expected += 1
        assert expected == total


def test_lines_that_repeat_one_step_are_no_progress():
    now = [0]
    output = JobOutput(write=lambda _: None, clock=lambda: now[0])
    for now[0], step in [(1, 5), (2, 6), (9, 6)]:
        output.lines("node 0", [f"epoch 1/1  step {step}/10  loss 1.0  9 examples/s  3 s left"])
    assert output.last_sign == 2


@given(st.integers(0, 23), st.integers(0, 59))
def test_a_duration_reads_back_as_it_is_shown(hours, minutes):
    span = hours * 3600 + minutes * 60
    assert seconds(duration(span), "t") == seconds(f"{hours}H{minutes}m", "t") == span


@given(st.text("0123456789.dhms -e", max_size=8) | st.floats() | st.booleans())
def test_a_duration_is_whole_seconds_or_refused(value):
    try:
        span = seconds(value, "timeout")
    except UsageError as error:
        span, message = 0, error.message
    else:
        message = "timeout"
    assert type(span) is int
    assert span >= 0
    assert "timeout" in message


@pytest.mark.parametrize("value", ["-1", "1h30", "1.2.3s", "", True, "5 months"])
def test_what_is_no_duration(value):
    with pytest.raises(UsageError):
        seconds(value, "timeout")


KEYS = st.sampled_from("abc")
TREES = st.recursive(st.integers(), lambda inner: st.dictionaries(KEYS, inner))
PATCHES = st.recursive(st.none() | st.integers(), lambda inner: st.dictionaries(KEYS, inner))


@given(st.dictionaries(KEYS, TREES), st.dictionaries(KEYS, PATCHES))
def test_a_patch_changes_only_what_it_names(base, patch):
    before = copy.deepcopy(base)
    merged = merge(base, patch)
    assert base == before
    assert merge(merged, patch) == merged
    assert "None" not in repr(merged)
    assert all(merged[key] == base[key] for key in base.keys() - patch.keys())


def test_named_items_merge_and_other_lists_are_replaced():
    base = {"env": [{"name": "a", "value": "1"}, {"name": "b"}], "args": ["x"]}
    merged = merge(base, {"env": [{"name": "a", "value": "2"}, {"name": "c"}], "args": ["y"]})
    assert merged == {
        "env": [{"name": "a", "value": "2"}, {"name": "b"}, {"name": "c"}],
        "args": ["y"],
    }


@given(
    st.text(st.characters(min_codepoint=32, max_codepoint=126, exclude_characters='"'), min_size=1)
)
def test_any_user_name_in_a_403_is_bound_as_written(user):
    message = f'User "{user}" cannot get resource "pods/log" in API group "" in the namespace "a"'
    role, binding = yaml.safe_load_all(Denial.read(message).remedy())
    assert role["rules"] == [{"apiGroups": [""], "resources": ["pods/log"], "verbs": ["get"]}]
    assert binding["subjects"][0]["name"] == user
