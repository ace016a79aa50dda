"""Runs the checks of a cluster in order, before each job and for `doctor`."""

import functools
from collections.abc import Callable, Iterator

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.launcher import kinds
from kfp_trainjob.launcher.finding import Finding, Level
from kfp_trainjob.launcher.kinds.base import ClusterFacts
from kfp_trainjob.launcher.kube import rbac
from kfp_trainjob.launcher.kube.client import Api
from kfp_trainjob.launcher.kube.errors import ApiError, ignoring
from kfp_trainjob.launcher.kube.objects import Object, Resource, dig
from kfp_trainjob.launcher.manifests import render
from kfp_trainjob.launcher.monitor import kueue
from kfp_trainjob.launcher.preflight import discovery, permissions, step_role, storage_checks
from kfp_trainjob.launcher.request import Request

_POD_SECURITY = "pod-security.kubernetes.io/enforce"


class ClusterChecks:
    """The checks also collect `kind` and `facts`, on which the job's manifest depends."""

    def __init__(self, api: Api, kind: str = kinds.DEFAULT.name) -> None:
        self._api = api
        self.kind, self.facts = kinds.get(kind), ClusterFacts(namespace=api.namespace)
        self.workloads: Resource | None = None
        self._is_missing = False

    def objects(self, request: Request, name: str) -> list[Object]:
        return render.build(self.kind, request, self.facts, name)

    def check(self, request: Request) -> Iterator[tuple[str, Finding]]:
        checks: dict[str, Callable[[Request], Iterator[Finding]]] = {
            "cluster": self._check_namespace,
            "trainer": self._check_kind,
            "queue": self._check_queue,
            "rbac": self._check_permissions,
            "runtime": self._check_runtime,
            "settings": self._check_settings,
            "pvc": functools.partial(storage_checks.check_pvcs, self._api),
            "s3": functools.partial(storage_checks.check_s3, self._api),
        }
        for name, check in checks.items():
            try:
                for finding in check(request):
                    yield name, finding
            except UsageError as error:
                yield name, Finding(Level.ERROR, error.message, error.fix)
                if name == "cluster":  # Without the namespace, the other errors would mislead.
                    return
            except ApiError as error:
                if error.status != 403:
                    raise
                yield name, Finding(Level.SKIPPED, error.message, evidence=error.evidence)

    def find_kind(self) -> None:
        """Find the served release. If RBAC hides it, the preferred release is still worth a try."""
        versions = (kind.discover(self._api) for kind in kinds.named(self.kind.name))
        if (served := next(filter(None, versions), None)) is None:
            self._is_missing = True
            raise discovery.missing(self._api, self.kind.name)
        self.kind = served
        with ignoring(403, 404):
            self.facts.assigns_fs_group = bool(self._api.call("GET", "/apis/security.openshift.io"))

    def find_kueue(self) -> None:
        self.workloads = kueue.workloads(self._api)
        self.facts.has_kueue = self.workloads is not None

    def find_all(self, request: Request) -> None:
        """Collect what the job's manifest depends on, without running the checks."""
        self.find_kind()
        self.find_kueue()
        with ignoring(403):
            self.kind.find_runtime(self._api, request, self.facts)
        self.kind.find_default_queue(self._api, request, self.facts)

    def _check_namespace(self, _: Request) -> Iterator[Finding]:
        labels = dig(permissions.namespace(self._api), "metadata", "labels")
        self.facts.is_restricted = labels.get(_POD_SECURITY) == "restricted"
        yield from ()

    def _check_kind(self, request: Request) -> Iterator[Finding]:
        self.find_kind()
        yield self.kind.check_version(request)

    def _check_queue(self, request: Request) -> Iterator[Finding]:
        self.find_kueue()
        if not (queue := request.placement.queue):
            return
        if self.workloads:
            yield Finding(Level.OK, f"Kueue is installed, for the queue {queue}.")
        else:
            message = f"Kueue is not installed, so the queue {queue} will not hold the job."
            yield Finding(Level.WARNING, message, "Install it, or remove queue.")

    def _check_permissions(self, request: Request) -> Iterator[Finding]:
        needed = step_role.for_request(request, uses_kueue=bool(self.workloads))
        namespace = self._api.namespace
        if not (missing := permissions.missing_permissions(self._api, needed, namespace)):
            yield Finding(Level.OK, f"This account has all that a step needs in {namespace}.")
            return
        denial = rbac.Denial(permissions.account(self._api), missing, namespace)
        if all(each.loss for each in missing):
            losses = ", and ".join(dict.fromkeys(each.loss for each in missing))
            fix = f"{self.facts.command('manifests rbac')} prints the Role."
            yield Finding(Level.WARNING, f"{denial} So {losses}.", fix, denial.remedy())
        else:
            fix = "Ask an administrator to apply the Role that is shown."
            if request.placement.lease_seconds and any(e.resource == "jobs" for e in missing):
                fix += f" {step_role.WITHOUT_LEASE}"
            yield Finding(Level.ERROR, str(denial), fix, denial.remedy())

    def _check_runtime(self, request: Request) -> Iterator[Finding]:
        if not self._is_missing:
            self.kind.find_runtime(self._api, request, self.facts)
            yield from self.kind.check_runtime(request, self.facts)

    def _check_settings(self, request: Request) -> Iterator[Finding]:
        if not self._is_missing:
            self.kind.find_default_queue(self._api, request, self.facts)
            self.objects(request, f"{request.key}-0")
            yield from self.kind.check_settings(request, self.facts)


def before_job(api: Api, request: Request) -> ClusterChecks:
    """Raise at the first error. A check that RBAC denies is skipped, and does not stop the job."""
    cluster = ClusterChecks(api, request.kind)
    for name, finding in cluster.check(request):
        if finding.level is Level.ERROR:
            raise UsageError(finding.message, fix=finding.fix, evidence=finding.evidence)
        if finding.level is Level.WARNING:
            logger.warning(str(finding))
        elif finding.level is Level.SKIPPED and name != "s3":  # The shipped Role reads no Secret.
            logger.info(f"note: The {name} check was skipped. {finding}")
    return cluster
