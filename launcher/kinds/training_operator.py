"""The jobs of Training Operator v1 and the MPI Operator, which are maps of roles to replicas."""

from collections.abc import Iterator

from kfp_trainjob.contract import env
from kfp_trainjob.launcher import frameworks
from kfp_trainjob.launcher.kinds import job_labels, pod_template
from kfp_trainjob.launcher.kinds.base import ClusterFacts, Kind, main_container
from kfp_trainjob.launcher.kube.objects import Object, Resource, dig
from kfp_trainjob.launcher.monitor.pod_status import Pod
from kfp_trainjob.launcher.request import Request

_LABELS = "training.kubeflow.org"
_LEADERS = ("master", "chief", "launcher")
# Left to its default, the workers and servers of a finished job keep their GPUs.
_RUN_POLICY = {"cleanPodPolicy": "Running"}


class ReplicaJob(Kind):
    product, controller = "Training Operator v1", "the Training Operator"
    pod_label = f"{_LABELS}/job-name"
    field: str
    default_restart = "Never"

    def roles(self, job: Object) -> dict[str, Object]:
        """By their names in lower case, as the operator takes them."""
        given = dig(job, "spec", self.field)
        names = sorted(given, key=lambda name: (name.lower() not in _LEADERS, name.lower() == "ps"))
        return {name.lower(): given[name] for name in names}

    def templates(self, job: Object) -> Iterator[Object]:
        return (role["template"] for role in self.roles(job).values())

    def pod_count(self, job: Object) -> int:
        return sum(role.get("replicas", 1) for role in self.roles(job).values())

    def retries(self, job: Object) -> bool:
        policies = {
            role.get("restartPolicy", self.default_restart) for role in self.roles(job).values()
        }
        return policies != {"Never"} and bool(dig(job, "spec", "runPolicy").get("backoffLimit"))

    def suspension(self, suspended: bool) -> Object:
        return {"spec": {"runPolicy": {"suspend": suspended}}}

    def is_suspended(self, job: Object) -> bool:
        return bool(dig(job, "spec", "runPolicy").get("suspend"))

    def pod(self, body: Object, job: Object) -> Pod:
        role, index = _place(body)
        # Without a chief, the first worker stands for one.
        has_leader = any(name in _LEADERS for name in self.roles(job))
        waits_for_all = dig(job, "spec").get("successPolicy") == "AllWorkers"
        leads = role in _LEADERS or (
            not has_leader and not waits_for_all and (role, index) == ("worker", 0)
        )
        return Pod(
            body,
            0 if role in _LEADERS else index + has_leader,
            main_container(body, self.container)["name"],
            title=role if role in _LEADERS else f"{role} {index}",
            leads=leads,
            is_retried=self.retries(job),
        )

    def _spec(self, request: Request, roles: dict[str, tuple[int, Object]]) -> Object:
        policy: Object = dict(_RUN_POLICY)
        if request.placement.gang:
            total = request.min_nodes or sum(count for count, _ in roles.values())
            queue = request.placement.annotations.get(job_labels.VOLCANO_QUEUE)
            policy["schedulingPolicy"] = {
                "minAvailable": total,
                **({"queue": queue} if queue else {}),
            }
        replicas = {
            role: {"replicas": count, "restartPolicy": "Never", "template": template}
            for role, (count, template) in roles.items()
            if count
        }
        return {"runPolicy": policy, self.field: replicas}


def _place(body: Object) -> tuple[str, int]:
    labels = dig(body, "metadata", "labels")
    role = labels.get(f"{_LABELS}/replica-type") or labels.get(f"{_LABELS}/job-role", "worker")
    # The workers of MPIJob v1 have it only in their names.
    index = labels.get(f"{_LABELS}/replica-index") or body["metadata"]["name"].rpartition("-")[2]
    return role, int(index) if index.isdecimal() and role not in _LEADERS else 0


class PyTorchJob(ReplicaJob):
    name, resource = "PyTorchJob", Resource("kubeflow.org/v1", "pytorchjobs")
    field, container, default_restart = "pytorchReplicaSpecs", "pytorch", "OnFailure"

    def spec(self, request: Request, name: str, facts: ClusterFacts) -> Object:
        template = pod_template.template(request, name, self.container)
        own: Object = {"nprocPerNode": str(request.procs)}
        if not request.min_nodes:
            roles = {"Master": (1, template), "Worker": (request.num_nodes - 1, template)}
            spec = own | self._spec(request, roles)
            if workers := spec[self.field].get("Worker"):
                # Or the job would fail when the operator's init container gives up on a master
                # that is still pulling its image. The step ends the job at its first crash.
                workers["restartPolicy"] = "OnFailure"
            return spec
        index = {"fieldPath": f"metadata.labels['{_LABELS}/replica-index']"}
        main_container(template, self.container)["env"].append(
            {"name": env.NODE, "valueFrom": {"fieldRef": index}}
        )
        spec = own | self._spec(request, {"Worker": (request.num_nodes, template)})
        # With Never, the operator would fail the job for one evicted pod.
        spec[self.field]["Worker"]["restartPolicy"] = "OnFailure"
        sizes = {"minReplicas": request.min_nodes, "maxReplicas": request.num_nodes}
        return spec | {"elasticPolicy": {"rdzvBackend": "c10d", "maxRestarts": 100, **sizes}}

    def pod_count(self, job: Object) -> int:
        return int(dig(job, "spec", "elasticPolicy").get("minReplicas") or self.nodes(job))

    def nodes(self, job: Object) -> int:
        return super().pod_count(job)

    def pod(self, body: Object, job: Object) -> Pod:
        found, is_elastic = super().pod(body, job), "elasticPolicy" in job["spec"]
        return Pod(
            body,
            found.node,
            found.container,
            leads=_place(body)[0] == "master" or is_elastic,
            is_spare=is_elastic and found.node > 0,  # The first holds the rendezvous.
            is_retried=found.is_retried,
        )


class TFJob(ReplicaJob):
    name, resource = "TFJob", Resource("kubeflow.org/v1", "tfjobs")
    field, container = "tfReplicaSpecs", "tensorflow"
    framework = frameworks.TENSORFLOW

    def spec(self, request: Request, name: str, facts: ClusterFacts) -> Object:
        worker = pod_template.template(request, name, self.container)
        roles = {"Worker": (request.num_nodes, worker)}
        if servers := request.parameter_servers:
            # They hold the variables and hand out the work, which needs no GPU.
            plain = pod_template.template(request, name, self.container, devices=False)
            roles |= {"Chief": (1, plain), "PS": (servers, plain)}
        return self._spec(request, roles)


class MPIJob(ReplicaJob):
    name, field = "MPIJob", "mpiReplicaSpecs"
    framework = frameworks.MPI

    def __init__(self, version: str) -> None:
        self.resource = Resource(f"kubeflow.org/{version}", "mpijobs")
        if version != "v1":
            self.product, self.controller = "the MPI Operator", "the MPI Operator"

    def spec(self, request: Request, name: str, facts: ClusterFacts) -> Object:
        launcher = pod_template.template(request, name, "node", size=pod_template.SMALL)
        # Without a command, the operator makes them wait for mpirun.
        worker = pod_template.template(request, name, "node", starts=False)
        spec = self._spec(
            request, {"Launcher": (1, launcher), "Worker": (request.num_nodes, worker)}
        )
        if self._has_a_job:
            spec["runPolicy"]["backoffLimit"] = 0
        return {"slotsPerWorker": request.procs, **spec}

    def retries(self, job: Object) -> bool:
        """A user's launcher usually fails until the workers' sshd is up, and counts on that."""
        if self._has_a_job:
            return bool(dig(job, "spec", "runPolicy").get("backoffLimit", 6))
        return super().retries(job)

    def nodes(self, job: Object) -> int:
        return self.pod_count(job) - 1

    @property
    def _has_a_job(self) -> bool:
        """v2beta1 runs the launcher as a batch Job."""
        return not self.resource.api_version.endswith("/v1")
