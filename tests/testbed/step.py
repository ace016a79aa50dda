"""One compiled `train` step as a process of this machine, which a test can kill and start again."""

import json
import os
import shlex
import sys
import uuid

from helpers import Running, compile_body
from kfp_trainjob.components import Site, train


def shell(script, kind="TrainJob"):
    """A patch that runs `script` in place of the bootstrap, which saves torch's start-up time."""
    fields = {"command": ["sh", "-c", script.replace("$", "$$")], "args": []}
    pod = {"spec": {"containers": [{"name": "node", **fields}]}}
    return {
        "TrainJob": {"spec": {"trainer": fields}},
        "MPIJob": {"spec": {"mpiReplicaSpecs": {"Launcher": {"template": pod}}}},
        "RayJob": {"spec": {"entrypoint": shlex.join(["sh", "-c", script])}},
    }.get(kind, {"pod": pod})


# Ends when the test says so, or at once on SIGTERM.
GATE = (
    'trap "exit 143" TERM; echo "started $PET_NODE_RANK"; '
    "until [ -e /kfp-trainjob/pvc/models/go ]; do sleep 0.1; done; echo finished"
)


class Step:
    def __init__(self, namespace, script=None, *, site=None, **arguments):
        if script is not None:
            patch = {
                **arguments.get("patch", {}),
                **shell(script, arguments.get("kind", "TrainJob")),
            }
            arguments = {"command": ["unused"], **arguments, "patch": patch}
        settings = Site(**{"storage": "pvc://models", "lease_seconds": 15, **(site or {})})

        def body():
            train(site=settings, **arguments)

        spec, _ = compile_body(body)
        self._container = spec["deploymentSpec"]["executors"]["exec-train"]["container"]
        given = spec["root"]["dag"]["tasks"]["train"]["inputs"]["parameters"]
        self._values = {name: source["runtimeValue"]["constant"] for name, source in given.items()}
        self._namespace, self.started = namespace, []
        self.env = {"KUBECONFIG": str(namespace.kubeconfig)}
        self.new_run()

    def new_run(self):
        self.run_id = str(uuid.uuid4())
        self.new_task()

    def new_task(self):
        """As for a sibling task or a loop's next item: the same run, and another output URI."""
        self._folder = self._namespace.folder / f"task-{uuid.uuid4()}"
        self._folder.mkdir()

    def start(self):
        artifacts = {
            name: {
                "artifacts": [
                    {"name": name, "type": {"schemaTitle": title}, "uri": str(self._folder / name)}
                ]
            }
            for name, title in (("checkpoint", "system.Model"), ("report", "system.HTML"))
        }
        executor_input = {
            "inputs": {"parameterValues": {**self._values, "run_id": self.run_id}},
            "outputs": {
                "artifacts": artifacts,
                "outputFile": str(self._folder / "outputs.json"),
            },
        }
        args = [w.replace("{{$}}", json.dumps(executor_input)) for w in self._container["args"]]
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        env = {"PATH": path, "TMPDIR": str(self._folder), **self.env}
        self.started.append(Running([*self._container["command"], *args], self._folder, env))
        return self.started[-1]

    @property
    def outputs(self):
        return json.loads((self._folder / "outputs.json").read_text())["parameterValues"]

    def kill(self):
        for running in self.started:
            running.kill()
