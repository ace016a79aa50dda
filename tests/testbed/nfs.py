"""Makes a folder behave in Python processes as NFS does between machines.

- A client remembers for a minute that a name was missing (nfs(5), `lookupcache`), unless it
  creates that name itself or opens the folder above it.
- Opening a file that another client has replaced or removed gives ESTALE, once.

For a pod, call `install(site_packages)` on its image's environment, and give it the variable
`TEST_NFS_ROOT`, the path under which claims are mounted. The processes that share a temporary
folder are one client. In a test's own process, use `with client(root, state_folder):`.
"""

import builtins
import contextlib
import errno
import fcntl
import functools
import hashlib
import io
import os
import time

_REMEMBER_SECONDS = 60
_REAL = {
    name: getattr(os, name)
    for name in ("stat", "lstat", "open", "scandir", "listdir", "mkdir", "unlink", "rmdir")
}
_REAL |= {name: getattr(os, name) for name in ("replace", "rename", "link", "symlink")}
_open = io.open


class _Client:
    """Its memory is files, since a machine's processes share it."""

    def __init__(self, root, state):
        self._root, self._state = os.path.join(os.path.abspath(root), ""), os.fspath(state)
        os.makedirs(self._state, exist_ok=True)

    def shared(self, path, options):
        if isinstance(path, int) or any(options.get(k) for k in options if k.endswith("dir_fd")):
            return None
        path = os.path.abspath(os.fsdecode(path))
        return path if f"{path}/".startswith(self._root) else None

    @contextlib.contextmanager
    def locked(self):
        """As the kernel locks a folder, so that no miss is noted after the name has been made."""
        with _open(f"{self._state}/lock", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # A forked child may have the descriptor too.

    def _note(self, kind, path):
        return f"{self._state}/{kind}-{hashlib.sha1(os.fsencode(path)).hexdigest()}"

    def _get(self, kind, path):
        with contextlib.suppress(OSError, ValueError), _open(self._note(kind, path)) as file:
            return int(file.read())
        return 0

    def _set(self, kind, path, value):
        with _open(self._note(kind, path), "w") as file:
            file.write(str(value))

    def _down_to(self, path):
        parts = path[len(self._root) :].split("/")
        return [self._root + "/".join(parts[: end + 1]) for end in range(len(parts)) if parts[0]]

    def look_up(self, path):
        """Returns whether the server has just said that the name is missing."""
        for each in self._down_to(path):
            missed = self._get("missing", each)
            is_fresh = time.time_ns() - missed < _REMEMBER_SECONDS * 10**9
            if is_fresh and missed > self._get("opened", os.path.dirname(each)):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            try:
                _REAL["lstat"](each)
            except OSError as error:
                self._set("missing", each, time.time_ns())
                return error.errno == errno.ENOENT
        return False

    def opened_folder(self, path):
        self._set("opened", path, time.time_ns())

    def opened_file(self, path):
        before, now = self._get("inode", path), _inode(path) or 0
        self._set("inode", path, now)
        if before and before != now:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), path)

    def changed(self, path):
        for kind in ("missing", "inode"):
            with contextlib.suppress(FileNotFoundError):
                _REAL["unlink"](self._note(kind, path))


def _inode(path):
    with contextlib.suppress(OSError):
        return _REAL["lstat"](path).st_ino
    return None


def _wrappers(own):
    def reading(real, note=None):
        @functools.wraps(real)
        def wrapper(path=".", *more, **options):
            if shared := own.shared(path, options):
                with own.locked():
                    is_missing = own.look_up(shared)
                    if note:
                        note(shared)
                # Another client may make it now, but the answer must be the one that is remembered.
                if is_missing:
                    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            return real(path, *more, **options)

        return wrapper

    def changing(real, paths=1):
        @functools.wraps(real)
        def wrapper(*arguments, **options):
            shared = [p for p in (own.shared(each, options) for each in arguments[:paths]) if p]
            with own.locked() if shared else contextlib.nullcontext():
                for path in shared:
                    own.look_up(os.path.dirname(path))
                result = real(*arguments, **options)
                for path in shared:
                    own.changed(path)
            return result

        return wrapper

    def opening(real, creates):
        read, write = reading(real, own.opened_file), changing(real)

        @functools.wraps(real)
        def wrapper(file, *more, **options):
            return (write if creates(*more[:1], **options) else read)(file, *more, **options)

        return wrapper

    found = {name: reading(_REAL[name]) for name in ("stat", "lstat")}
    found |= {name: reading(_REAL[name], own.opened_folder) for name in ("scandir", "listdir")}
    found |= {name: changing(_REAL[name]) for name in ("mkdir", "unlink", "rmdir")}
    found |= {name: changing(_REAL[name], 2) for name in ("replace", "rename", "link", "symlink")}
    found["open"] = opening(_REAL["open"], lambda flags, **_: flags & os.O_CREAT)
    return found, opening(_open, lambda mode="r", **_: "r" not in mode)


def _switch(functions, opener):
    vars(os).update(functions)
    io.open = builtins.open = opener


@contextlib.contextmanager
def client(root, state):
    _switch(*_wrappers(_Client(root, state)))
    try:
        yield
    finally:
        _switch(_REAL, _open)


def install(site_packages):
    with _open(__file__) as source, _open(f"{site_packages}/testbed_nfs.py", "w") as copy:
        copy.write(source.read())
    with _open(f"{site_packages}/testbed_nfs.pth", "w") as start:
        start.write("import os; 'TEST_NFS_ROOT' in os.environ and __import__('testbed_nfs')\n")


if __name__ == "testbed_nfs":
    import shutil  # noqa: F401  It chooses its safe ways by the identity of os's functions.

    _state = os.path.join(os.environ.get("TMPDIR", "/tmp"), ".nfs-client")
    _switch(*_wrappers(_Client(os.environ["TEST_NFS_ROOT"], _state)))
