"""The Hugging Face hub on loopback, as huggingface_hub's source expects it to answer."""

import contextlib
import hashlib
import json
import re
import urllib.parse

from stand_in_servers import Answer, serving

_NAME = r"([\w.-]+/[\w.-]+)"
_API = re.compile(rf"/api/(models|datasets)/{_NAME}/(revision|tree)/([^/]+)/?(.*)")
_FILE = re.compile(rf"/(?:(datasets)/)?{_NAME}/resolve/([^/]+)/(.*)")


def _refusal(status, code):
    return Answer(status, headers={"x-error-code": code})


def _ranged(data, request):
    headers = {"etag": f'"{hashlib.sha256(data).hexdigest()}"'}
    if not (asked := re.fullmatch(r"bytes=(\d*)-(\d+)", request.headers.get("range", ""))):
        return Answer(200, data, headers)
    start = int(asked[1]) if asked[1] else max(len(data) - int(asked[2]), 0)
    part = data[start : int(asked[2]) + 1 if asked[1] else None]
    headers["content-range"] = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
    return Answer(206, part, headers) if part else Answer(416)


class Hub:
    """Text files come from the hub itself. Others redirect to a CDN, by a URL that is signed for
    the Range of the request, if it has one."""

    PAGE = 400
    TOKEN = "hf_secret"

    def __init__(self, origin, cdn):
        self.origin, self.cdn, self.url = origin, cdn, origin.url
        origin.answer, cdn.answer = self.answer, self.answer_at_cdn
        self.commits, self.references, self.private, self.gated = {}, {}, set(), set()
        self.redirects = True
        self.signing_key = 0

    def push(self, files, repository="models/org/name", branch="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = files
        self.references[repository, branch] = self.references[repository, commit] = commit
        return commit

    def resolved(self):
        """The file of each request for one."""
        return [found[4] for each in self.origin.requests if (found := _FILE.match(each.path))]

    def answer(self, request):
        url = urllib.parse.urlsplit(request.path)
        if found := _API.fullmatch(url.path):
            kind, name, action, revision, path = map(urllib.parse.unquote, found.groups())
        else:
            kind, name, revision, path = map(urllib.parse.unquote, _FILE.match(url.path).groups(""))
            action = "resolve"
        repository = f"{kind or 'models'}/{name}"
        is_known = request.headers.get("authorization") == f"Bearer {self.TOKEN}"
        if (repository, "main") not in self.references or (
            repository in self.private and not is_known
        ):
            return _refusal(404, "RepoNotFound") if is_known else Answer(401)
        if not (commit := self.references.get((repository, revision))):
            return _refusal(404, "RevisionNotFound")
        files = self.commits[commit]
        if action == "revision":
            siblings = [{"rfilename": each} for each in list(files)[:1000]]
            return Answer(200, json.dumps({"sha": commit, "siblings": siblings}).encode())
        if action == "tree":
            return self.page(files, path, url)
        if repository in self.gated and not is_known:
            return _refusal(401, "GatedRepo")
        if path not in files:
            return _refusal(404, "EntryNotFound")
        if path.endswith((".json", ".txt")) or not self.redirects:
            return _ranged(files[path], request)
        signed = {"key": self.signing_key, "range": request.headers.get("range", "")}
        query = urllib.parse.urlencode(signed | {"path": path})
        return Answer(302, headers={"location": f"{self.cdn.url}/{commit}?{query}"})

    def page(self, files, folder, url):
        prefix = folder and f"{folder}/"
        inside = (each.removeprefix(prefix) for each in files if each.startswith(prefix))
        entries = sorted({each.partition("/")[:2] for each in inside})
        if not entries:
            return _refusal(404, "EntryNotFound")
        start = int(dict(urllib.parse.parse_qsl(url.query)).get("cursor", 0))
        page = [
            {"type": "directory" if slash else "file", "path": prefix + name}
            for name, slash in entries[start : start + self.PAGE]
        ]
        link = f'<{self.url}{url.path}?expand=false&cursor={start + self.PAGE}>; rel="next"'
        headers = {"link": link} if start + self.PAGE < len(entries) else {}
        return Answer(200, json.dumps(page).encode(), headers)

    def answer_at_cdn(self, request):
        url = urllib.parse.urlsplit(request.path)
        query, asked = dict(urllib.parse.parse_qsl(url.query)), request.headers.get("range")
        if query["key"] != str(self.signing_key) or query.get("range", asked) != asked:
            return Answer(403, b"Auth failed: invalid range")
        return _ranged(self.commits[url.path[1:]][query["path"]], request)

    def cache(self, folder, commit, names, repository="models/org/name", has_tree=False):
        """As hf_hub_download leaves it, or with `has_tree` as snapshot_download does."""
        root, files = folder / repository.replace("/", "--"), self.commits[commit]
        written = {"refs/main": commit.encode()}
        if has_tree:
            entries = {name: {"size": len(data), "blob_id": ""} for name, data in files.items()}
            tree = {"format_version": 1, "files": entries}
            written[f"trees/{commit}.json"] = json.dumps(tree).encode()
        for name in names:
            blob = f"blobs/{hashlib.sha256(files[name]).hexdigest()}"
            written[blob], link = files[name], root / "snapshots" / commit / name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to("../" * (2 + name.count("/")) + blob)
        for name, data in written.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(data)


@contextlib.contextmanager
def serving_hub():
    with serving(None) as origin, serving(None) as cdn:
        yield Hub(origin, cdn)
