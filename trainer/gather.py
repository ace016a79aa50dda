"""Turns what all nodes wrote into one checkpoint, once all of them have succeeded.

torchrun's exit status does not show that: it ignores a failed exit barrier. So the nodes meet in
storage. Each clears its note before the rendezvous, so no note from an earlier start survives it.
"""

import contextlib
import json
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kfp_trainjob.contract import bundle, env, records
from kfp_trainjob.contract.errors import Error, StorageError
from kfp_trainjob.contract.job import JobSpec
from kfp_trainjob.contract.log import count, say
from kfp_trainjob.contract.records import File, Manifest
from kfp_trainjob.storage import checkpoints
from kfp_trainjob.storage.store import Store, check_writable, open_store
from kfp_trainjob.trainer import identity, provenance
from kfp_trainjob.trainer.outputs import OutputFolder

_WORK = "work"
_SHARED = f"{_WORK}/shared"
_STARTED_AS = f"{_WORK}/identity.json"
_SCORE = "score.json"
_USERS_MANIFEST = "manifest.user.json"


class PeerFailed(Error):
    """Another node failed, and has its own report."""


class Gathering:
    def __init__(self, spec: JobSpec, code: Path | None, node: int, nodes: int) -> None:
        self._spec, self._code, self._node, self._nodes = spec, code, node, nodes
        self._job = open_store(spec.folder)
        self._final = self._job.under("final")
        self.details = provenance.describe(spec, code)
        self.identity = identity.of_job(self.details["provenance"])

    def is_committed(self) -> bool:
        return checkpoints.read_manifest(self._final) is not None

    def has_finished(self) -> bool:
        """Before this start, and with the same code and parameters."""
        if manifest := checkpoints.read_manifest(self._final):
            stored = identity.of_job(manifest.details["provenance"])
            identity.check(self._final.uri, stored, self.identity)
        return manifest is not None

    def begin(self, scratch: Path) -> OutputFolder:
        check_writable(self._spec.folder)
        if record := self._job.read(_STARTED_AS, records.MAX_MANIFEST_BYTES):
            identity.check(self._job.uri, json.loads(record)["identity"], self.identity)
        if self._node == 0:
            fields = {"format_version": 1, "identity": self.identity}
            self._job.write(_STARTED_AS, json.dumps(fields).encode())
        self._output = OutputFolder(self._job.under(_WORK), self._node, scratch, self.is_committed)
        self._fenced = self._job.under("", self._output.check)
        self._fenced.delete(_note(self._node))
        return self._output

    def abandon(self) -> None:
        """Releases the nodes that wait for this one."""
        with contextlib.suppress(StorageError):
            self._fenced.write(_note(self._node), b'{"failed": true}')

    def finish(self, parent: dict[str, str] | None, working_folder: Path | None = None) -> None:
        """Returns once the checkpoint is committed. A lone node commits, whichever it is."""
        is_first = self._node == 0 or self._nodes == 1
        files, final = dict(files_under(self._output.path)), self._fenced.under("final")
        facts = files.pop(records.FACTS, None)
        saved = {
            name: files.pop(name) for name in list(files) if name.startswith(records.LAST_WEIGHTS)
        }
        if self._spec.recipe or not any(map(records.may_hold_weights, files)):
            files |= {path.name: path for path in saved.values()}
        if self._code and is_first:
            if working_folder and not any(map(records.may_hold_weights, files)):
                files = _weights_left_in(working_folder, self._code) | files
            files[records.CODE] = self._code
        entries = checkpoints.publish(final, files)
        if not is_first:
            note = {"files": {name: vars(entry) for name, entry in entries.items()}}
            self._fenced.write(_note(self._node), json.dumps(note).encode())
            for _ in _polls():
                if self.is_committed():
                    return
                self._read_note(0)

        entries = self._merge(entries)
        known = {"parent": parent, **(json.loads(facts.read_text()) if facts else {})}
        details = provenance.with_facts(self.details, known)
        details |= {"created": records.now(), "step": known.get("step")}
        details |= _validation_score(known, files.get(_SCORE))
        if not self._spec.recipe:
            details["model"] = self.details["model"]
        conclude(self._job, final, Manifest("checkpoint", entries, details))

    def await_commit(self) -> None:
        """For a node of an elastic job that did not end with rank 0."""
        next(None for _ in _polls() if self.is_committed())

    def shared(self) -> str:
        """A folder or a URI for all nodes, which goes with the rest of the work."""
        return str(self._job.local_folder(_SHARED) or f"{self._job.uri}/{_SHARED}")

    def _merge(self, entries: dict[str, File]) -> dict[str, File]:
        merged = {name: (entry, 0) for name, entry in entries.items()}
        for node in range(1, self._nodes):
            note = next(note for _ in _polls() if (note := self._read_note(node)) is not None)
            for name, fields in note["files"].items():
                entry, first = merged.setdefault(name, (File(**fields), node))
                if entry != File(**fields):
                    raise Error(
                        f"Nodes {first} and {node} wrote different files as {name!r}, "
                        "so there is no checkpoint.",
                        fix="Write it from rank 0 alone, or put the rank in its name. If the "
                        "script does not use torch.distributed, set num_nodes=1.",
                    )
        return {name: entry for name, (entry, _) in merged.items()}

    def _read_note(self, node: int) -> dict[str, Any] | None:
        content = self._job.read(_note(node), records.MAX_MANIFEST_BYTES)
        note: dict[str, Any] | None = None if content is None else json.loads(content)
        if note is not None and note.get("failed"):
            raise PeerFailed(f"Node {node} failed, so there is no checkpoint.")
        return note


def conclude(job: Store, final: Store, manifest: Manifest) -> None:
    checkpoints.commit(final, manifest)
    if own := [name for name in manifest.files if not name.startswith(records.OWN_FOLDER)]:
        say(f"Committed {count(len(own), 'file')} as {final.uri}")
    else:
        say(
            f"warning: The job wrote nothing to ${env.OUTPUT_DIR}, so its checkpoint is empty. "
            f"In args, {env.OUTPUT_DIR_TOKEN} stands for that folder."
        )
    with contextlib.suppress(StorageError):
        checkpoints.remove_strays(job.under("final"), manifest.files)
        job.clear(_WORK)


def _weights_left_in(folder: Path, code: Path) -> dict[str, Path]:
    """What a script saved under a relative path, which would go with its working folder."""
    travelled = bundle.read(code.read_bytes())
    # No link is followed: it may lead to the data.
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    own = {p.relative_to(folder).as_posix(): p for p in paths if p.is_file() and not p.is_symlink()}
    new = {n: p for n, p in own.items() if n not in travelled and "/." not in f"/{n}"}
    homes = {path.parent for name, path in new.items() if records.may_hold_weights(name)}
    kept = {
        name: path
        for name, path in new.items()
        if path.parent in homes
        and (records.may_hold_weights(name) or path.suffix == ".json")
        and name.lower() != records.MANIFEST
    }
    if kept:
        say(
            f"warning: Keeping {', '.join(sorted(kept)[:5])} from the job's working folder, which "
            f"a restart would have emptied. Save to ${env.OUTPUT_DIR} instead."
        )
    return kept


def _validation_score(facts: dict[str, Any], own: Path | None) -> dict[str, Any]:
    """For a sweep: the number in the job's own file, or else that of the weights that it kept."""
    with contextlib.suppress(OSError, ValueError, TypeError, OverflowError):
        if own and own.stat().st_size < 100:
            given = json.loads(own.read_text())
            (score,) = map(float, given.values() if isinstance(given, dict) else [given])
            return {"score": score} if math.isfinite(score) else {}
    has_one = facts.get("score") is not None
    return {name: facts[name] for name in ("score", "higher_is_better") if has_one}


def _note(node: int) -> str:
    return f"{_WORK}/node-{node}.json"


def _polls() -> Iterator[None]:
    """No limit: one node may work for hours after the others, and a failed one ends the job."""
    delay = 0.02
    while True:
        yield
        time.sleep(delay)
        delay = min(delay * 1.3, 2.0)


def files_under(root: Path) -> Iterator[tuple[str, Path]]:
    for parent, folders, names in os.walk(root):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        for path in (Path(parent, name) for name in sorted(names + links)):
            name = path.relative_to(root).as_posix()
            if not path.is_file():
                say(f"{name} is left out of the checkpoint: it is not a file or a link to one.")
            elif name.lower() == records.MANIFEST:
                say(f"{name} is stored as {_USERS_MANIFEST}: the checkpoint's own has that name.")
                yield _USERS_MANIFEST, path
            else:
                yield name, path
