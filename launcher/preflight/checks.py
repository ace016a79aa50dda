"""What can be found wrong with a cluster before a job starts. `doctor` shows the same checks."""

import ipaddress
from collections.abc import Callable, Iterator
from urllib.parse import urlsplit

from kfp_trainjob.contract import env, uris
from kfp_trainjob.contract.errors import UsageError, choices
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.launcher import kinds
from kfp_trainjob.launcher.cluster import lease, render
from kfp_trainjob.launcher.kinds import rayjob, trainjob, trainjob_runtimes, trainjob_schema
from kfp_trainjob.launcher.kinds.base import ClusterFacts
from kfp_trainjob.launcher.kube import discovery, rbac
from kfp_trainjob.launcher.kube.client import Api, ApiError, ignoring
from kfp_trainjob.launcher.kube.objects import CLAIMS, SECRETS, Object, Resource, dig
from kfp_trainjob.launcher.monitor import kueue
from kfp_trainjob.launcher.preflight import permissions, runtime_compatibility
from kfp_trainjob.launcher.preflight.finding import Finding, Level
from kfp_trainjob.launcher.request import Request

_POD_SECURITY = "pod-security.kubernetes.io/enforce"


class ClusterChecks:
    """What the checks have learnt, and a job's manifest depends on."""

    def __init__(self, api: Api, kind: str = "TrainJob") -> None:
        self._api = api
        self.kind, self.facts = kinds.named(kind)[0], ClusterFacts(namespace=api.namespace)
        self.workloads: Resource | None = None
        self._is_served = False
        self._namespace: Object = {}

    def objects(self, request: Request, name: str) -> list[Object]:
        return render.build(self.kind, request, self.facts, name)

    def check(self, request: Request) -> Iterator[tuple[str, Finding]]:
        checks: dict[str, Callable[[Request], Iterator[Finding]]] = {
            "cluster": self._check_namespace,
            "trainer": self._check_kind,
            "queue": self._check_queue,
            "rights": self._check_rights,
            "runtime": self._check_runtime,
            "settings": self._check_settings,
            "claims": self._check_claims,
            "s3": self._check_s3,
        }
        for name, check in checks.items():
            try:
                for finding in check(request):
                    yield name, finding
            except UsageError as error:
                yield name, Finding(Level.ERROR, error.message, error.fix)
                if name == "cluster":  # The others would only blame what is in it.
                    return
            except ApiError as error:
                if error.status != 403:
                    raise
                yield name, Finding(Level.SKIPPED, error.message, evidence=error.evidence)

    def find_kind(self) -> None:
        if not isinstance(self.kind, trainjob.TrainJob):
            self.kind, self._is_served = discovery.served_resource(self._api, self.kind.name), True
            with ignoring(403, 404):
                self.facts.assigns_ids = bool(self._api.call("GET", "/apis/security.openshift.io"))
            return
        self._is_served = True  # If its schema cannot be read, the newest is worth a strict try.
        with ignoring(404):
            self.facts.schema = trainjob_schema.read(
                self._api.call("GET", f"/openapi/v3{trainjob.JOBS.root}")
            )
            return
        self._is_served = False
        raise discovery.missing(self._api, self.kind.name)

    def find_kueue(self) -> None:
        self.workloads = kueue.workloads(self._api)
        self.facts.has_kueue = self.workloads is not None

    def _check_namespace(self, _: Request) -> Iterator[Finding]:
        self._namespace = permissions.namespace(self._api)
        yield from ()

    def _check_kind(self, request: Request) -> Iterator[Finding]:
        self.find_kind()
        kind, version = self.kind, self.kind.resource.api_version
        if isinstance(kind, trainjob.TrainJob):
            yield Finding(
                Level.OK, f"Kubeflow Trainer has the schema of {self.facts.schema.release}."
            )
        elif request.documents and (written := request.documents[0]["apiVersion"]) != version:
            message = f"The manifest is for {written}, and is sent as {version}, which is served."
            yield Finding(
                Level.WARNING, message, "The workers of v2beta1 need sshd in their image."
            )
        else:
            yield Finding(Level.OK, f"{kind.name} is served as {version}.")

    def _check_queue(self, request: Request) -> Iterator[Finding]:
        self.find_kueue()
        if not (queue := request.placement.queue):
            return
        if self.workloads:
            yield Finding(Level.OK, f"Kueue is installed, for the queue {queue}.")
        else:
            message = f"Kueue is not installed, so the queue {queue} will not hold the job."
            yield Finding(Level.WARNING, message, "Install it, or remove queue.")

    def _check_rights(self, request: Request) -> Iterator[Finding]:
        unused = {"workloads": not self.workloads, "jobs": not request.placement.lease_seconds}
        unused["rayclusters"] = not request.placement.ray_cluster
        wanted = [*rbac.BY_KIND[self.kind.name], *rbac.SHARED]
        wanted = [right for right in wanted if not unused.get(right.resource)]
        if not request.has_bootstrap and request.spec.folder.startswith("pvc:"):
            wanted += rbac.TO_COMMIT
        namespace = self._api.namespace
        if not (lacked := permissions.missing_permissions(self._api, wanted, namespace)):
            yield Finding(Level.OK, f"This account has all that a step needs in {namespace}.")
            return
        denial = rbac.Denial(permissions.account(self._api), lacked, namespace)
        if all(right.without for right in lacked):
            losses = ", and ".join(dict.fromkeys(right.without for right in lacked))
            fix = f"{self.facts.command('manifests rbac')} prints the Role."
            yield Finding(Level.WARNING, f"{denial} So {losses}.", fix, denial.remedy())
        else:
            fix = "Ask an administrator to apply the Role that is shown."
            if request.placement.lease_seconds and any(r.resource == "jobs" for r in lacked):
                fix += f" {lease.WITHOUT}"
            yield Finding(Level.ERROR, str(denial), fix, denial.remedy())

    def _check_runtime(self, request: Request) -> Iterator[Finding]:
        if not self._is_served:
            return
        self.look_up(request)
        if isinstance(self.kind, trainjob.TrainJob) and not request.documents:
            enforced = dig(self._namespace, "metadata", "labels").get(_POD_SECURITY)
            yield from runtime_compatibility.of_runtime(
                request, self.facts, is_restricted=enforced == "restricted"
            )
        if self.facts.ray_cluster:
            yield from runtime_compatibility.of_ray_cluster(request, self.facts.ray_cluster)

    def look_up(self, request: Request) -> None:
        """The runtime or the RayCluster that the job names."""
        spec = request.documents[0]["spec"] if request.documents else {}
        cluster = dig(spec, "clusterSelector").get(
            rayjob.CLUSTER_LABEL, request.placement.ray_cluster
        )
        if isinstance(self.kind, trainjob.TrainJob):
            name = dig(spec, "runtimeRef").get("name", request.placement.runtime)
            beside = [d for d in request.documents if d["kind"] in trainjob_runtimes.KINDS]
            if own := [d for d in beside if d["metadata"]["name"] == name]:
                self.facts.runtime = own[0]
            else:
                self._find_runtime(name)
        elif cluster:
            self.facts.ray_cluster = self._api.get(rayjob.CLUSTERS, cluster) or {}
            if not self.facts.ray_cluster:
                raise UsageError(
                    f"There is no RayCluster {cluster!r} in the namespace {self._api.namespace}.",
                    fix="Correct its name. Without one, the job gets a cluster of its own.",
                )

    def _find_runtime(self, name: str) -> None:
        refusal = None
        for kind, resource in trainjob_runtimes.KINDS.items():
            try:
                if found := self._api.get(resource, name):
                    self.facts.runtime_kind, self.facts.runtime = kind, found
                    return
                if refusal:  # It is not cluster-wide, so it can only be the one that we cannot see.
                    self.facts.runtime_kind = trainjob_runtimes.NAMESPACED
            except ApiError as error:
                if error.status != 403:
                    raise
                refusal = error
        if refusal:
            raise refusal
        names = {runtime["metadata"]["name"] for runtime in discovery.runtimes(self._api)[0]}
        raise UsageError(
            f"There is no runtime {name!r} in the namespace {self._api.namespace} or the cluster.",
            fix=f"{choices(name, names)} {self.facts.command('manifests runtime')} prints one.",
        )

    def _check_settings(self, request: Request) -> Iterator[Finding]:
        if not self._is_served:
            return
        self.find_default_queue(request)
        self.objects(request, f"{request.key}-0")
        if isinstance(self.kind, trainjob.TrainJob):
            yield from runtime_compatibility.of_settings(request, self.facts)

    def find_default_queue(self, request: Request) -> None:
        """Ask Kueue's webhook whether it takes a job that names no queue, where that matters."""
        if not isinstance(self.kind, trainjob.TrainJob):
            return
        facts = self.facts
        matters = runtime_compatibility.asked_grace(request) or not facts.schema.has_pod_metadata
        if not facts.has_kueue or facts.queues(request) or not matters:
            return
        job = {"apiVersion": trainjob.JOBS.api_version, "kind": self.kind.name}
        spec = request.documents[0]["spec"] if request.documents else {}
        reference = {"kind": facts.runtime_kind, "name": request.placement.runtime}
        probe = {**job, "metadata": {"generateName": "kfp-trainjob-"}}
        path, query = self._api.path(trainjob.JOBS), {"dryRun": "All"}
        body = {**probe, "spec": {"runtimeRef": spec.get("runtimeRef", reference)}}
        # Without an answer, a shorter grace period costs less than a job that never starts.
        facts.queues_unasked = facts.schema.has_pod_metadata
        with ignoring(400, 403, 422):
            facts.queues_unasked = self.kind.is_suspended(self._api.call("POST", path, query, body))

    def _check_claims(self, request: Request) -> Iterator[Finding]:
        beside = [d for d in request.documents if d["kind"] == "PersistentVolumeClaim"]
        for name in dict.fromkeys(mount.name for mount in request.mounts if mount.kind == "pvc"):
            to_come = next((d for d in beside if d["metadata"]["name"] == name), None)
            yield self._judge_claim(name, self._api.get(CLAIMS, name) or to_come, request)

    def _judge_claim(self, name: str, claim: Object | None, request: Request) -> Finding:
        if claim is None:
            return Finding(
                Level.ERROR,
                f"The PVC {name} does not exist in the namespace {self._api.namespace}.",
                "Create it, or correct its name. "
                f"{self.facts.command('manifests pvc')} prints one.",
            )
        modes = dig(claim, "status").get("accessModes") or claim["spec"]["accessModes"]
        title = f"The PVC {name} is {' and '.join(modes)}"
        storage = uris.parse(request.spec.folder)
        if modes == ["ReadOnlyMany"] and (storage.scheme, storage.host) == ("pvc", name):
            return Finding(Level.ERROR, f"{title}, and the job writes to it.", "Use another claim.")
        if (
            request.num_nodes > 1
            and request.kind != "Job"
            and not {"ReadWriteMany", "ReadOnlyMany"} & set(modes)
        ):
            message = f"{title}, so {request.num_nodes} nodes on several machines cannot share it."
            pinned = "kubernetes.io/hostname" in request.placement.node_selector
            if not pinned or "ReadWriteOnce" not in modes:
                fix = (
                    "Use a ReadWriteMany claim or S3, or hold the job to one machine with "
                    "kubernetes.io/hostname in node_selector."
                )
                return Finding(Level.ERROR, message, fix)
        return Finding(Level.OK, f"{title}, and {dig(claim, 'status').get('phase', 'new')}.")

    def _check_s3(self, request: Request) -> Iterator[Finding]:
        placement = request.placement
        if uris.parse(request.spec.folder).scheme != "s3":
            return
        endpoint = placement.env.get(env.S3_ENDPOINT, "")
        if _is_loopback(endpoint):
            yield Finding(
                Level.WARNING,
                f"The S3 endpoint for the pods is {endpoint}, which in a pod is the pod itself.",
                "Set s3.endpoint in the site file to the address inside the cluster.",
            )
        if not placement.s3_secret:
            if "AWS_ACCESS_KEY_ID" not in {**placement.secret_env, **placement.env, **request.env}:
                message = "No Secret gives the pods S3 keys, so they need a role of their own."
                level = Level.OK if placement.service_account else Level.WARNING
                yield Finding(level, message, "Else set s3.secret in the site file.")
            return
        secret = self._api.get(SECRETS, placement.s3_secret)
        keys = list(env.S3_SECRET_KEYS)
        if not any(set(pair) <= dig(secret or {}, "data").keys() for pair in (keys[:2], keys[2:4])):
            pairs = f"{' and '.join(keys[:2])}, or {' and '.join(keys[2:4])}"
            fault = "lacks the S3 keys" if secret else "does not exist"
            raise UsageError(
                f"The Secret {placement.s3_secret} {fault} in the namespace {self._api.namespace}.",
                fix=f"{'Give it' if secret else 'Create it, with'} {pairs}.",
            )
        yield Finding(Level.OK, f"The Secret {placement.s3_secret} has the S3 keys.")


def before_job(api: Api, request: Request) -> ClusterChecks:
    """Raises at the first error. A check that this account may not make never stops a job."""
    cluster = ClusterChecks(api, request.kind)
    for name, finding in cluster.check(request):
        if finding.level is Level.ERROR:
            raise UsageError(finding.message, fix=finding.fix, evidence=finding.evidence)
        if finding.level is Level.WARNING:
            logger.warning(f"{finding}")
        elif finding.level is Level.SKIPPED and name != "s3":  # The shipped Role reads no Secret.
            logger.info(f"note: The {name} check was skipped. {finding}")
    return cluster


def _is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
