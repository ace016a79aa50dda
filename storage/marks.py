"""Keeps one run from pruning an export while another moves an alias to it.

Each side leaves its mark and then looks for the other's, so at least one of them gives way.
"""

import contextlib
import time
import uuid
from collections.abc import Iterator

from kfp_trainjob.contract import layout
from kfp_trainjob.storage.store import Store

HELD, DOOMED = "held", "doomed"
# The mark of a process that was killed stops counting.
_LIFE_SECONDS = {HELD: 86400, DOOMED: 600}


@contextlib.contextmanager
def marked(storage: Store, kind: str, digest: str) -> Iterator[None]:
    name = f"{layout.MARKS}/{kind}-{digest[-32:]}-{time.time():.0f}-{uuid.uuid4().hex}"
    storage.write(name, b"")
    try:
        yield
    finally:
        storage.delete(name)


def is_marked(storage: Store, kind: str, digest: str) -> bool:
    names = [n for n in storage.children(layout.MARKS) if n.startswith(f"{kind}-{digest[-32:]}-")]
    return any(time.time() - int(name.split("-")[2]) < _LIFE_SECONDS[kind] for name in names)
