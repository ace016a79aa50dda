"""Keeps torch's TCPStore on loopback. A local job's Pythons get this file as `sitecustomize`.

The store has no login, listens on every interface whatever address it is given, and has no
setting for that. It does take a socket that is already bound. torchrun, a rank and a launcher of
the user's may each start one, so this runs in users' own Pythons, and without this package.
"""

import os
import sys

_HOST = "127.0.0.1"
_MODULE = "torch._C._distributed_c10d"
_ARGUMENTS = ("host_name", "port", "world_size", "is_master")
_ARGUMENTS_AFTER = ("timeout", "wait_for_workers", "multi_tenant", "master_listen_fd", "use_libuv")


class _Watcher:
    """An import finder that finds nothing, and so sees when torch has defined its store."""

    is_done = False

    def find_spec(self, *_: object) -> None:
        if not self.is_done and (store := getattr(sys.modules.get(_MODULE), "TCPStore", None)):
            self.is_done = True
            _confine(store)


def _confine(store: type) -> None:
    import contextlib
    import socket

    stock = vars(store)["__init__"]

    def is_here(host: str) -> bool:
        try:
            with socket.socket() as probe:
                probe.bind((host, 0))
        except OSError:
            return host in (socket.gethostname(), socket.getfqdn())
        return True

    def start(self: object, *given: object, **named: object) -> None:
        named.update(zip(_ARGUMENTS + _ARGUMENTS_AFTER, given))  # noqa: B905
        if named.get("is_master") or is_here(str(named.get("host_name"))):
            named["host_name"] = _HOST
        if named.get("is_master") and named.get("master_listen_fd") is None:
            # If the port is taken, torch shares the store that has it, or reports the clash.
            with contextlib.suppress(OSError):
                listener = socket.create_server((_HOST, named.get("port")), backlog=1024)
                named.update(port=listener.getsockname()[1], master_listen_fd=listener.detach())
        stock(self, **named)

    store.__init__ = start  # type: ignore[misc]


def _give_way() -> None:
    """Run the `sitecustomize` that this one hides."""
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        sys.modules[__name__] = own
        if error.name != __name__:
            raise


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Watcher())
    _give_way()
