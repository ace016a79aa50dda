"""Finds writable folders, also for a pod's user, who often has no home or /etc/passwd entry."""

import contextlib
import getpass
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import UsageError, explaining_full_disk


def cache_dir() -> Path:
    if chosen := os.environ.get(env.CACHE):
        candidates = [Path(chosen).absolute()]
    else:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        fallback = Path(tempfile.gettempdir(), f"kfp-trainjob-{os.getuid()}")
        candidates = [Path(home, "kfp-trainjob"), fallback]
    for folder in candidates:
        with contextlib.suppress(OSError):
            if folder.is_absolute():
                folder.mkdir(parents=True, exist_ok=True)
                # Code is imported from here, so a folder that someone else made will not do.
                if os.access(folder, os.W_OK) and (chosen or folder.stat().st_uid == os.getuid()):
                    return folder
    raise UsageError(
        f"Cannot write a cache in {' or '.join(map(str, candidates))}.",
        fix=f"Set {env.CACHE} to a writable folder.",
    )


@contextlib.contextmanager
def work_folder(*, in_pod: bool) -> Iterator[Path]:
    """Yield a temporary folder for one attempt of a node."""
    with (
        tempfile.TemporaryDirectory(dir=cache_dir() if in_pod else None) as folder,
        explaining_full_disk(folder),
    ):
        yield Path(folder)


def adopt_user() -> None:
    """Give this process and its children a home and a user name, where they lack them."""
    if not os.access(os.path.expanduser("~"), os.W_OK):
        cache = cache_dir()
        (cache / "home").mkdir(exist_ok=True)
        os.environ.update({env.CACHE: str(cache), "HOME": str(cache / "home")})
    try:
        getpass.getuser()
    except (KeyError, OSError):
        # torch names its compile cache after the user, and raises when there is none.
        os.environ["USER"] = f"user-{os.getuid()}"
