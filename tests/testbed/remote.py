"""Stands in for sshd and ssh between the pods of an MPIJob. A command gets no pod's variables."""

import json
import os
import signal
import socket
import socketserver
import subprocess
import sys
from pathlib import Path

STATUS = b"exit status: "
IMAGE = ("PATH", "HOME")


class Session(socketserver.StreamRequestHandler):
    def handle(self):
        command = ["sh", "-c", json.loads(self.rfile.readline())]
        variables = {name: os.environ[name] for name in IMAGE}
        streams = {"stdin": subprocess.DEVNULL, "stdout": self.request, "stderr": self.request}
        status = subprocess.run(command, env=variables, check=False, **streams).returncode
        self.wfile.write(b"\n%s%d\n" % (STATUS, status))


def address(host):
    return "127.0.0.1", json.loads(Path(__file__).with_name("ports.json").read_text())[host]


def main(arguments):
    if arguments[0] == "--serve":
        signal.signal(signal.SIGTERM, lambda *_: os._exit(143))
        socketserver.ThreadingTCPServer.allow_reuse_address = True
        socketserver.ThreadingTCPServer(address(arguments[1]), Session).serve_forever()
    with socket.create_connection(address(arguments[0])) as connection:
        connection.sendall(json.dumps(" ".join(arguments[1:])).encode() + b"\n")
        for line in connection.makefile("rb"):
            if line.startswith(STATUS):
                return int(line.removeprefix(STATUS))
            os.write(2, line)
    return 255


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
