"""The base of the kinds whose spec maps each role, such as Worker, to its replicas."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from kfp_trainjob.launcher.kinds import job_labels
from kfp_trainjob.launcher.kinds.base import Kind, Program, needs_a_cluster
from kfp_trainjob.launcher.kinds.training_operator import lint
from kfp_trainjob.launcher.kinds.training_operator.lint import LEADERS, RUN_POLICY
from kfp_trainjob.launcher.kube.objects import Object, dig, main_container
from kfp_trainjob.launcher.kube.pod_status import Pod
from kfp_trainjob.launcher.lint.document import LintRules
from kfp_trainjob.launcher.request import Request

LABELS = "training.kubeflow.org"


class ReplicaJob(Kind):
    product, controller = "Training Operator v1", "the Training Operator"
    pod_label = f"{LABELS}/job-name"
    field: str  # The field of the spec that holds the roles.
    role_names: tuple[str, ...] = ("Worker",)
    default_restart = "Never"
    default_backoff_limit: int | None = None
    roles_share_command = True  # Otherwise only the leader runs the user's program.
    # For the lint rules: a role that must be present, the number of leaders when `replicas` is left
    # out, the roles that never exit by themselves with their names in a message, and further rules.
    required_role = ""
    default_leader_replicas = 1
    serving_roles: tuple[tuple[str, str], ...] = ()
    extra_rules: tuple[lint.Rule, ...] = ()

    def replica_spec(self, request: Request, roles: dict[str, tuple[int, Object]]) -> Object:
        """Return a spec from the number of replicas and the pod template of each role."""
        # By default, the workers and servers of a finished job would keep their GPUs.
        policy: Object = {"cleanPodPolicy": "Running"}
        if request.placement.gang:
            total = request.min_nodes or sum(count for count, _ in roles.values())
            policy["schedulingPolicy"] = {"minAvailable": total}
            if queue := request.placement.annotations.get(job_labels.VOLCANO_QUEUE):
                policy["schedulingPolicy"]["queue"] = queue
        replicas = {
            role: {"replicas": count, "restartPolicy": "Never", "template": template}
            for role, (count, template) in roles.items()
            if count
        }
        return {"runPolicy": policy, self.field: replicas}

    def roles(self, job: Object) -> dict[str, Object]:
        """Return the roles, the leader first. The operator ignores case, so keys are lower case."""
        given = dig(job, "spec", self.field)
        names = sorted(given, key=lambda name: (name.lower() not in LEADERS, name.lower() == "ps"))
        return {name.lower(): given[name] for name in names}

    def templates(self, job: Object) -> Iterator[Object]:
        return (role["template"] for role in self.roles(job).values())

    def lint_rules(self, document_kind: str) -> LintRules:
        return LintRules(
            functools.partial(lint.check, self),
            max_name_length=53,
            roles_field=self.field,
            roles=tuple(map(str.lower, self.role_names)),
            moved_fields=dict.fromkeys(RUN_POLICY, "runPolicy"),
        )

    def migrate(self, document: Object) -> None:
        spec = dig(document, "spec")
        for field in spec.keys() & RUN_POLICY:
            spec.setdefault("runPolicy", {}).setdefault(field, spec.pop(field))

    def local_program(self, request: Request) -> Program:
        job = request.documents[0]
        first, *others = (main_container(each, self.container) for each in self.templates(job))
        differ = any(c.get(key) != first.get(key) for c in others for key in ("command", "args"))
        if differ and self.roles_share_command:
            raise needs_a_cluster(request, "each role has a command of its own")
        procs = str(job["spec"].get("nprocPerNode") or "")
        return replace(super().local_program(request), procs_per_node=procs)

    def pod_count(self, job: Object) -> int:
        return sum(role.get("replicas", 1) for role in self.roles(job).values())

    def retries_pods(self, job: Object) -> bool:
        roles = self.roles(job).values()
        policies = {role.get("restartPolicy", self.default_restart) for role in roles}
        return policies != {"Never"} and bool(dig(job, "spec", "runPolicy").get("backoffLimit"))

    def suspend_patch(self, suspended: bool) -> Object:
        return {"spec": {"runPolicy": {"suspend": suspended}}}

    def is_suspended(self, job: Object) -> bool:
        return bool(dig(job, "spec", "runPolicy").get("suspend"))

    def pod(self, body: Object, job: Object) -> Pod:
        role, index = role_of(body)
        has_leader = any(name in LEADERS for name in self.roles(job))
        waits_for_all = dig(job, "spec").get("successPolicy") == "AllWorkers"
        # In a job without a leading role, worker 0 decides the job's success.
        stands_in = not has_leader and not waits_for_all and (role, index) == ("worker", 0)
        return Pod(
            body,
            0 if role in LEADERS else index + has_leader,
            main_container(body, self.container)["name"],
            title=role if role in LEADERS else f"{role} {index}",
            is_leader=role in LEADERS or stands_in,
            is_retried=self.retries_pods(job),
        )


def role_of(body: Object) -> tuple[str, int]:
    """Return a pod's role, and its index within that role."""
    labels = dig(body, "metadata", "labels")
    role = labels.get(f"{LABELS}/replica-type") or labels.get(f"{LABELS}/job-role", "worker")
    # The workers of MPIJob v1 have their index only in their names.
    index = labels.get(f"{LABELS}/replica-index") or body["metadata"]["name"].rpartition("-")[2]
    return role, int(index) if index.isdecimal() and role not in LEADERS else 0
