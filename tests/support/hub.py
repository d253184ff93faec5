"""A stand-in for the model hub on loopback, which serves folders as repositories."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34


@contextlib.contextmanager
def local_hub(repositories, cache):
    """``repositories`` maps OWNER/REPO to a folder. Yields the environment that points clients at them."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            parts = self.path.partition("?")[0].removeprefix("/api/models").split("/")[1:]
            name, status, body = "/".join(parts[:2]), 200, b"{}"
            if (folder := repositories.get(name)) is None:
                status = 404
            elif self.path.startswith("/api/"):
                files = [{"rfilename": str(f.relative_to(folder))} for f in folder.rglob("*") if f.is_file()]
                body = json.dumps({"id": name, "sha": COMMIT, "siblings": files}).encode()
            else:
                body = folder.joinpath(*parts[4:]).read_bytes()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header(*(("X-Repo-Commit", COMMIT) if folder else ("X-Error-Code", "RepoNotFound")))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            endpoint = f"http://127.0.0.1:{server.server_port}"
            yield {
                "HF_ENDPOINT": endpoint,
                "HF_HOME": str(cache),
                "HF_HUB_OFFLINE": "0",
                "NO_PROXY": "127.0.0.1",
            }
        finally:
            server.shutdown()
