"""A hub of the test's own, on loopback."""

import contextlib
import hashlib
import http.server
import json
import threading
import urllib.parse

import huggingface_hub

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves `server.folder` as owner/model, and as owner/gated to list but not to fetch."""

    def do_GET(self):
        path, folder = urllib.parse.unquote(urllib.parse.urlparse(self.path).path), self.server.folder
        _, name, kind, revision, file = [*path.removeprefix("/api/models").split("/", 5)[1:], "", "", "", "", ""][:5]
        commit = COMMITS.get(revision or "main", revision)
        files = {str(each.relative_to(folder)): each.read_bytes() for each in folder.rglob("*") if each.is_file()}
        if self.server.down:
            self.close_connection = True
        elif name not in ("model", "gated"):
            self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        elif commit not in COMMITS.values():
            self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif kind == "tree":
            listed = [{"type": "file", "path": n, "size": len(content), "oid": n} for n, content in files.items()]
            self.reply(200, json.dumps(listed).encode())
        elif kind != "resolve":
            siblings = [{"rfilename": each} for each in files]
            self.reply(200, json.dumps({"id": f"owner/{name}", "sha": commit, "siblings": siblings}).encode())
        elif name == "gated":
            self.reply(403, headers={"X-Error-Code": "GatedRepo"})
        else:
            self.server.fetched.add(file)
            self.reply(200, files[file], {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[file]).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder, cache, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.fetched, server.down = folder, set(), False
        address = f"http://127.0.0.1:{server.server_port}"
        constants = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
