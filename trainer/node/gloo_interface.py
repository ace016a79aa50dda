"""Keeps gloo off the loopback interface in a job that spans machines.

gloo listens on the address of the host's name. With `hostNetwork` that is the machine's name,
which Debian and Ubuntu map to 127.0.1.1, where no other machine can reach it.
"""

import contextlib
import fcntl
import ipaddress
import socket
import struct
import sys
from collections.abc import Mapping

_SIOCGIFADDR = 0x8915


def for_gloo(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variable that names the interface towards rank 0, if gloo needs to be told."""
    spans_nodes = variables.get("WORLD_SIZE", "1") != variables.get("LOCAL_WORLD_SIZE", "1")
    master = variables.get("MASTER_ADDR")
    if sys.platform != "linux" or "GLOO_SOCKET_IFNAME" in variables or not (spans_nodes and master):
        return {}
    with contextlib.suppress(OSError):
        towards = source_address(master)
        is_stranded = not _is_loopback(towards) and not _has_reachable_name()
        if is_stranded and (name := interface_of(towards)):
            return {"GLOO_SOCKET_IFNAME": name}
    return {}


def source_address(host: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # It sends nothing, and only picks the route.
        return str(probe.getsockname()[0])


def interface_of(address: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # It has no IPv4 address.
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return ""


def _has_reachable_name() -> bool:
    with contextlib.suppress(OSError):
        return not _is_loopback(socket.gethostbyname(socket.gethostname()))
    return False  # gloo then falls back to loopback.


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
