"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@contextmanager
def stand_in_hub(repositories, gate=None):
    """Serves {repository: {name: bytes}} once `gate` is set. Yields its URL and what it sent."""
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if gate:
                gate.wait()
            parts = unquote(urlsplit(self.path).path).strip("/").split("/")
            listing = parts[0] == "api"
            files = repositories.get("/".join(parts[2:4] if listing else parts[:2]))
            name = "/".join(parts[4:])
            if files is None:
                self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
            elif listing:
                info = {"id": "/".join(parts[2:4]), "siblings": [{"rfilename": n} for n in files]}
                self.answer(200, json.dumps(info).encode(), {})
            else:
                if self.command == "GET":
                    fetched.append(name)
                etag = hashlib.sha256(files[name]).hexdigest()
                self.answer(200, files[name], {"ETag": f'"{etag}"', "X-Repo-Commit": "a" * 40})

        do_HEAD = do_GET

        def answer(self, status, body, headers):
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", fetched
        finally:
            server.shutdown()


def hub_environment(url, folder):
    return {
        "HF_ENDPOINT": url,
        "HF_HOME": str(folder),
        "HF_HUB_CACHE": str(folder / "hub"),
        "HF_HUB_OFFLINE": "0",
    }
