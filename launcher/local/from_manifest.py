"""Runs what a user's manifest would run, on this computer."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace

from kfp_trainjob.contract import bundle, env
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.launcher.kinds import trainjob_overrides, trainjob_runtimes
from kfp_trainjob.launcher.kinds.base import Kind, main_container
from kfp_trainjob.launcher.kinds.training_operator import TFJob
from kfp_trainjob.launcher.kube.objects import Object, dig
from kfp_trainjob.launcher.manifests import migrate
from kfp_trainjob.launcher.request import Request

_MOUNTED = ".mounts"


def of_manifest(request: Request, kind: Kind, runtime: Object) -> Request:
    """With its chief's command, variables and ConfigMaps."""
    job, spec = request.documents[0], request.documents[0]["spec"]
    templates = list(kind.templates(job))
    containers = [main_container(template, kind.container) for template in templates]
    if kind.name == "TrainJob":
        layers = [dig(layer, "node") for layer in trainjob_overrides.read(spec)[0]]
        templates = [trainjob_runtimes.node_template(runtime), *layers]
        containers = [trainjob_runtimes.node_container(runtime) | dig(spec, "trainer")]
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
        variables |= {k: str(v) for k, v in dig(migrate.runtime_env(spec), "env_vars").items()}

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
        logger.info(
            f"note: Only a cluster sets {', '.join(unset)}. If the job needs that, export it here."
        )
    shown = shlex.join(map(here, words))[:300]
    logger.info(f"Rehearsing {request.spec.manifest} with this computer's programs: {shown}")
    procs = str(spec.get("nprocPerNode") or chief.get("numProcPerNode") or "")
    roles = kind.roles(job) if isinstance(kind, TFJob) else {}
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
    for mount in (
        m for template in templates for m in main_container(template).get("volumeMounts", [])
    ):
        source, path = volumes.get(mount["name"], {}), mount["mountPath"].rstrip("/")
        if data := own.get(source.get("name")):
            items = source.get("items") or [{"key": key, "path": key} for key in data]
            named = {item["path"]: data[item["key"]] for item in items if item["key"] in data}
            if mount.get("subPath") in named:
                path, _, file = path.rpartition("/")
                named = {file: named[mount["subPath"]]}
            if path:
                yield path, named
