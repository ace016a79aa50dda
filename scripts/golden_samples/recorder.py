"""Runs the release's command for one sample, and records what it gives."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from golden_samples import outputs
from kfp_trainjob.trainer import load_model

COMMAND = [sys.executable, "-m", "kfp_trainjob.client.cli"]
OUTPUTS = {"train": "checkpoint_uri", "evaluate": "scores", "export": "model_uri"}


class Recorder:
    def __init__(self, home, commit):
        self.home, self.project = home, home / "project"
        self.inputs, self.storage = home / "inputs", home / "storage"
        for folder in (self.project, self.inputs, self.storage):
            folder.mkdir(parents=True)
        self.expected = {"commit": commit, "home": str(home)}
        os.environ["KFP_TRAINJOB_CACHE"] = str(home / "cache")
        os.environ["KFP_TRAINJOB_STORAGE"] = str(self.storage)

    def add_code(self, *names):
        for name in names:
            shutil.copy(Path(__file__).with_name("project") / name, self.project)

    def note(self, key, **entry):
        self.expected.setdefault(key, []).append(entry)

    def relative(self, uri):
        return str(Path(uri).relative_to(self.storage))

    def command(self, *words, status=0):
        done = subprocess.run(
            [*COMMAND, *map(str, words), "--json"], cwd=self.project, capture_output=True, text=True
        )
        if done.returncode != status:
            sys.exit(f"{done.stderr}\n{words} ended with {done.returncode}, and not {status}.")
        return json.loads(done.stdout) if status == 0 else None

    def _pipeline(self, step, arguments):
        descriptor, path = tempfile.mkstemp(".py", f"{step}_", self.home)
        with open(descriptor, "w") as file:
            file.write(outputs.one_step_pipeline(step, OUTPUTS[step], arguments))
        return path

    def step(self, step, *options, **arguments):
        return self.command("run", self._pipeline(step, arguments), *options)["Output"]

    def preempt(self, is_time, *words):
        """Start a run, and send it SIGTERM once `is_time(log)` is true."""
        log = self.home / "preempted.log"
        with log.open("w") as file:
            command = [*COMMAND, "run", *map(str, words)]
            process = subprocess.Popen(command, cwd=self.project, stdout=file, stderr=file)
        try:
            while process.poll() is None and not is_time(log.read_text()):
                time.sleep(0.05)
        finally:
            process.terminate()
        if process.wait() != 143:
            sys.exit(f"{log.read_text()}\nThe run was not stopped by SIGTERM.")

    def preempt_training(self, **arguments):
        """Stop a recipe after its first few saves, and return the URI of its series."""
        before = set(self.storage.glob("checkpoints/*"))
        pipeline = self._pipeline("train", arguments)
        self.preempt(lambda log: log.count("Saved step") >= 4, pipeline)
        (job,) = set(self.storage.glob("checkpoints/*")) - before
        return str(job / "steps")

    @contextlib.contextmanager
    def storage_put_back(self):
        """Let the release go on with a job, and keep the storage as it was before that."""
        shutil.copytree(self.storage, self.home / "before")
        yield
        shutil.rmtree(self.storage)
        (self.home / "before").rename(self.storage)

    def predict(self, uri, **arguments):
        return outputs.of_model(load_model(uri, **arguments), self.expected["probe"])

    def record_load(self, uri, **arguments):
        values = self.predict(uri, **arguments)
        self.note("loads", uri=self.relative(uri), arguments=arguments, values=values)

    def record_every_load(self):
        for row in self.command("checkpoints", "list"):
            self.record_load(row["uri"])

    def record_evaluation(self, uri, **arguments):
        scores = self.step("evaluate", checkpoint=str(uri), **arguments)
        self.note("evaluations", uri=self.relative(uri), arguments=arguments, scores=scores)

    def record_export(self, uri, made=None, **arguments):
        """Export a checkpoint, unless that export is already `made`, and run each format."""
        made = made or self.step("export", checkpoint=str(uri), **arguments)
        shown = self.command("checkpoints", "show", made)
        probe = self.expected["probe"]
        formats = {
            kind: outputs.of_export(Path(made), kind, probe, self.project)
            for kind in shown["formats"]
        }
        entry = {"uri": self.relative(made), "source": self.relative(uri), "arguments": arguments}
        self.note("exports", **entry, formats=formats)
        return made

    def record_listing(self):
        rows = self.command("checkpoints", "list")
        self.expected["listing"] = [self.with_relative_uri(row) for row in rows]

    def with_relative_uri(self, row):
        return {**row, "uri": self.relative(row["uri"])}
