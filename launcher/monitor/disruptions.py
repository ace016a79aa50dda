"""Tells a job's own failure from what the cluster did to it, by how its pods change.

An evicted pod exits with an error, and so do the peers that lose it. What separates that
from a bug is the cluster's mark on the pod, or which of the two came first.
"""

from collections.abc import Sequence

from kfp_trainjob.contract.failure import Failure
from kfp_trainjob.launcher.kube.pod_status import Pod
from kfp_trainjob.launcher.state import Reason


class DisruptionTracker:
    def __init__(self) -> None:
        self._ignored: set[str] = set()
        self._reset()

    def _reset(self) -> None:
        # Failures are remembered, because a Job that gives up deletes its pods.
        self._failures: dict[str, Failure] = {}
        self._evicted: Reason | None = None
        self._optional_evicted: Reason | None = None
        self._evicted_unstarted: Reason | None = None
        self._deleted: dict[str, Pod] = {}
        self._deleted_first = False
        self._gone: set[str] = set()
        self._unreachable: Pod | None = None

    def ignore(self, pods: Sequence[Pod]) -> None:
        """Ignore the deletion of these pods, which a suspension of the job caused."""
        self._ignored |= {pod.uid for pod in pods}
        self._reset()

    def observe(self, present: Sequence[Pod], gone: Sequence[Pod] = ()) -> None:
        self._gone |= {pod.uid for pod in gone}
        self._unreachable = next((pod for pod in present if pod.is_unreachable), None)
        # Pods that stay come first: within one update, a failure counts as before a deletion.
        for pod in [*sorted(present, key=lambda pod: pod.is_deleting), *gone]:
            leaving = pod.is_deleting or pod.uid in self._gone
            if leaving and pod.uid in self._ignored:
                self._failures.pop(pod.uid, None)
            elif pod.is_optional and (leaving or pod.disruption):
                # That may be an autoscaler's doing, and matters only if the job then fails.
                self._failures.pop(pod.uid, None)
                self._optional_evicted = self._optional_evicted or pod.disruption
            elif disruption := pod.disruption:
                # A pod that never ran is replaced, unless its Job has no retries and so fails.
                if pod.has_started or not leaving:
                    self._evicted = self._evicted or disruption
                else:
                    self._evicted_unstarted = disruption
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
    def earlier_failures(self) -> list[Failure]:
        """Return the failures, if the cluster only deleted pods and did so after them."""
        did_more = self.confirmed or self._deleted_first or self._unreachable
        return [] if did_more else self.failures

    @property
    def confirmed(self) -> Reason | None:
        """Return the disruption that the cluster itself reported, for a job that has failed."""
        unstarted = None if self._has_cause else self._evicted_unstarted
        return self._evicted or self._optional_evicted or unstarted

    @property
    def disruption(self) -> Reason | None:
        if self._evicted or (self._failures and self._optional_evicted):
            return self.confirmed
        if self._failures and (pod := self._unreachable):
            return Reason(
                f"the machine of {pod.display_name} was lost",
                f"{pod.body['spec'].get('nodeName')} stopped reporting, and another node failed.",
            )
        # A Job that gives up deletes its other pods, and one of them may yet report the cause.
        deleted = list(self._deleted.values())
        all_ended = all(pod.termination or pod.uid in self._gone for pod in deleted)
        if deleted and (self._deleted_first or (all_ended and not self._has_cause)):
            return Reason(f"the pod of {deleted[0].display_name} was deleted")
        return None
