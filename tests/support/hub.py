"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


def commit_of(files):
    """Each change to a repository's files is a new revision."""
    return hashlib.sha1(b"".join(files.values())).hexdigest()


@contextmanager
def stand_in_hub(repositories, gate=None, *, stalls_at=None, damages=False):
    """Serves {repository: {name: bytes}} once `gate` is set. Yields its URL and what it sent.

    A download from the start stalls for good after `stalls_at` bytes. The files of the owner
    `gated` are listed, but not sent.
    """
    fetched = []
    has_ended = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if gate:
                gate.wait()
            parts = unquote(urlsplit(self.path).path).strip("/").split("/")
            is_listing = parts[0] == "api"
            repository = "/".join(parts[2:4] if is_listing else parts[:2])
            files = repositories.get(repository)
            if files is None:
                self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
            elif is_listing:
                siblings = [{"rfilename": name} for name in files]
                info = {"id": repository, "sha": commit_of(files), "siblings": siblings}
                self.answer(200, json.dumps(info).encode(), {})
            elif repository.startswith("gated/"):
                self.answer(401, b"{}", {"X-Error-Code": "GatedRepo"})
            else:
                self.send_file(files, name="/".join(parts[4:]), revision=parts[3])

        do_HEAD = do_GET

        def send_file(self, files, name, revision):
            body = files[name]
            headers = {
                "ETag": f'"{hashlib.sha256(body).hexdigest()}"',
                "X-Repo-Commit": commit_of(files) if revision == "main" else revision,
            }
            start = int(self.headers.get("Range", "").strip("bytes=-") or 0)
            if self.command == "GET":
                fetched.append(f"{name} from {start}" if start else name)
            if start:
                headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
                self.answer(206, body[start:], headers)
            else:
                self.answer(200, body[::-1] if damages else body, headers, stalls_at)

        def answer(self, status, body, headers, stalls_at=None):
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            if self.command == "GET":
                with suppress(ConnectionError):
                    self.wfile.write(body[:stalls_at])
                if stalls_at:
                    has_ended.wait()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", fetched
        finally:
            has_ended.set()
            server.shutdown()


def hub_environment(url, folder):
    return {
        "HF_ENDPOINT": url,
        "HF_HOME": str(folder),
        "HF_HUB_CACHE": str(folder / "hub"),
        "HF_HUB_OFFLINE": "0",
    }
