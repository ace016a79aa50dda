"""Finds free ports for the processes of a job on this computer."""

import socket

HOST = "127.0.0.1"


def free(count: int) -> list[int]:
    probes = [socket.create_server((HOST, 0)) for _ in range(count)]
    ports = [int(probe.getsockname()[1]) for probe in probes]
    for probe in probes:
        probe.close()
    return ports
