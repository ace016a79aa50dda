"""What many tests share: the command, small real data, and checkpoints made by hand."""

import contextlib
import gzip
import json
import os
import re
import signal
import struct
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest
import yaml
from kfp import dsl

from kfp_trainjob.client.compiled_pipeline import to_yaml
from kfp_trainjob.contract import bundle, checkpoint_manifest
from kfp_trainjob.contract.manifest_details import Details, ModelRecord, Provenance, Source
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.storage.checkpoints import commit_protocol
from kfp_trainjob.storage.registry import promotion
from kfp_trainjob.storage.registry.aliases import Move
from testbed import install, preloaded
from testbed.servers import until

ROOT = Path(__file__).resolve().parents[1]
COMMAND = str(Path(sys.executable).with_name("kfp-trainjob"))
IMPORTS = (
    "from kfp import dsl\nfrom kfp_trainjob.components import evaluate, export, promote, train\n"
)


def write(folder, name, text):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path


def pipeline_file(folder, text, name="pipe.py"):
    return write(folder, name, IMPORTS + textwrap.dedent(text))


def cli(*arguments, cwd, env=None, status=0, command=None, fresh=False):
    """Runs the command. A pipeline goes through `testbed.preloaded`, unless `fresh`."""
    words, env = list(map(str, arguments)), {**os.environ, **(env or {})}
    if command or fresh or words[0] not in ("run", "reproduce") or sys.platform != "linux":
        done = subprocess.run(
            [command or COMMAND, *words], cwd=cwd, env=env, capture_output=True, text=True
        )
    else:
        done = preloaded.run(words, os.path.abspath(cwd), {k: str(v) for k, v in env.items()})
    assert done.returncode == status, done.stderr[-8000:]
    return done


def run_json(*arguments, **options):
    return json.loads(cli("run", *arguments, "--json", **options).stdout)


class Running:
    """A command in the background, whose log can be waited on."""

    def __init__(self, command, cwd, env=None):
        self.process = subprocess.Popen(
            list(map(str, command)),
            cwd=cwd,
            env={**os.environ, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.lines = []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self.process.stdout as output:
            for line in output:
                self.lines.append(line)

    @property
    def log(self):
        return "".join(self.lines)

    @property
    def _tail(self):
        """Without the inputs that KFP's executor prints first."""
        return self.log.split("\n}\n", 1)[-1][-6000:]

    def expect(self, text, seconds=90, times=1):
        """Waits for a string, or for a pattern such as those in `messages`."""
        pattern = text if isinstance(text, re.Pattern) else re.compile(re.escape(text))

        def seen():
            alive = self._reader.is_alive()
            found = len(pattern.findall(self.log)) >= times
            assert found or alive, f"it ended without {text!r}"
            return found

        try:
            until(seen, seconds, what=repr(text))
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self._tail}") from None

    def kill(self, number=signal.SIGKILL):
        """Signals its whole process group, as Argo does."""
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)
        if number == signal.SIGKILL:
            self.process.wait()

    @property
    def last_line(self):
        return self.lines[-1].rstrip()

    def finish(self, status, seconds=120):
        until(lambda: self.process.poll() is not None, seconds, what="the command to end")
        self._reader.join(10)
        assert self.process.returncode == status, self._tail
        return self.log


def compile_body(body):
    """The pipeline spec and platform spec of a pipeline function, as dicts."""
    spec, *platform = yaml.safe_load_all(to_yaml(dsl.pipeline(body, name="test")))
    executors = (
        platform[0]["platforms"]["kubernetes"]["deploymentSpec"]["executors"] if platform else {}
    )
    return spec, executors


def idx_file(shape, values):
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape) + values


def write_subset(source, folder, train, test):
    """The first images of the real data set."""
    folder.mkdir(parents=True, exist_ok=True)
    for prefix, size in (("train", train), ("t10k", test)):
        for name, shape, start in (
            ("images-idx3", (size, 28, 28), 16),
            ("labels-idx1", (size,), 8),
        ):
            file = f"{prefix}-{name}-ubyte.gz"
            with gzip.open(source / file) as stream:
                values = stream.read(start + size * (784 if start == 16 else 1))[start:]
            (folder / file).write_bytes(gzip.compress(idx_file(shape, values), 1))
    return folder


def commit_folder(folder, uri, code=None, script="train.py", model=None):
    """Commits a folder's files as a script's job would."""
    files = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
    if code is not None:
        files[checkpoint_manifest.CODE] = folder.with_name(f"{folder.name}.tar.gz")
        files[checkpoint_manifest.CODE].write_bytes(
            bundle.pack({script: textwrap.dedent(code).encode()})
        )
    store = open_store(uri)
    made = Provenance(work={"script": script})
    details = Details(model=ModelRecord(**model or {}), provenance=made)
    manifest = checkpoint_manifest.Manifest(
        "checkpoint", commit_protocol.publish(store, files), details
    )
    commit_protocol.commit(store, manifest)
    return store.uri


def commit_export(storage, name, parent=None, created="2020-01-01T00:00:00+00:00"):
    """A job's checkpoint and its export, laid out as the steps do, with text for weights."""
    made, source = Provenance(parent=parent), None
    for kind, folder, file in (
        ("checkpoint", f"checkpoints/train-{name}/final", "model.safetensors"),
        ("export", f"exports/export-{name}", "model.onnx"),
    ):
        store = open_store(f"{storage}/{folder}")
        files = commit_protocol.publish(store, {file: memoryview(name.encode())})
        manifest = checkpoint_manifest.Manifest(
            kind, files, Details(created=created, provenance=made, source=source)
        )
        commit_protocol.commit(store, manifest)
        source = Source(uri=store.uri, digest=manifest.digest)
    return store.uri


def move_alias(alias, uri, **fields):
    """Promote an export with no judging."""
    export = commit_protocol.Committed.open(uri)
    proposed = Move(model=alias.target(export.reference), **fields)
    return promotion.promote(alias, export, lambda _: proposed)


def steps_made(log):
    """By `testbed.recipes`."""
    return [int(number) for number in re.findall(r"made step (\d+)\.", log)]


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.unlink()  # It may be a hard link.
    path.write_bytes(content)


def upstream_examples():
    """As pytest's parameters."""
    found = sorted((install.upstream_root() / "examples").glob("*.yaml"))
    absent = pytest.mark.skip(reason="upstream's examples are read from ../shared/kubeflow")
    return [pytest.param(path, id=path.stem) for path in found] or [pytest.param("", marks=absent)]
