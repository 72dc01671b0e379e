import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0" * 20


class Hub(ThreadingHTTPServer):
    """Serves `files` as every repository. `faults` has the first answers, by a part of the request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.files, self.faults, self.fault_headers, self.requests = {}, {}, {}, []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        hub, request = self.server, f"{self.command} {self.path}"
        hub.requests.append(request)
        fault = next((left.pop(0) for part, left in hub.faults.items() if left and part in request), None)
        if fault == "drop":
            return
        if fault:
            self._send(fault, b"", hub.fault_headers)
        elif "/tree/" in self.path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": "0"}
                for name, data in hub.files.items()
            ]
            self._send(200, json.dumps(tree).encode(), {})
        elif self.path.startswith("/api/models/"):
            files = [{"rfilename": name, "size": len(data)} for name, data in hub.files.items()]
            self._send(200, json.dumps({"id": "org/net", "sha": COMMIT, "siblings": files}).encode(), {})
        elif data := hub.files.get(self.path.partition(f"/resolve/{COMMIT}/")[2]):
            self._send(200, data, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()})
        else:
            self._send(404, b"", {})

    def _send(self, status, content, headers):
        self.send_response_only(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = answer

    def log_message(self, *_):
        pass
