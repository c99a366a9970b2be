"""As much of the Hub's HTTP interface as publishing and fetching use, for one repository on 127.0.0.1."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO, TOKEN = "someone/model", "hf_" + "a" * 34


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = None
        self.private = None
        self.commits = 0
        self.titles = []
        self.branches = {}
        self.blobs = {}
        self.bodies = []
        self.requests = []
        self.cuts_uploads = False

    @property
    def sha(self):
        return f"{self.commits:040x}"


def sibling(name, content):
    stored = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest(), "pointerSize": 130}
    return {"rfilename": name, "size": len(content)} | ({"lfs": stored} if ".onnx" in name else {})


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, content=b"", status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def serve(self):
        hub, path, length = self.server, unquote(urlsplit(self.path).path), int(self.headers.get("Content-Length", 0))
        hub.requests.append(path)
        if path.startswith("/blob/"):
            if hub.cuts_uploads:
                return self.rfile.read(length) and self.answer(status=400)
            hub.blobs[path[6:]] = self.rfile.read(length)
            return self.answer()
        hub.bodies.append(body := self.rfile.read(length))
        if path == "/api/validate-yaml":
            return self.answer({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.answer(
                {"error": "Invalid credentials"}, 401, X_Error_Message="Invalid credentials in Authorization header"
            )
        if path == "/api/repos/create":
            hub.files, hub.private = {".gitattributes": b""}, json.loads(body)["visibility"] == "private"
            return self.answer({"url": f"{hub.url}/{REPO}"})
        if hub.files is None or REPO not in path:
            return self.answer({}, 404, X_Error_Code="RepoNotFound")
        return self.in_repository(hub, path, body)

    def in_repository(self, hub, path, body):
        if "/preupload/" in path:
            modes = [
                own | {"uploadMode": "lfs" if ".onnx" in own["path"] else "regular", "shouldIgnore": False}
                for own in json.loads(body)["files"]
            ]
            return self.answer({"files": modes})
        if path.endswith("/objects/batch"):
            objects = [
                own | {"actions": {"upload": {"href": f"{hub.url}/blob/{own['oid']}"}}}
                for own in json.loads(body)["objects"]
            ]
            return self.answer({"objects": objects})
        if "/commit/" in path:
            return self.commit(hub, [json.loads(line) for line in body.splitlines()])
        if path.endswith("/settings"):
            hub.private = json.loads(body)["visibility"] == "private"
            return self.answer({})
        if found := re.search("/resolve/[^/]+/(.*)", path):
            if found[1] not in hub.files:
                return self.answer({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=hub.sha)
            return self.answer(
                content := hub.files[found[1]], ETag=hashlib.sha1(content).hexdigest(), X_Repo_Commit=hub.sha
            )
        if "/commits/" in path:
            described = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "message": ""}
            titles = enumerate(["initial commit", *hub.titles])
            return self.answer([described | {"id": f"{at:040x}", "title": title} for at, title in titles])
        if path.endswith("/refs"):
            tips = hub.branches | {"main": hub.sha}
            branches = [{"name": name, "ref": f"refs/heads/{name}", "targetCommit": tip} for name, tip in tips.items()]
            return self.answer({"branches": branches, "converts": [], "tags": [], "pullRequests": []})
        if "/tree/" in path:
            return self.answer(
                [
                    {"type": "file", "path": name, "size": len(own), "oid": hashlib.sha1(own).hexdigest()}
                    for name, own in hub.files.items()
                ]
            )
        return self.answer(
            {
                "id": REPO,
                "sha": hub.sha,
                "private": hub.private,
                "siblings": [sibling(name, content) for name, content in hub.files.items()],
            }
        )

    def commit(self, hub, lines):
        if lines[0]["value"].get("parentCommit", hub.sha) != hub.sha:
            return self.answer({}, 412)
        for kind, own in ((line["key"], line["value"]) for line in lines[1:]):
            if kind == "deletedFile":
                del hub.files[own["path"]]
            else:
                hub.files[own["path"]] = (
                    hub.blobs[own["oid"]] if kind == "lfsFile" else base64.b64decode(own["content"])
                )
        hub.commits += 1
        hub.titles.append(lines[0]["value"]["summary"])
        return self.answer({"commitUrl": f"{hub.url}/{REPO}/commit/{hub.sha}", "commitOid": hub.sha})

    do_GET = do_HEAD = do_POST = do_PUT = serve
