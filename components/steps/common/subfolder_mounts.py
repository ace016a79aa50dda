"""Gives a step the folder of a PVC that `mounts` names, which KFP can mount only from 2.16 on.

For an older server the step's pod has the whole PVC, and an empty volume at the mount's path.
The step fills that with the folder's tree, in which each file is a link.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from kfp_trainjob.contract import env, params, uris
from kfp_trainjob.contract.errors import StorageError, UsageError


@dataclass(frozen=True)
class Subfolder:
    path: str
    claim: str
    folder: str
    is_linked: bool

    @property
    def location(self) -> uris.Location:
        return uris.Location("pvc", self.claim, self.folder)


def encode(folders: Sequence[Subfolder]) -> str:
    return params.encode({"folders": list(map(asdict, folders))})


def of_this_pod() -> list[Subfolder]:
    given = params.decode(os.environ.get(env.SUBFOLDERS) or "{}", env.SUBFOLDERS)
    return [Subfolder(**each) for each in given.get("folders", [])]


@contextlib.contextmanager
def provided(folders: Sequence[Subfolder]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for each in folders:
            if each.is_linked:
                stack.enter_context(_linked(each))
            elif os.path.samefile(each.path, each.location.mount):
                raise UsageError(
                    f"KFP has mounted the whole PVC at {each.path}, and not {each.location}.",
                    fix='It is older than 2.16. Set kfp_version = "2.5" in the site file, and '
                    "compile again.",
                )
        yield


@contextlib.contextmanager
def _linked(folder: Subfolder) -> Iterator[None]:
    source, view = Path(folder.location.mount, folder.folder), Path(folder.path)
    if source.is_file():
        raise UsageError(
            f"{folder.location} is a file, and KFP before 2.16 can give a step only a folder.",
            fix="Name the file's folder in mounts.",
        )
    with _explained(folder):
        if source.exists():
            _link(source, view)
    try:
        yield
    finally:
        with _explained(folder):
            _keep_new_files(view, source)


def _link(source: Path, view: Path) -> None:
    """Folders are real, because `os.walk` and `rglob` do not enter a link."""
    with os.scandir(source) as entries:
        for entry in entries:
            if os.path.lexists(own := view / entry.name):  # Another mount.
                continue
            if entry.is_dir(follow_symlinks=False) and os.access(entry, os.R_OK | os.X_OK):
                own.mkdir()
                _link(Path(entry), own)
            else:
                own.symlink_to(entry.path)


def _keep_new_files(view: Path, source: Path) -> None:
    with os.scandir(view) as entries:
        for entry in entries:
            if entry.is_symlink() or os.path.ismount(entry):
                continue
            if entry.is_dir():
                _keep_new_files(Path(entry), source / entry.name)
            else:
                source.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(entry, source / entry.name)


@contextlib.contextmanager
def _explained(folder: Subfolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot use {folder.location} as {folder.path}: {error}.",
            fix=f"Give user {os.getuid()} or group {os.getgid()} access to it.",
        ) from error
