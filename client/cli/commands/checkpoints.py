"""`kfp-trainjob checkpoints`."""

import argparse
import json
import os
import tempfile
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from kfp_trainjob.client.cli import tables
from kfp_trainjob.client.cli.commands import checkpoints_aliases, checkpoints_prune
from kfp_trainjob.contract import env, layout, uris
from kfp_trainjob.contract.checkpoint_manifest import MANIFEST
from kfp_trainjob.contract.errors import Error, IntegrityError, StorageError, UsageError
from kfp_trainjob.contract.util.formatting import count, size
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.storage import parallel
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.storage.checkpoints import commit_protocol, discovery
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.storage.checkpoints.discovery import Found
from kfp_trainjob.storage.registry.aliases import Alias, all_in

Row = dict[str, Any]
_EMPTY_ROW: Row = dict.fromkeys(["kind", "step", "score", "size", "created", "problem"])


def main(options: argparse.Namespace) -> None:
    storage = options.storage or os.environ.get(env.STORAGE)
    if options.site or os.environ.get(env.SITE):
        from kfp_trainjob.components.steps.common.context import LOCAL, Context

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


def _describe(found: Found) -> Row:
    row = {**_EMPTY_ROW, "uri": found.store.uri, "state": "unfinished"}
    if found.problem:
        return row | {"state": "unreadable", "problem": found.problem}
    try:
        if found.leftover:
            return row | _describe_leftover(found)
        manifest = commit_protocol.read_manifest(found.store)
    except Error as error:
        state = {IntegrityError: "damaged", UsageError: "newer"}.get(type(error), "unreadable")
        return row | {"state": state, "problem": error.message}
    if manifest:
        details = manifest.details
        row |= {"step": details.step, "score": details.score, "created": details.created or None}
        total = sum(file.size for file in manifest.files.values())
        row |= {"kind": manifest.kind, "state": "committed", "size": total}
    return row


def _describe_leftover(found: Found) -> Row:
    """Its time is that of its last write. A job's saves have rows of their own."""
    files = found.store.stat_all()
    total = sum(
        each.size for name, each in files.items() if not layout.is_series(name.split("/")[0])
    )
    row: Row = {"kind": found.leftover, "size": total}
    if files:
        written = datetime.fromtimestamp(
            max(each.modified for each in files.values()), timezone.utc
        )
        row["created"] = written.isoformat(timespec="seconds")
    return row | {"state": "leftover" if found.leftover == "work" else "unfinished"}


def _singles(uri: str, *, needed: bool = True) -> list[Found]:
    """Return each save of a series apart."""
    return [
        replace(found, store=folder, entries=[])
        for found in _search(uri, needed=needed)
        for folder in found.folders
    ]


def _rows(singles: list[Found]) -> list[Row]:
    return parallel.each(_describe, singles, threads=16)


def _list(uri: str, options: argparse.Namespace) -> None:
    rows = _rows(_singles(uri, needed=False))
    if not options.json:
        if not rows:
            logger.info(f"There are no checkpoints under {uri}.")
            return
        for row in rows:
            row["size"] = None if row["size"] is None else size(row["size"])
            row["score"] = None if row["score"] is None else f"{row['score']:.4g}"
    columns = ["state", "kind", "step", "score", "size", "created", "uri"]
    tables.show(rows, columns, as_json=options.json)
    for row in rows:
        if row["problem"] and not options.json:
            logger.warning(f"{row['problem']}")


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


def _verify(uri: str, options: argparse.Namespace) -> None:
    singles, rows = [each for each in _singles(uri) if not each.leftover], []
    problems = {}
    for alias in _aliases_under(uri):
        try:
            weights = Committed.named_by(alias, alias.current()).with_weights().store
        except Error as error:
            problems[alias.store.uri] = f"The alias {alias.name} does not load. {error.message}"
        else:
            singles += [Found(weights)] * all(each.store.uri != weights.uri for each in singles)

    def report(row: Row) -> None:
        rows.append(row)
        if not options.json:
            print(f"{row['state']:<12}{row['problem'] or row['uri']}", flush=True)

    for row, found in zip(_rows(singles), singles, strict=True):
        if row["state"] == "committed":
            try:
                row["problem"] = commit_protocol.damage_of(found.store)
                row["state"] = "damaged" if row["problem"] else "ok"
            except StorageError as error:
                row |= {"state": "unreadable", "problem": error.message}
        report(row)
    for alias_uri, problem in problems.items():
        report(
            {
                **_EMPTY_ROW,
                "uri": alias_uri,
                "kind": "alias",
                "state": "damaged",
                "problem": problem,
            }
        )
    if options.json:
        print(json.dumps(rows))
    if bad := [row for row in rows if row["problem"]]:
        raise Error(
            f"{count(len(bad), 'checkpoint')} of {len(rows)} cannot be used.",
            fix="Restore the damaged files from a copy, or upgrade for a newer format.",
        )
    if not any(row["state"] == "ok" for row in rows):
        raise Error(f"No save under {uri} has finished.")


def _aliases_under(uri: str) -> list[Alias]:
    alias = Alias(open_store(uri))
    return [alias] if alias.is_in_place else all_in(alias.store)


def _pull(uri: str, options: argparse.Namespace) -> None:
    with commit_protocol.suggesting_intact_save(uri):
        _copy(Committed.open(uri), options)


def _copy(source: Committed, options: argparse.Namespace) -> None:
    folder = Path(options.folder).expanduser().absolute()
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
    checkpoints_prune.prune(open_store(uri), _search(uri), options)


_ACTIONS = {
    "list": _list,
    "show": _show,
    "verify": _verify,
    "pull": _pull,
    "prune": _prune,
    "aliases": checkpoints_aliases.list_all,
    "history": checkpoints_aliases.history,
    "rollback": checkpoints_aliases.rollback,
}
