"""What the test bed's HTTP servers share."""

import contextlib
import http.server
import ssl
import threading

HANG_UP, LOSE_REPLY = "hang up", "lose the reply"


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    broken = (OSError,)  # What a client or a server that goes away raises, with `requests` too.

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(*self.broken):
            super().handle()


def serve(handler, context=None):
    """A started server on 127.0.0.1."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    if context:
        server.socket = context.wrap_socket(
            server.socket, server_side=True, do_handshake_on_connect=False
        )
    server.socket.listen(256)
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    return server


def serve_tls(handler, plane):
    """With the control plane's certificate."""
    return serve(handler, tls(plane.certificate, plane.key))


def tls(certificate, key):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context
