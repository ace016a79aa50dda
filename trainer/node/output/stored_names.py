"""Gives each file that a job's nodes wrote its name in the checkpoint, so that none is lost."""

import itertools
import json
import os
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from kfp_trainjob.contract import checkpoint_manifest
from kfp_trainjob.contract.checkpoint_manifest import File


@dataclass(frozen=True)
class Listing:
    """What one node has written."""

    output: list[str]
    working: dict[str, File]

    def dumps(self) -> bytes:
        return json.dumps(self, default=vars).encode()

    @classmethod
    def loads(cls, content: bytes) -> "Listing":
        stored = json.loads(content)
        return cls(stored["output"], {n: File(**f) for n, f in stored["working"].items()})


@dataclass
class Plan:
    # For each node, the stored name of each file of its working folder that it is to store.
    working: dict[int, dict[str, str]] = field(default_factory=dict)
    in_place: list[str] = field(default_factory=list)  # The files that keep their own path.
    displaced: list[str] = field(default_factory=list)  # The files whose path another file has.


def plan(listings: Mapping[int, Listing]) -> Plan:
    """An output folder wins a clash, and then the lowest node does. Equal files are stored once."""
    taken = _Names(name for listing in listings.values() for name in listing.output)
    made, seen = Plan(), set()
    for node, listing in sorted(listings.items()):
        made.working[node] = {}
        for name, entry in listing.working.items():
            if (name, entry) in seen:
                continue
            seen.add((name, entry))
            stored = storable(name, taken.files)
            if taken.is_free(stored) and stored.split("/")[0] != checkpoint_manifest.OWN_FOLDER:
                made.in_place.append(stored)
            else:
                stored = f"{checkpoint_manifest.OWN_FOLDER}/node-{node}/{_as_unicode(name)}"
                made.displaced.append(stored)
            taken.add(stored)
            made.working[node][name] = stored
    return made


def storable(name: str, others: Mapping[str, object]) -> str:
    """Return a name that every store takes, and that is not the checkpoint's own manifest."""
    first, slash, rest = _as_unicode(name).partition("/")
    if first.lower() != checkpoint_manifest.MANIFEST:
        return first + slash + rest
    numbered = (f"manifest.user-{number}.json" for number in itertools.count(2))
    names = (each + slash + rest for each in itertools.chain(["manifest.user.json"], numbered))
    return next(each for each in names if each not in others)


def _as_unicode(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


class _Names:
    """A name can be a file or a folder, and not both."""

    def __init__(self, names: Iterable[str]) -> None:
        self.files: dict[str, None] = {}
        self._folders: set[str] = set()
        for name in names:
            self.add(name)

    def add(self, name: str) -> None:
        self.files[name] = None
        self._folders.update(_folders_of(name))

    def is_free(self, name: str) -> bool:
        is_taken = name in self.files or name in self._folders
        return not is_taken and self.files.keys().isdisjoint(_folders_of(name))


def _folders_of(name: str) -> list[str]:
    return list(itertools.accumulate(name.split("/")[:-1], posixpath.join))
