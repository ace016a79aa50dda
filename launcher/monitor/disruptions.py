"""Tells a job's own failure from what the cluster did to it, by how its pods change.

A pod that is taken away exits with an error, and so do the peers that lose it. What separates that
from a bug is the cluster's mark on the pod, or which of the two came first.
"""

from collections.abc import Sequence

from kfp_trainjob.contract.failure import Failure
from kfp_trainjob.launcher.monitor.pod_status import Pod
from kfp_trainjob.launcher.state import Reason


class DisruptionTracker:
    def __init__(self) -> None:
        self._excused: set[str] = set()
        self._reset()

    def _reset(self) -> None:
        # Kept, because a Job that gives up deletes its pods.
        self._failures: dict[str, Failure] = {}
        self._taken: Reason | None = None
        self._spare_taken: Reason | None = None
        self._taken_unstarted: Reason | None = None
        self._deleted: dict[str, Pod] = {}
        self._deleted_first = False
        self._gone: set[str] = set()
        self._out_of_reach: Pod | None = None

    def excuse(self, pods: Sequence[Pod]) -> None:
        """These pods are deleted because the job is suspended, which is no failure."""
        self._excused |= {pod.uid for pod in pods}
        self._reset()

    def observe(self, present: Sequence[Pod], gone: Sequence[Pod] = ()) -> None:
        self._gone |= {pod.uid for pod in gone}
        self._out_of_reach = next((pod for pod in present if pod.is_out_of_reach), None)
        # Those that stay come first: within one look, a failure counts as before a deletion.
        for pod in [*sorted(present, key=lambda pod: pod.is_deleting), *gone]:
            leaving = pod.is_deleting or pod.uid in self._gone
            if leaving and pod.uid in self._excused:
                self._failures.pop(pod.uid, None)
            elif pod.is_spare and (leaving or pod.disruption):
                # That may be an autoscaler's doing, and matters only if the job then fails.
                self._failures.pop(pod.uid, None)
                self._spare_taken = self._spare_taken or pod.disruption
            elif disruption := pod.disruption:
                # One that never ran is replaced, unless its Job has no retries and fails for it.
                if pod.has_started or not leaving:
                    self._taken = self._taken or disruption
                else:
                    self._taken_unstarted = disruption
            elif leaving:
                self._observe_leaving(pod)
            elif failure := pod.failure:
                self._failures.setdefault(pod.uid, failure)

    def _observe_leaving(self, pod: Pod) -> None:
        failure = pod.failure
        if failure and (pod.report or failure.out_of_memory) and not failure.is_follower:
            self._failures.setdefault(pod.uid, failure)
            self._deleted.pop(pod.uid, None)
        elif pod.has_started and pod.phase != "Succeeded" and pod.uid not in self._failures:
            self._deleted[pod.uid] = pod
            self._deleted_first |= not self._failures

    @property
    def _has_cause(self) -> bool:
        return any(not failure.is_follower for failure in self._failures.values())

    @property
    def failures(self) -> list[Failure]:
        return list(self._failures.values())

    @property
    def echoes(self) -> list[Failure]:
        """The failures, if all that the cluster did was to delete pods after them."""
        did_more = self.taken or self._deleted_first or self._out_of_reach
        return [] if did_more else self.failures

    @property
    def taken(self) -> Reason | None:
        """What the cluster says that it did, for a job that has failed."""
        unstarted = None if self._has_cause else self._taken_unstarted
        return self._taken or self._spare_taken or unstarted

    @property
    def disruption(self) -> Reason | None:
        if self._taken or (self._failures and self._spare_taken):
            return self.taken
        if self._failures and (pod := self._out_of_reach):
            return Reason(
                f"the machine of {pod.mark} was lost",
                f"{pod.body['spec'].get('nodeName')} stopped reporting, and another node failed.",
            )
        # A Job that gives up deletes its other pods, and one of them may yet report the cause.
        deleted = list(self._deleted.values())
        all_ended = all(pod.ended or pod.uid in self._gone for pod in deleted)
        if deleted and (self._deleted_first or (all_ended and not self._has_cause)):
            return Reason(f"the pod of {deleted[0].mark} was deleted")
        return None
