"""As much of Hugging Face's HTTP API as `hf download` and `datasets` ask for, on loopback."""

import hashlib
import http.server
import json
import os
import re
import threading
import urllib.parse
from collections import Counter
from pathlib import PurePath

from tests.support.models import read_files

ID = "someone/model"


def _listing(files, folder, recursive):
    folders = sorted({str(one) for row in files for one in PurePath(row["path"]).parents[:-1]})
    rows = files + [{"type": "directory", "path": path, "oid": "0"} for path in folders]
    if recursive:
        return [row for row in rows if PurePath(folder) in PurePath(row["path"]).parents]
    return [row for row in rows if PurePath(folder) == PurePath(row["path"]).parent]


class Hub:
    """Serves ID, with a folder for each revision. With `token` set, it is gated."""

    token = None

    def __init__(self, home, revisions):
        self.commits = {name: hashlib.sha1(name.encode()).hexdigest() for name in revisions}
        # How many bytes of each file have been sent.
        self.fetched = fetched = Counter()
        hub = self
        commits = self.commits | {commit: commit for commit in self.commits.values()}
        files = {commits[name]: read_files(folder) for name, folder in revisions.items()}

        class Handler(http.server.BaseHTTPRequestHandler):
            def log_message(self, *_):
                pass

            def refuse(self, status, code):
                self.send_response(status)
                self.send_header("X-Error-Code", code)
                self.end_headers()

            def answer(self):
                path = urllib.parse.unquote(self.path.partition("?")[0])
                found = re.fullmatch(rf".*/{ID}(?:/([\w-]+)/([^/]+)(?:/(.+))?)?", path)
                kind, revision, name = found.groups() if found else (None, "none", None)
                if not (commit := commits.get(revision or "main")):
                    return self.refuse(404, "RevisionNotFound" if found else "RepoNotFound")
                if kind == "resolve" and name not in files[commit]:
                    return self.refuse(404, "EntryNotFound")
                rows = [
                    {"type": "file", "path": key, "rfilename": key, "size": len(content)}
                    | {"oid": hashlib.sha1(content).hexdigest()}
                    for key, content in files[commit].items()
                ]
                about = {"id": ID, "sha": commit, "siblings": rows}
                if kind == "tree":
                    about = _listing(rows, name or "", "recursive=true" in self.path.lower())
                elif kind == "paths-info":
                    form = self.rfile.read(int(self.headers["Content-Length"])).decode()
                    wanted = urllib.parse.parse_qs(form)["paths"]
                    about = [row for row in _listing(rows, "", True) if row["path"] in wanted]
                body = files[commit][name] if kind == "resolve" else json.dumps(about).encode()
                if (
                    kind == "resolve"
                    and hub.token
                    and self.headers["Authorization"] != f"Bearer {hub.token}"
                ):
                    return self.refuse(401, "GatedRepo")
                if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
                    body = body[int(asked[1]) : int(asked[2]) + 1]
                self.send_response(206 if asked else 200)
                self.send_header("Content-Length", len(body))
                self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
                self.send_header("X-Repo-Commit", commit)
                self.end_headers()
                if self.command != "HEAD":
                    fetched[name] += len(body)
                    self.wfile.write(body)

            do_GET = do_HEAD = do_POST = answer

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self._server.server_port}",
            "HF_HOME": os.fspath(home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
        }

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
