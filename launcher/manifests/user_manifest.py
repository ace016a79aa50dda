"""Reads a user's own manifest, and turns it into a request."""

from dataclasses import replace

from kfp_trainjob.contract import bundle
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.secrets import secret_guard
from kfp_trainjob.contract.util.formatting import count
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.launcher import kinds
from kfp_trainjob.launcher.finding import Level
from kfp_trainjob.launcher.kube.objects import Object, dig
from kfp_trainjob.launcher.lint import document
from kfp_trainjob.launcher.manifests import local_run
from kfp_trainjob.launcher.manifests.review import review
from kfp_trainjob.launcher.request import Request


def read(text: str, name: str, *, log_warnings: bool = False) -> list[Object]:
    """Check a file of manifests, and return its documents with the job first."""
    documents = document.parse(text, name)
    for each in documents:
        secret_guard.check(each.body, f"in {name}, ")
    findings = [finding for finding in review(documents) if not finding.is_auto_fixed]
    errors = [finding for finding in findings if finding.level is Level.ERROR]
    # Uncertain errors are left to the API server, which gets the job with strict validation.
    if any(finding.is_certain for finding in errors):
        first, *rest = errors
        more = f" The file has {count(len(rest), 'more error')}." if rest else ""
        raise UsageError(
            f"{name}, line {first.line}, {first.field}: {first.message}",
            fix=first.fix + more,
            evidence="\n".join(f"{name}:{each.line}: {each}" for each in rest),
        )
    for finding in findings:
        if log_warnings and finding.level in (Level.WARNING, Level.ERROR):
            place = f"{name}, line {finding.line}, {finding.field}"
            logger.warning(f"{place}: {finding.message} {finding.fix}")
    jobs = [each.body for each in documents if kinds.of(each.body)]
    others = [each.body for each in documents if each.body not in jobs]
    if unsupported := [each for each in others if each["kind"] not in kinds.companions()]:
        raise _not_created(name, unsupported[0])
    if len(jobs) != 1:
        names = ", ".join(dict.fromkeys(kind.name for kind in kinds.ALL))
        fix = f"Give each train step a file with one of {names}."
        raise UsageError(f"{name} holds {count(len(jobs), 'job')}.", fix=fix)
    return [*jobs, *others]


def _not_created(name: str, body: Object) -> UsageError:
    fix, kind = "Apply that with kubectl", kinds.related_to(body)
    if kind and (existing := kind.existing_objects.get(body["kind"])):
        fix += f", and give train its name as {existing[1]}="
    return UsageError(
        f"{name} holds a {body['kind']}, which a step does not create.",
        fix=f"{fix}. A manifest may have {', '.join(kinds.companions())}.",
    )


def as_request(request: Request) -> Request:
    name = request.spec.manifest
    documents = read(bundle.read(request.code)[name].decode(), name, log_warnings=True)
    kind = kinds.of(job := documents[0])
    assert kind is not None
    if request.spec.in_pod and (written := dig(job, "metadata").get("namespace")):
        logger.info(f"note: {name} names the namespace {written}. The job goes to the step's own.")
    # These settings of the site apply only to the jobs that we generate.
    placement = replace(request.placement, mounts=(), patch={}, gang="", ray_cluster="")
    placement = replace(placement, node_selector={}, affinity={}, tolerations=())
    request = replace(
        request,
        kind=kind.name,
        documents=documents,
        num_nodes=max(kind.nodes(job), 1),
        placement=replace(placement, service_account=""),
        spec=replace(request.spec, image=""),
    )
    request = kind.read_manifest(request)
    return request if request.spec.in_pod else local_run.as_command(request, kind)
