"""A job that comes from the user's own manifest."""

from dataclasses import replace

from kfp_trainjob.contract import bundle
from kfp_trainjob.contract.catalog import framework_of
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.secrets import secret_guard
from kfp_trainjob.contract.util.formatting import count
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.launcher import kinds
from kfp_trainjob.launcher.kinds import trainjob_runtimes
from kfp_trainjob.launcher.kube.objects import BESIDE, Object, dig
from kfp_trainjob.launcher.local import from_manifest
from kfp_trainjob.launcher.manifests import lint
from kfp_trainjob.launcher.manifests.lint import document as reading
from kfp_trainjob.launcher.manifests.lint.document import ERROR, WARNING
from kfp_trainjob.launcher.request import Request


def read(text: str, name: str, *, aloud: bool = False) -> list[Object]:
    """Its documents, with the job first."""
    documents = reading.parse(text, name)
    for each in documents:
        secret_guard.check(each.body, f"in {name}, ")
    remarks = [remark for remark in lint.review(documents) if not remark.is_mended]
    errors = [remark for remark in remarks if remark.level == ERROR]
    # The others are left to the API server, which gets the job with strict validation.
    if any(remark.is_certain for remark in errors):
        first = errors[0]
        raise UsageError(
            f"{name}, line {first.line}, {first.field}: {first.message}",
            fix=first.fix + f" It has {count(len(errors) - 1, 'more error')}." * (len(errors) > 1),
            evidence="\n".join(f"{name}:{each.line}: {each}" for each in errors[1:]),
        )
    for remark in remarks:
        if aloud and remark.level in (WARNING, ERROR):
            place = f"{name}, line {remark.line}, {remark.field}"
            logger.warning(f"{place}: {remark.message} {remark.fix}")
    jobs = [each.body for each in documents if kinds.of(each.body)]
    beside = [each.body for each in documents if each.body not in jobs]
    for other in (each["kind"] for each in beside if each["kind"] not in BESIDE):
        use = ", and give train its name as ray_cluster=" * (other == "RayCluster")
        raise UsageError(
            f"{name} holds a {other}, which a step does not create.",
            fix=f"Apply that with kubectl{use}. A manifest may have {', '.join(BESIDE)}.",
        )
    if len(jobs) != 1:
        names = ", ".join(dict.fromkeys(kind.name for kind in kinds.ALL))
        fix = f"Give each train step a file with one of {names}."
        raise UsageError(f"{name} holds {count(len(jobs), 'job')}.", fix=fix)
    return [*jobs, *beside]


def as_request(request: Request) -> Request:
    name = request.spec.manifest
    job, *beside = documents = read(bundle.read(request.code)[name].decode(), name, aloud=True)
    kind = kinds.of(job)
    assert kind is not None
    if request.spec.in_pod and (written := dig(job, "metadata").get("namespace")):
        logger.info(f"note: {name} names the namespace {written}. The job goes to the step's own.")
    reference = dig(job, "spec", "runtimeRef").get("name", "")
    runtime = next((each for each in beside if each["kind"] in trainjob_runtimes.KINDS), {})
    framework = trainjob_runtimes.framework(runtime) or framework_of(kind.name, reference)
    # The rest of the site's settings are for the jobs that we build.
    placement = replace(request.placement, mounts=(), patch={}, gang="", ray_cluster="")
    request = replace(
        request,
        kind=kind.name,
        documents=documents,
        num_nodes=max(kind.nodes(job), 1),
        placement=replace(
            placement, node_selector={}, affinity={}, tolerations=(), service_account=""
        ),
        spec=replace(request.spec, framework=framework, image=""),
    )
    return request if request.spec.in_pod else from_manifest.of_manifest(request, kind, runtime)
