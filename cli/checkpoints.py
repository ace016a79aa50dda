"""`kfp-trainjob checkpoints`."""

import argparse
import functools
import json
import os
import tempfile
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

from kfp_trainjob.cli import aliases, tables
from kfp_trainjob.contract import durations, env, layout, uris
from kfp_trainjob.contract.errors import Error, IntegrityError, UsageError
from kfp_trainjob.contract.log import count, say, size
from kfp_trainjob.contract.records import MANIFEST, MAX_MANIFEST_BYTES
from kfp_trainjob.storage import checkpoints, discovery, fence, parallel, pruning, retention, series
from kfp_trainjob.storage.aliases import Alias
from kfp_trainjob.storage.checkpoints import Committed
from kfp_trainjob.storage.series import Entry
from kfp_trainjob.storage.store import Store, open_store

Row = dict[str, Any]


def main(options: argparse.Namespace) -> None:
    storage = options.storage or os.environ.get(env.STORAGE)
    if options.site or os.environ.get(env.SITE):
        from kfp_trainjob.components._context import LOCAL, Context

        given = {env.BACKEND: LOCAL, env.SITE: options.site or os.environ[env.SITE]}
        context = Context.read("", given)
        os.environ.update(context.s3_variables(for_pods=False))
        storage = storage or context.site.storage
    os.environ[env.STORAGE] = storage = storage or uris.DEFAULT_STORAGE
    _ACTIONS[options.action](storage if options.uri is None else options.uri, options)


def _search(uri: str, *, needed: bool = True) -> list[discovery.Found]:
    store = open_store(uri)
    if Alias(store).is_in_place:
        store = Committed.open(uri).store
    found = list(discovery.search(store))
    folder = store.local_path("")
    if not found and (needed or (folder and not folder.is_dir())):
        raise UsageError(
            f"There are no checkpoints under {store.uri}.",
            fix="Give the storage of a run, or the location of a Checkpointer.",
        )
    return found


def _describe(folder: Store) -> Row:
    row: Row = dict.fromkeys(["kind", "step", "score", "size", "created", "problem"])
    row |= {"uri": folder.uri, "state": "unfinished"}
    try:
        manifest = checkpoints.read_manifest(folder)
    except (IntegrityError, UsageError) as error:
        state = "damaged" if isinstance(error, IntegrityError) else "newer"
        return row | {"state": state, "problem": error.message}
    if manifest:
        details = manifest.details
        row |= {"step": details.step, "score": details.score, "created": details.created or None}
        total = sum(file.size for file in manifest.files.values())
        row |= {"kind": manifest.kind, "state": "committed", "size": total}
    return row


def _folders(uri: str, *, needed: bool = True) -> list[Store]:
    return [folder for found in _search(uri, needed=needed) for folder in found.folders]


def _rows(folders: list[Store]) -> list[Row]:
    return parallel.each(_describe, folders, threads=16)


def _list(uri: str, options: argparse.Namespace) -> None:
    rows = _rows(_folders(uri, needed=False))
    if not options.json:
        if not rows:
            say(f"There are no checkpoints under {uri}.")
            return
        for row in rows:
            row["size"] = None if row["size"] is None else size(row["size"])
            row["score"] = None if row["score"] is None else f"{row['score']:.4g}"
    columns = ["state", "kind", "step", "score", "size", "created", "uri"]
    tables.show(rows, columns, as_json=options.json)


def _show(uri: str, options: argparse.Namespace) -> None:
    source = Committed.open(uri)
    fields = {"uri": source.store.uri, **json.loads(source.manifest.dumps())}
    if options.json:
        print(json.dumps(fields))
        return
    del fields["files"]
    fields |= fields.pop("provenance", {})
    for name, value in fields.items():
        if value not in (None, "", {}, []):
            print(f"{name:<18}{value if isinstance(value, str) else json.dumps(value)}")
    print()
    rows = [{"size": size(f.size), "file": name} for name, f in source.manifest.files.items()]
    tables.show(rows, ["size", "file"], as_json=False)


def _damage(folder: Store) -> str | None:
    try:
        if manifest := checkpoints.read_manifest(folder):
            with tempfile.TemporaryDirectory() as scratch:
                Committed(folder, manifest).verify(Path(scratch))
    except IntegrityError as error:
        # Its training may have pruned it meanwhile.
        if folder.read(MANIFEST, MAX_MANIFEST_BYTES) is None:
            return None
        return error.message
    return None


def _verify(uri: str, options: argparse.Namespace) -> None:
    folders = _folders(uri)
    rows = _rows(folders)
    for row, folder in zip(rows, folders, strict=True):
        if row["state"] == "committed":
            row["problem"] = _damage(folder)
            row["state"] = "damaged" if row["problem"] else "ok"
        if not options.json:
            print(f"{row['state']:<12}{row['problem'] or row['uri']}", flush=True)
    if options.json:
        print(json.dumps(rows))
    if bad := [row for row in rows if row["problem"]]:
        raise Error(
            f"{count(len(bad), 'checkpoint')} of {len(rows)} cannot be used.",
            fix="Restore the damaged files from a copy, or upgrade for a newer format.",
        )
    if not any(row["state"] == "ok" for row in rows):
        raise Error(f"No save under {uri} has finished.")


def _pull(uri: str, options: argparse.Namespace) -> None:
    source, folder = Committed.open(uri), Path(options.folder).expanduser().absolute()
    if "://" in options.folder or (
        folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
    ):
        raise UsageError(f"{options.folder} is not an empty folder here.", fix="Name a new one.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".pull-") as scratch:
        source.copy_to(Path(scratch, "copy"), source.manifest.files)
        folder.mkdir(exist_ok=True)
        for path in sorted(Path(scratch, "copy").iterdir(), key=lambda p: p.name == MANIFEST):
            path.rename(folder / path.name)
    print(json.dumps({"uri": source.store.uri, "folder": str(folder)}) if options.json else folder)


def _prune(uri: str, options: argparse.Namespace) -> None:
    if options.keep < 1:
        raise UsageError(f"--keep is {options.keep}.", fix="Keep 1 or more: the last always stays.")
    removed = []

    def report(gone: str) -> None:
        removed.append(gone)
        if not options.json:
            print(f"{'Would remove' if options.dry_run else 'Removed'} {gone}", flush=True)

    searched = _search(uri)
    if options.older_than is not None:
        is_old = _older_than(options.older_than, open_store(uri))
        for gone in pruning.prune(open_store(uri), is_old, dry_run=options.dry_run):
            report(gone)
    for store in (found.store for found in searched if found.entries):
        # Those that stay are read in full first, or a damaged one could take a good one's place.
        @functools.cache
        def is_good(entry: Entry, store: Store = store) -> bool:
            if problem := _damage(store.under(entry.name)):
                say(f"warning: {problem}")
            return not problem

        standings = retention.survey(store, {})
        live = max([fence.newest(store.under(layout.CLAIMS)), *(e.generation for e in standings)])
        for entry in retention.expendable(standings, options.keep, live, is_good):
            folder = store.under(entry.name)
            if standings[entry].state == "unfinished" and not series.own_files(folder):
                continue
            if pruning.is_exported(folder):
                continue
            if not options.dry_run:
                series.remove(folder)
            report(folder.uri)
    if options.json:
        print(json.dumps(removed))
    elif not removed:
        say("There is nothing to prune.")


def _older_than(text: str, storage: Store) -> Callable[[Committed], bool]:
    if (seconds := durations.read(text)) is None:
        raise UsageError(
            f"--older-than is {text!r}.", fix="Give a time with its unit, such as 30d."
        )
    if not {"checkpoints/", "exports/"} & set(storage.children()):
        raise UsageError(
            f"{storage.uri} is not a whole storage, so its aliases cannot be seen.",
            fix="With --older-than, give the folder that holds checkpoints/ and exports/.",
        )

    def is_old(result: Committed) -> bool:
        created = result.manifest.details.created
        return bool(created and time.time() - datetime.fromisoformat(created).timestamp() > seconds)

    return is_old


_ACTIONS = {
    "list": _list,
    "show": _show,
    "verify": _verify,
    "pull": _pull,
    "prune": _prune,
    "aliases": aliases.list_all,
    "history": aliases.history,
    "rollback": aliases.rollback,
}
