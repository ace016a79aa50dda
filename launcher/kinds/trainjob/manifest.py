"""Migrates a user's own TrainJob to the served schema, and adds our changes to it."""

import copy

from kfp_trainjob.launcher import frameworks
from kfp_trainjob.launcher.kinds import job_labels, pod_template, user_pods
from kfp_trainjob.launcher.kinds.merge import merge
from kfp_trainjob.launcher.kinds.trainjob import overrides, runtimes
from kfp_trainjob.launcher.kinds.trainjob.runtimes import CONTAINER, LAUNCHER
from kfp_trainjob.launcher.kinds.trainjob.schemas import Schema
from kfp_trainjob.launcher.kube.objects import Object, dig, main_container
from kfp_trainjob.launcher.request import Request


def migrate(document: Object, schema: Schema) -> None:
    spec, is_new = dig(document, "spec"), schema.override == "runtimePatches"
    if document["kind"] in runtimes.KINDS:
        if is_new:
            dig(spec, "mlPolicy", "torch").pop("numProcPerNode", None)
        return
    unserved = set(overrides.FIELDS) - {schema.override}
    if is_new:
        unserved |= {"labels", "annotations"}
    if spec.keys() & unserved:
        layers, for_jobset = overrides.read(spec)
        for field in {*unserved, schema.override}:
            spec.pop(field, None)
        spec |= overrides.write(schema, layers or [{}], for_jobset, "manifest")
    procs = dig(spec, "trainer").get("numProcPerNode")
    if is_new and isinstance(procs, str):  # From v2.2 it is an integer, and absent for "auto".
        del spec["trainer"]["numProcPerNode"]
        spec["trainer"] |= {"numProcPerNode": int(procs)} if procs.isdecimal() else {}
    if not is_new and "activeDeadlineSeconds" in spec:
        raise overrides.unsupported(schema, "take activeDeadlineSeconds, which timeout can replace")


def adapt(spec: Object, request: Request, runtime: Object, schema: Schema, name: str) -> None:
    output, trainer = pod_template.output(request), spec.setdefault("trainer", {})
    user_pods.add_variables(trainer, output.variables, request)
    user_pods.add_exit_hook(trainer, request)

    known = runtimes.jobs(runtime)
    has_launcher = LAUNCHER in known if known else request.framework is frameworks.MPI
    targets = [CONTAINER, LAUNCHER] if has_launcher else [CONTAINER]
    theirs, for_jobset = overrides.read(spec)
    layer: overrides.Layer = {}
    for target in dict.fromkeys([*targets, *known]):
        beneath = [dig(known, target, "spec", "template"), *(dig(each, target) for each in theirs)]
        changes = layer[target] = overrides.tied_to_lease(name, dig(known, target))
        if schema.has_pod_metadata:
            user_pods.add_labels(changes, request, name, *beneath)
        if output.mount and target in targets:
            volumes = [v for each in beneath for v in dig(each, "spec").get("volumes", [])]
            volume = user_pods.volume_for(output.pvc, volumes if schema.has_pod_metadata else [])
            changes["spec"]["volumes"].append(copy.deepcopy(volume))
            main_container(changes)["volumeMounts"].append({"name": volume["name"], **output.mount})
    for_jobset = merge(job_labels.of_children(request), for_jobset)
    if not schema.has_pod_metadata:  # v2.0 takes one override for each job, so theirs are merged.
        spec |= overrides.write(schema, [*theirs, layer], for_jobset, "manifest")
        return
    written = spec.get(schema.override, [])
    added = overrides.write(schema, [layer], for_jobset, "manifest")
    managers = {each.get("manager") for each in written} - {None}
    for entry in added[schema.override]:
        while entry.get("manager") in managers:
            entry["manager"] += "-own"
    spec |= {**added, schema.override: [*written, *added[schema.override]]}
