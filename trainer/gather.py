"""Turns what all nodes wrote into one checkpoint, once all of them have succeeded.

torchrun's exit status does not show that: it ignores a failed exit barrier. So the nodes meet in
storage. Each clears its note before the rendezvous, so no note from an earlier start survives it.
"""

import contextlib
import json
import math
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kfp_trainjob.contract import bundle, direction, env, layout, records
from kfp_trainjob.contract.details import Details, Reference
from kfp_trainjob.contract.errors import Error, StorageError
from kfp_trainjob.contract.job import JobSpec
from kfp_trainjob.contract.log import count, say
from kfp_trainjob.contract.records import File, Manifest
from kfp_trainjob.storage import checkpoints
from kfp_trainjob.storage.store import Store, check_writable, open_store
from kfp_trainjob.trainer import identity, provenance, same_data
from kfp_trainjob.trainer.input_files import InputFiles
from kfp_trainjob.trainer.outputs import OutputFolder

_SCORE = "score.json"
_MAX_SCORE_BYTES = 4096
_USERS_MANIFEST = "manifest.user.json"


class PeerFailed(Error):
    """Another node failed, and has its own report."""


class Gathering:
    def __init__(self, spec: JobSpec, code: Path | None, node: int, nodes: int) -> None:
        self._spec, self._code, self._node, self._nodes = spec, code, node, nodes
        self._job = open_store(spec.folder)
        self._final = self._job.under(layout.FINAL)
        self.details = provenance.describe(spec, code)
        self.identity = identity.of_job(self.details)
        self._files: InputFiles | None = None  # Node 0 alone looks at them.

    def is_committed(self) -> bool:
        return checkpoints.read_manifest(self._final) is not None

    def has_finished(self) -> bool:
        """Before this start, and with the same code, parameters and inputs."""
        if manifest := checkpoints.read_manifest(self._final):
            details = manifest.details
            self._check(self._final.uri, identity.of_job(details), details.file_digests)
        return manifest is not None

    def begin(self, scratch: Path) -> OutputFolder:
        check_writable(self._spec.folder)
        record = self._read(layout.STARTED_AS) or {}
        self._check(self._job.uri, record.get("identity"), record.get("file_digests", {}))
        if self._files:
            found = {label: self._files.digests.get(label) for label in self._spec.paths}
            same_data.check(self._spec.folder, self._spec.expected_data, found)
            self._record_start(self._job)
        self._output = OutputFolder(self._job, self._node, scratch, self.is_committed)
        self._fenced = self._job.under("", self._output.check)
        self._fenced.delete(layout.node_note(self._node))
        return self._output

    def watching_files(self) -> contextlib.AbstractContextManager[None]:
        """For as long as the user's program runs."""
        if self._files is None:
            return contextlib.nullcontext()
        return self._files.watched(lambda: self._record_start(self._fenced))

    def _check(
        self, uri: str, stored: identity.Identity | None, files: Mapping[str, str | None]
    ) -> None:
        changes = identity.changes(stored, self.identity)
        if self._node == 0:
            self._files = InputFiles(self._spec, files)
            changes += self._files.changes()
        identity.refuse(uri, changes)

    def _record_start(self, job: Store) -> None:
        assert self._files is not None
        fields = {"identity": self.identity, "file_digests": self._files.digests}
        job.write(layout.STARTED_AS, json.dumps({"format_version": 1, **fields}).encode())

    def parent(self) -> Reference | None:
        """Return the warm start that this node's work comes from, over all its attempts."""
        return _parent_in(self._read(layout.parent_note(self._node)))

    def set_parent(self, parent: Reference | None) -> None:
        note = {"parent": parent and parent.to_json()}
        self._fenced.write(layout.parent_note(self._node), json.dumps(note).encode())

    def abandon(self) -> None:
        """Releases the nodes that wait for this one."""
        with contextlib.suppress(StorageError):
            self._fenced.write(layout.node_note(self._node), b'{"failed": true}')

    def finish(self, parent: Reference | None, working_folder: Path | None = None) -> None:
        """Returns once the checkpoint is committed. A lone node commits, whichever it is."""
        is_first = self._node == 0 or self._nodes == 1
        files, final = dict(files_under(self._output.path)), self._fenced.under(layout.FINAL)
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
            note: dict[str, Any] = {"files": {name: vars(entry) for name, entry in entries.items()}}
            note |= {"parent": parent.to_json()} if parent else {}
            self._fenced.write(layout.node_note(self._node), json.dumps(note).encode())
            for _ in _polls():
                if self.is_committed():
                    return
                self._read_note(0)

        entries = self._merge(entries)
        if self._spec.warm_start and parent is None:
            others = (_parent_in(self._read_note(node)) for node in range(1, self._nodes))
            parent = next(filter(None, others), None)
        known = json.loads(facts.read_text()) if facts else {}
        details = provenance.with_facts(provenance.with_parent(self.details, parent), known)
        details = replace(
            _with_validation_score(details, known, files.get(_SCORE)),
            created=records.now(),
            step=known.get("step"),
            model=details.model if self._spec.recipe else self.details.model,
            file_digests=(self._read(layout.STARTED_AS) or {}).get("file_digests", {}),
        )
        if self._spec.warm_start and details.provenance.parent is None:
            say(f"note: The job never read ${env.WARM_START_DIR}, so its checkpoint has no parent.")
        conclude(self._job, final, Manifest("checkpoint", entries, details))

    def await_commit(self) -> None:
        """For a node of an elastic job that did not end with rank 0."""
        next(None for _ in _polls() if self.is_committed())

    def shared(self) -> str:
        """A folder or a URI for all nodes, which goes with the rest of the work."""
        return str(self._job.local_folder(layout.SHARED) or f"{self._job.uri}/{layout.SHARED}")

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

    def _read(self, name: str) -> dict[str, Any] | None:
        content = self._job.read(name, records.MAX_MANIFEST_BYTES)
        return None if content is None else dict(json.loads(content))

    def _read_note(self, node: int) -> dict[str, Any] | None:
        note = self._read(layout.node_note(node))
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
        checkpoints.remove_strays(job.under(layout.FINAL), manifest.files)
        job.clear(layout.WORK)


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


def _with_validation_score(details: Details, facts: dict[str, Any], own: Path | None) -> Details:
    """For a sweep: the number in the job's own file, or else that of the weights that it kept."""
    metric, score, higher = (facts.get(name) for name in ("metric", "score", "higher_is_better"))
    with contextlib.suppress(OSError, ValueError, TypeError, OverflowError):
        if own and own.stat().st_size < _MAX_SCORE_BYTES:
            given = json.loads(own.read_bytes())
            ((name, number),) = given.items() if isinstance(given, dict) else [(None, given)]
            # The direction that a Checkpointer was given is that of its own scores.
            if float(number) != score or higher is None:
                higher = direction.by_name(name) if name else None
            metric, score = name, float(number)
    if score is None or not math.isfinite(score):
        return replace(details, metric=None)
    is_known = higher is not None
    return replace(
        details, score=score, metric=metric, higher_is_better=higher, direction_known=is_known
    )


def _parent_in(note: Mapping[str, Any] | None) -> Reference | None:
    return Reference.from_json(note["parent"]) if note and note.get("parent") else None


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
