"""A job that comes from the user's own manifest."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kfp_trainjob.contract import bundle, env
from kfp_trainjob.contract.catalog import framework_of
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.log import count, say
from kfp_trainjob.launcher import kinds, review, runtimes, upgrade
from kfp_trainjob.launcher.kinds import overrides
from kfp_trainjob.launcher.kinds.kind import main
from kfp_trainjob.launcher.objects import BESIDE, Object, dig
from kfp_trainjob.launcher.request import Request
from kfp_trainjob.launcher.review import document as reading
from kfp_trainjob.launcher.review.document import ERROR, WARNING

_MOUNTED = ".mounts"


def read(text: str, name: str, *, aloud: bool = False) -> list[Object]:
    """Its documents, with the job first."""
    documents = reading.parse(text, name)
    remarks = [remark for remark in review.review(documents) if not remark.is_mended]
    if errors := [remark for remark in remarks if remark.level == ERROR]:
        first = errors[0]
        raise UsageError(
            f"{name}, line {first.line}, {first.field}: {first.message}",
            fix=first.fix + f" It has {count(len(errors) - 1, 'more error')}." * (len(errors) > 1),
            evidence="\n".join(f"{name}:{each.line}: {each}" for each in errors[1:]),
        )
    for remark in remarks:
        if aloud and remark.level == WARNING:
            say(f"warning: {name}, line {remark.line}: {remark.message} {remark.fix}")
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
        say(f"note: {name} names the namespace {written}. The job goes to the step's own.")
    reference = dig(job, "spec", "runtimeRef").get("name", "")
    runtime = next((each for each in beside if each["kind"] in runtimes.KINDS), {})
    framework = runtimes.framework(runtime) or framework_of(kind.name, reference)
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
    return request if request.spec.in_pod else _rehearsal(request, kind, runtime)


def _rehearsal(request: Request, kind: Any, runtime: Object) -> Request:
    """Its chief's command, variables and ConfigMaps, on this computer."""
    job, spec = request.documents[0], request.documents[0]["spec"]
    templates = list(kind.templates(job))
    containers = [main(template, getattr(kind, "container", "")) for template in templates]
    if kind.name == "TrainJob":
        layers = [dig(layer, "node") for layer in overrides.read(spec)[0]]
        templates = [runtimes.node_template(runtime), *layers]
        containers = [runtimes.node_container(runtime) | dig(spec, "trainer")]
    chief = containers[0] if containers else {}
    words = [*chief.get("command", []), *chief.get("args", [])] if chief.get("command") else []
    if kind.name == "RayJob":
        words = ["sh", "-c", spec["entrypoint"]] if spec.get("entrypoint") else []
    differ = kind.name in ("PyTorchJob", "TFJob") and any(
        (each.get("command"), each.get("args")) != (chief.get("command"), chief.get("args"))
        for each in containers
    )
    if kind.name == "JobSet" or request.spec.framework == "flux":
        raise _needs_a_cluster(request, "it cannot be wired here")
    if differ or not words:
        why = "each role has a command of its own" if differ else "its command is the image's"
        raise _needs_a_cluster(request, why)

    files, moved = bundle.read(request.code), {}
    for path, data in _config_maps(request, templates[: None if kind.name == "TrainJob" else 1]):
        moved[path] = f"{_MOUNTED}{path}"
        files |= {f"{moved[path]}/{key}": text.encode() for key, text in data.items()}
    variables = {each["name"]: each["value"] for each in chief.get("env", []) if "value" in each}
    if kind.name == "RayJob":
        variables |= {k: str(v) for k, v in dig(upgrade.runtime_env(spec), "env_vars").items()}

    def here(text: str) -> str:
        for path, folder in moved.items():
            text = re.sub(rf"(?<![\w./]){re.escape(path)}(?![\w.-])", folder, text)
        text = text.replace(f"$({env.OUTPUT_DIR})", env.OUTPUT_DIR_TOKEN)
        return re.sub(
            r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text
        )

    for path in re.findall(r"(?<![\w./}])/[\w./-]+\.(?:py|sh)\b", here(" ".join(words))):
        if not os.path.exists(path):
            raise _needs_a_cluster(request, f"{path} is in its image")
    if unset := [each["name"] for each in chief.get("env", []) if "valueFrom" in each]:
        say(f"note: Only a cluster sets {', '.join(unset)}. If the job needs that, export it here.")
    shown = shlex.join(map(here, words))[:300]
    say(f"Rehearsing {request.spec.manifest} with this computer's programs: {shown}")
    procs = str(spec.get("nprocPerNode") or chief.get("numProcPerNode") or "")
    roles = kind.roles(job) if kind.name == "TFJob" else {}
    servers = roles.get("ps", {"replicas": 0}).get("replicas", 1)
    return replace(
        request,
        documents=(),
        code=bundle.pack(files),
        spec=replace(request.spec, command=list(map(here, words))),
        env={**{name: here(value) for name, value in variables.items()}, **request.env},
        num_nodes=roles.get("worker", {}).get("replicas", 1) if servers else request.num_nodes,
        procs_per_node=int(procs) if procs.isdecimal() else None,
        parameter_servers=servers,
    )


def _needs_a_cluster(request: Request, why: str) -> UsageError:
    return UsageError(
        f"{request.spec.manifest} cannot run on this computer: {why}.",
        fix="Pass --cluster, or compile the pipeline and run it on KFP.",
    )


def _config_maps(request: Request, templates: list[Object]) -> Iterator[tuple[str, Object]]:
    """Each mount's path, with the files that the manifest's own ConfigMaps put there."""
    own = {
        d["metadata"]["name"]: dig(d, "data") for d in request.documents if d["kind"] == "ConfigMap"
    }
    pods = [dig(template, "spec") for template in templates]
    volumes = {v["name"]: dig(v, "configMap") for pod in pods for v in pod.get("volumes", [])}
    for mount in (m for template in templates for m in main(template).get("volumeMounts", [])):
        source, path = volumes.get(mount["name"], {}), mount["mountPath"].rstrip("/")
        if data := own.get(source.get("name")):
            items = source.get("items") or [{"key": key, "path": key} for key in data]
            named = {item["path"]: data[item["key"]] for item in items if item["key"] in data}
            if mount.get("subPath") in named:
                path, _, file = path.rpartition("/")
                named = {file: named[mount["subPath"]]}
            if path:
                yield path, named
