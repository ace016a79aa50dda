"""Stands between a step and the real API server, counts its calls, and spoils some of them."""

import contextlib
import json
import socket
import time
from dataclasses import dataclass

import requests

from testbed.web import HANG_UP, LOSE_REPLY, Handler, serve_tls

EXPIRE = "expire the watch"
GARBLE = "send bytes that are no JSON"


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    time: float

    def matches(self, method, resource):
        return self.method == method and f"/{resource}" in self.path


class Proxy:
    def __init__(self, plane):
        self.plane, self.calls = plane, []
        self.spoil = lambda call: None  # Returns a status, or a fault such as HANG_UP.
        self.done = lambda call: None  # Called once the server has acted, before the reply.
        self.streams = set()
        self._server = serve_tls(_Handler, plane)
        self._server.proxy = self
        self.url = f"https://127.0.0.1:{self._server.server_port}"

    def cut_streams(self):
        for connection in list(self.streams):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def stop(self):
        self.spoil = lambda call: HANG_UP
        self.cut_streams()
        self._server.shutdown()
        self._server.server_close()


class _Handler(Handler):
    disable_nagle_algorithm = True

    def _pass_on(self):
        proxy, call = self.server.proxy, Call(self.command, self.path, time.monotonic())
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.calls.append(call)
        fault = proxy.spoil(call)
        if fault == HANG_UP:
            self.close_connection = True
        elif fault == EXPIRE:
            gone = {"kind": "Status", "code": 410, "message": "too old resource version"}
            self._reply(200, {}, [json.dumps({"type": "ERROR", "object": gone}).encode() + b"\n"])
        elif fault == GARBLE:
            self._reply(200, {}, [b"\xdb\x17\n"])
        elif isinstance(fault, int):
            self._reply(fault, {"Retry-After": "1"} if fault == 429 else {}, [b"{}"])
        else:
            self._forward(proxy, call, body, fault)

    do_GET = do_POST = do_PATCH = do_DELETE = _pass_on

    def _forward(self, proxy, call, body, fault):
        names = ("Authorization", "Content-Type", "Accept")
        headers = {name: self.headers[name] for name in names if name in self.headers}
        url, authority = proxy.plane.admin.url + self.path, str(proxy.plane.certificate)
        with requests.Session() as session:
            session.trust_env = False
            reply = session.request(
                self.command, url, data=body, headers=headers, verify=authority, stream=True
            )
            proxy.done(call)
            if fault == LOSE_REPLY:
                self.close_connection = True
                return
            proxy.streams.add(self.connection)
            try:
                self._reply(reply.status_code, {}, reply.iter_content(None))
            finally:
                proxy.streams.discard(self.connection)

    def _reply(self, status, headers, chunks):
        self.send_response(status)
        for name, value in {**headers, "Transfer-Encoding": "chunked"}.items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")
