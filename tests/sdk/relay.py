"""A loopback proxy that misbehaves to a script, and otherwise passes requests on to a real server."""

import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PASS, LOSE_REPLY, CUT_REPLY, STALL = "pass", "lose the reply", "cut the reply short", "stall"


@dataclass
class Reply:
    """The relay's own answer; the server sees nothing."""

    status: int
    body: bytes = b"<h1>Proxy</h1>"
    headers: dict = field(default_factory=dict)


@dataclass
class Seen:
    method: str
    path: str
    headers: object
    body: bytes


def busy(retry_after):
    return Reply(429, b'{"error": "Full.", "code": "queue_full"}', {"Retry-After": retry_after})


class Relay(ThreadingHTTPServer):
    """Each request takes the next entry of ``script``; once that is empty, requests pass."""

    def __init__(self, upstream, prefix=""):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.prefix, self.script, self.seen = upstream, prefix, [], []
        self.url = f"http://127.0.0.1:{self.server_port}{prefix}"
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def play(self, *script):
        self.script, self.seen = list(script), []


class _Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        relay = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        relay.seen.append(Seen(self.command, self.path, self.headers, body))
        step = relay.script.pop(0) if relay.script else PASS
        if not self.path.startswith(f"{relay.prefix}/"):
            step = Reply(404)
        if step == STALL:
            relay.closing.wait(60)
            return
        reply = step
        if not isinstance(step, Reply):
            path = self.path.removeprefix(relay.prefix)
            answer = relay.upstream.call(self.command, path, body, dict(self.headers))
            reply = Reply(answer.status, answer.body, dict(answer.headers))
        if step == LOSE_REPLY:
            return
        self.send_response_only(reply.status)
        headers = {name.lower(): value for name, value in reply.headers.items()}
        for name, value in (headers | {"content-length": len(reply.body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply.body[: len(reply.body) // 2] if step == CUT_REPLY else reply.body)

    do_GET = do_POST = do_PUT = do_DELETE = handle_any
