"""Stands in for the KFP backend: runs each task of a compiled pipeline as a pod of the test bed.

It follows the backend's driver and launcher, which are stricter than `kfp.local`. It runs
conditions but no loops, and keeps artifacts in a folder that stands for KFP's object store.
"""

import graphlib
import json
import math
import re
import shutil
import uuid

import yaml

from testbed.namespace import ACCOUNT
from testbed.servers import until

ROOT = "minio://mlpipeline/v2/artifacts"
_TYPES = {
    "STRING": (str,),
    "NUMBER_INTEGER": (int, float),
    "NUMBER_DOUBLE": (int, float),
    "BOOLEAN": (bool,),
    "LIST": (list,),
    "STRUCT": (dict,),
}


class StepFailed(Exception):
    pass


def through_protobuf(value):
    """Every number becomes a double, which Go prints without a fraction where it has none."""
    if isinstance(value, dict):
        return {key: through_protobuf(item) for key, item in value.items()}
    if isinstance(value, list):
        return [through_protobuf(item) for item in value]
    if isinstance(value, int | float) and not isinstance(value, bool):
        assert math.isfinite(value), "protobuf JSON has no NaN"
        return int(float(value)) if float(value).is_integer() else float(value)
    return value


class Run:
    def __init__(self, namespace, compiled, **parameters):
        self._space, self.id = namespace, str(uuid.uuid4())
        self._spec, *platform = yaml.safe_load_all(compiled.read_text())
        self._platform = {}
        if platform:
            self._platform = platform[0]["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
        declared = self._spec["root"].get("inputDefinitions", {}).get("parameters", {})
        defaults = {name: entry.get("defaultValue") for name, entry in declared.items()}
        self._parameters = through_protobuf(defaults | parameters)
        self._store = namespace.folder / f"object-store-{self.id}"
        self._claim = f"pod-disk-{self.id[:8]}"
        namespace.add_claim(self._claim)
        self._disk = namespace.claim_folder(self._claim)
        self.parameters, self.artifacts, self.logs, self.pods = {}, {}, {}, {}

    def execute(self):
        return self._run_dag(self._spec["root"]["dag"], self._parameters)

    def _run_dag(self, dag, inputs):
        graph = {name: task.get("dependentTasks", []) for name, task in dag["tasks"].items()}
        for name in graphlib.TopologicalSorter(graph).static_order():
            task = dag["tasks"][name]
            component = self._spec["components"][task["componentRef"]["name"]]
            sources = task.get("inputs", {}).get("parameters", {})
            values = {key: self._resolve(source, inputs) for key, source in sources.items()}
            if not _holds(task.get("triggerPolicy", {}).get("condition"), values):
                continue
            # Before KFP 2.14, outputs are filed under the display name and looked for by the key.
            shown = task["taskInfo"]["name"]
            if "dag" in component:
                self.parameters[shown] = self._run_dag(component["dag"], values)
            else:
                self._run_task(shown, task, values)

        def output(source):
            refs = source.get("valueFromOneof", {}).get("parameterSelectors")
            ran = [r for r in refs or [] if r["producerSubtask"] in self.parameters]
            (ref,) = ran if refs else [source["valueFromParameter"]]
            return self.parameters[ref["producerSubtask"]][ref["outputParameterKey"]]

        return {name: output(s) for name, s in dag.get("outputs", {}).get("parameters", {}).items()}

    def _resolve(self, source, inputs=None):
        if "componentInputParameter" in source:
            return inputs[source["componentInputParameter"]]
        if ref := source.get("taskOutputParameter"):
            return self.parameters[ref["producerTask"]][ref["outputParameterKey"]]
        constant = through_protobuf(source["runtimeValue"]["constant"])
        # Only as the whole value of a constant.
        return self.id if constant == "{{$.pipeline_job_uuid}}" else constant

    def _run_task(self, name, task, values):
        component = self._spec["components"][task["componentRef"]["name"]]
        values = {key: value for key, value in values.items() if value is not None}
        for key, declared in component["inputDefinitions"]["parameters"].items():
            assert key in values or declared.get("isOptional"), f"no value for {key}"
            if key in values:
                assert type(values[key]) in _TYPES[declared["parameterType"]], (
                    f"type mismatch: {key}"
                )

        # Each pod starts with an empty disk, and its input artifacts are downloaded whole.
        for entry in self._disk.iterdir():
            shutil.rmtree(entry)
        inputs = {}
        for key, source in task["inputs"].get("artifacts", {}).items():
            ref = source["taskOutputArtifact"]
            artifact = self.artifacts[ref["producerTask"]][ref["outputArtifactKey"]]
            assert artifact["uri"].startswith(ROOT), "the launcher cannot download this URI"
            _copy(self._store, self._disk, artifact["uri"])
            inputs[key] = {"artifacts": [artifact]}
        prefix = f"{ROOT}/{self._spec['pipelineInfo']['name']}/{self.id}/{name}/{uuid.uuid4()}"
        outputs = {
            key: {"name": key, "type": declared["artifactType"], "uri": f"{prefix}/{key}"}
            for key, declared in component["outputDefinitions"].get("artifacts", {}).items()
        }
        executor_input = {
            "inputs": {"parameterValues": values, "artifacts": inputs},
            "outputs": {
                "artifacts": {key: {"artifacts": [artifact]} for key, artifact in outputs.items()},
                "outputFile": "/minio/outputs/output_metadata.json",
            },
        }
        self._run_pod(name, component["executorLabel"], executor_input)

        result = json.loads((self._disk / "outputs" / "output_metadata.json").read_text())
        self.parameters[name] = through_protobuf(result.get("parameterValues", {}))
        for key, artifact in outputs.items():
            written = result["artifacts"][key]["artifacts"][0]
            assert written["uri"] == artifact["uri"], "a changed URI fails here or in the consumer"
            assert None not in written["metadata"].values(), "metadata cannot hold None"
            artifact["metadata"] = through_protobuf(written["metadata"])
            artifact["size"] = _copy(self._disk, self._store, artifact["uri"])
        self.artifacts[name] = outputs

    def _run_pod(self, name, label, executor_input):
        container = self._spec["deploymentSpec"]["executors"][label]["container"]
        values = executor_input["inputs"]["parameterValues"]

        def substitute(text):
            # Pasted with no escaping, into the JSON as well.
            pattern = r"\{\{\$\.inputs\.parameters\['([^']+)'\]\}\}"
            return re.sub(pattern, lambda match: str(values[match[1]]), text)

        # The launcher fills in {{$}} inside the pod, so Kubernetes never expands what is in it.
        filled = substitute(json.dumps(executor_input))
        assert len(filled.encode()) < 128 * 1024, "Argument list too long"
        args = [word.replace("{{$}}", filled.replace("$", "$$")) for word in container["args"]]
        platform = self._platform.get(label, {})
        claims = {self._claim: "/minio"} | {
            self._resolve(mount["pvcNameParameter"]): mount["mountPath"]
            for mount in platform.get("pvcMount", [])
        }
        volumes = [{"name": c, "persistentVolumeClaim": {"claimName": c}} for c in claims]
        mounts = [{"name": claim, "mountPath": path} for claim, path in claims.items()]
        for secret in platform.get("secretAsVolume", []):
            source = self._resolve(secret["secretNameParameter"])
            volumes.append({"name": source, "secret": {"secretName": source}})
            mounts.append({"name": source, "mountPath": secret["mountPath"]})
        env = container.get("env", []) + [
            {
                "name": entry["envVar"],
                "valueFrom": {
                    "secretKeyRef": {
                        "name": self._resolve(secret["secretNameParameter"]),
                        "key": entry["secretKey"],
                        "optional": secret.get("optional", False),
                    }
                },
            }
            for secret in platform.get("secretAsEnv", [])
            for entry in secret["keyToEnv"]
        ]
        main = {
            "name": "main",
            "image": substitute(container["image"]),
            "command": container["command"],
            "args": args,
            "env": env,
            "volumeMounts": mounts,
        }
        spec = {
            "restartPolicy": "Never",
            "serviceAccountName": ACCOUNT,
            "containers": [main],
            "volumes": volumes,
        }
        api, pods = self._space.api, f"{self._space.core}/pods"
        self.pods[name] = api.create(pods, {"metadata": {"generateName": f"{name}-"}, "spec": spec})
        path = f"{pods}/{self.pods[name]['metadata']['name']}"

        def final_phase():
            phase = api.get(path)["status"]["phase"]
            return phase in ("Succeeded", "Failed") and phase

        phase = until(final_phase, 300, what=name)
        self.logs[name] = api.request("GET", f"{path}/log").text
        if phase == "Failed":
            raise StepFailed(self.logs[name][-6000:])


def _holds(condition, values):
    if condition is None:
        return True
    match = re.fullmatch(r"(!?)\(?inputs\.parameter_values\['(.+)'\] == true\)?", condition)
    return (values[match[2]] is True) != bool(match[1])


def _copy(source_root, target_root, uri):
    """Returns the artifact's size. One that was never written is no error."""
    source, target = (root / uri.removeprefix("minio://") for root in (source_root, target_root))
    if not source.exists():
        return 0
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    return target.stat().st_size
