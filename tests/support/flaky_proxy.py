import http.client
import os
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FlakyProxy(ThreadingHTTPServer):
    """Passes requests on to a server on loopback, after spending its `faults` on those that `spoils` picks.

    A fault is "reset", a status with or without an S3 error code ("503", "400 ExpiredToken"), or one that
    comes after the server has acted: "lost" (no answer), "cut" (half of it) and "garbled" (half, then noise).
    """

    request_queue_size = 128  # a connection beyond it would wait a second

    def __init__(self, upstream_port, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port = upstream_port
        self.endpoint = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.spoils = lambda request: True
        self.connections = 0
        self.faults = []
        self.requests = []
        self.bodies = []

    def verify_request(self, *_):
        self.connections += 1
        return True

    def handle_error(self, *_):
        pass  # a client may hang up

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        body, request = self._body(), f"{self.command} {self.path}"
        self.server.requests.append(request)
        self.server.bodies.append(body)
        fault = self.server.faults.pop(0) if self.server.faults and self.server.spoils(request) else None
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return
        if fault and fault[0].isdigit():
            self._refuse(*fault.split())
            return
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        upstream.request(self.command, self.path, body, dict(self.headers))
        response = upstream.getresponse()
        content = response.read()
        upstream.close()
        if fault == "lost":
            self.close_connection = True
            return
        self.send_response_only(response.status)
        headers = {name: value for name, value in response.getheaders() if name != "Transfer-Encoding"}
        for name, value in {"Content-Length": len(content), **headers, "Connection": "close"}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if fault in ("cut", "garbled") else content)
        if fault == "garbled":  # beneath TLS: a record that does not decrypt
            os.write(self.connection.fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))

    def _body(self):
        """As it was sent, with the framing of its chunks."""
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        pieces, size = [], None
        while size != 0:
            line = self.rfile.readline()
            size = int(line, 16)
            pieces += [line, self.rfile.read(size + 2)]
        return b"".join(pieces)

    def _refuse(self, status, code=""):
        content = (f"<Error><Code>{code}</Code><Message/></Error>" if code[:1].isalpha() else code).encode()
        self.send_response_only(int(status))
        self.send_header("Content-Length", len(content))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass
