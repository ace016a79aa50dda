"""The adapters for PyTorchJob, TFJob and MPIJob."""

import uuid
from dataclasses import replace

from kfp_trainjob.contract import env
from kfp_trainjob.contract.util import ports
from kfp_trainjob.contract.util.formatting import count
from kfp_trainjob.contract.util.ports import HOST
from kfp_trainjob.launcher import frameworks
from kfp_trainjob.launcher.finding import Finding, Level
from kfp_trainjob.launcher.frameworks import PodProcess
from kfp_trainjob.launcher.kinds import pod_template
from kfp_trainjob.launcher.kinds.base import ClusterFacts, Program
from kfp_trainjob.launcher.kinds.training_operator import lint
from kfp_trainjob.launcher.kinds.training_operator.replica_job import LABELS, ReplicaJob, role_of
from kfp_trainjob.launcher.kube.objects import Object, Resource, dig, main_container
from kfp_trainjob.launcher.kube.pod_status import Pod
from kfp_trainjob.launcher.lint.document import LintRules
from kfp_trainjob.launcher.request import Request


class PyTorchJob(ReplicaJob):
    name, resource = "PyTorchJob", Resource("kubeflow.org/v1", "pytorchjobs")
    field, container, role_names = "pytorchReplicaSpecs", "pytorch", ("Master", "Worker")
    default_restart = "OnFailure"
    default_leader_replicas = 0  # Its webhook requires an explicit `replicas: 1`.
    extra_rules = (lint.check_torch_commands,)

    def describe(self, request: Request) -> str:
        size = super().describe(request)
        return f"{request.min_nodes} to {size}" if request.min_nodes else size

    def spec(self, request: Request, name: str, facts: ClusterFacts) -> Object:
        template = pod_template.template(request, name, self.container)
        spec: Object = {"nprocPerNode": str(request.procs)}
        if request.min_nodes:
            index = {"fieldRef": {"fieldPath": f"metadata.labels['{LABELS}/replica-index']"}}
            variables = main_container(template, self.container)["env"]
            variables.append({"name": env.NODE, "valueFrom": index})
            spec |= self.replica_spec(request, {"Worker": (request.num_nodes, template)})
            sizes = {"minReplicas": request.min_nodes, "maxReplicas": request.num_nodes}
            spec["elasticPolicy"] = {"rdzvBackend": "c10d", "maxRestarts": 100, **sizes}
        else:
            roles = {"Master": (1, template), "Worker": (request.num_nodes - 1, template)}
            spec |= self.replica_spec(request, roles)
        if workers := spec[self.field].get("Worker"):
            # With Never, the operator would fail an elastic job for one evicted pod, and any job
            # whose init container gives up on a master that is still pulling its image.
            # The step itself ends the job at its first crash.
            workers["restartPolicy"] = "OnFailure"
        return spec

    def local_processes(self, request: Request) -> list[PodProcess]:
        nodes, procs = request.num_nodes, request.procs
        if request.min_nodes:
            shared = {"PET_NNODES": f"{request.min_nodes}:{nodes}"}
            shared |= {"PET_NPROC_PER_NODE": str(procs), "PET_LOCAL_ADDR": HOST}
            shared |= {"PET_RDZV_BACKEND": "c10d", "PET_RDZV_ID": uuid.uuid4().hex}
            shared |= {"PET_RDZV_ENDPOINT": f"{HOST}:{ports.free(1)[0]}"}
            return frameworks.one_process_per_node(nodes, lambda rank: shared | {env.NODE: rank})
        processes = super().local_processes(request)
        if request.spec.manifest:  # Its command may rely on the operator's other variables.
            for variables in (process.variables for process in processes):
                variables |= {"RANK": variables["PET_NODE_RANK"], "WORLD_SIZE": str(nodes * procs)}
                variables |= {"MASTER_ADDR": HOST, "MASTER_PORT": variables["PET_MASTER_PORT"]}
        return processes

    def pod_count(self, job: Object) -> int:
        return int(dig(job, "spec", "elasticPolicy").get("minReplicas") or self.nodes(job))

    def nodes(self, job: Object) -> int:
        return super().pod_count(job)

    def pod(self, body: Object, job: Object) -> Pod:
        found, is_elastic = super().pod(body, job), "elasticPolicy" in job["spec"]
        is_leader = role_of(body)[0] == "master" or is_elastic
        is_optional = is_elastic and found.node > 0  # Node 0 holds the rendezvous.
        return replace(found, title="", is_leader=is_leader, is_optional=is_optional)


class TFJob(ReplicaJob):
    name, resource = "TFJob", Resource("kubeflow.org/v1", "tfjobs")
    field, container = "tfReplicaSpecs", "tensorflow"
    role_names = ("Chief", "Master", "Worker", "PS", "Evaluator")
    framework, node_noun = frameworks.TENSORFLOW, "worker"
    serving_roles = (("ps", "parameter servers"),)

    def describe(self, request: Request) -> str:
        workers, servers = super().describe(request), request.parameter_servers
        with_servers = f"a chief, {workers} and {count(servers, 'parameter server')}"
        return with_servers if servers else workers

    def spec(self, request: Request, name: str, facts: ClusterFacts) -> Object:
        worker = pod_template.template(request, name, self.container)
        roles = {"Worker": (request.num_nodes, worker)}
        if servers := request.parameter_servers:
            # These roles hold the variables and hand out the work, which needs no GPU.
            plain = pod_template.template(request, name, self.container, devices=False)
            roles |= {"Chief": (1, plain), "PS": (servers, plain)}
        return self.replica_spec(request, roles)

    def local_program(self, request: Request) -> Program:
        roles = self.roles(request.documents[0])
        workers = roles.get("worker", {}).get("replicas", 1)
        servers = roles["ps"].get("replicas", 1) if "ps" in roles else 0
        return replace(super().local_program(request), workers=workers, parameter_servers=servers)

    def local_processes(self, request: Request) -> list[PodProcess]:
        return frameworks.tensorflow_layout(request.num_nodes, request.parameter_servers)


class MPIJob(ReplicaJob):
    name, field, role_names = "MPIJob", "mpiReplicaSpecs", ("Launcher", "Worker")
    framework, roles_share_command, required_role = frameworks.MPI, False, "Launcher"
    serving_roles, extra_rules = (("worker", "workers"),), (lint.check_mpi_launcher,)
    uses_ssh = True

    def __init__(self, version: str) -> None:
        self.resource = Resource(f"kubeflow.org/{version}", "mpijobs")
        if version != "v1":
            self.product = self.controller = "the MPI Operator"
            self.default_backoff_limit = 6  # It runs the launcher as a batch Job.

    def check_version(self, request: Request) -> Finding:
        served = self.resource.api_version
        if request.documents and (written := request.documents[0]["apiVersion"]) != served:
            message = f"The manifest is for {written}, and is sent as {served}, which is served."
            return Finding(Level.WARNING, message, "For v2beta1, the workers' image needs sshd.")
        return super().check_version(request)

    def spec(self, request: Request, name: str, facts: ClusterFacts) -> Object:
        launcher = pod_template.template(request, name, "node", size=pod_template.SMALL)
        # The operator makes workers that have no command wait for mpirun.
        worker = pod_template.template(request, name, "node", runs_bootstrap=False)
        roles = {"Launcher": (1, launcher), "Worker": (request.num_nodes, worker)}
        spec = self.replica_spec(request, roles)
        if self.default_backoff_limit:
            spec["runPolicy"]["backoffLimit"] = 0
        return {"slotsPerWorker": request.procs, **spec}

    def lint_rules(self, document_kind: str) -> LintRules:
        volumes = ("mpi-job-config", "mpi-job-kubectl", "ssh-auth")
        return replace(super().lint_rules(document_kind), added_volumes=volumes)

    def migrate(self, document: Object) -> None:
        super().migrate(document)
        if document["apiVersion"] != self.resource.api_version:
            document["apiVersion"], spec = self.resource.api_version, document["spec"]
            # These say how the launcher reaches the workers, which differs between the operators.
            for field in ("mainContainer", "sshAuthMountPath", "launcherCreationPolicy"):
                spec.pop(field, None)
            if spec.get("mpiImplementation") == "OpenMPI":
                del spec["mpiImplementation"]

    def retries_pods(self, job: Object) -> bool:
        """A user's launcher usually relies on being retried until the workers' sshd is up."""
        if self.default_backoff_limit:
            policy = dig(job, "spec", "runPolicy")
            return bool(policy.get("backoffLimit", self.default_backoff_limit))
        return super().retries_pods(job)

    def nodes(self, job: Object) -> int:
        return self.pod_count(job) - 1
