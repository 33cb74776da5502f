"""Servers of our own on loopback: a proxy that misbehaves on request, and an imitation of Azure."""

import contextlib
import email.utils
import http.client
import http.server
import re
import socket
import struct
import threading
import urllib.parse
import zlib
from dataclasses import dataclass, field
from xml.sax.saxutils import escape


@dataclass
class Request:
    path: str
    headers: dict
    method: str = "GET"
    body: bytes = b""


@dataclass
class Answer:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    sent_bytes: int | None = None
    """Of the body; then it stalls, or else hangs up. -1: not even the headers."""
    stalls: bool = False
    resets: bool = False
    is_chunked: bool = False


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(length := int(headers.get("content-length", 0)))
        if len(body) < length:
            raise ConnectionError
        self.server.requests.append(Request(self.path, headers, self.command))
        answer = self.server.answer(Request(self.path, headers, self.command, body))
        if answer.sent_bytes != -1:
            self.send(answer)
        if answer.stalls:
            self.server.is_over.wait()
        if answer.resets:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        self.close_connection = answer.sent_bytes is not None

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def send(self, answer):
        body, framing = answer.body, {"content-length": len(answer.body)}
        if answer.status in (204, 304):
            body, framing = b"", {}
        elif self.command == "HEAD":
            body, framing = b"", framing | answer.headers
        elif answer.is_chunked:
            body = (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
            framing = {"transfer-encoding": "chunked"}
        self.send_response_only(answer.status)
        for name, value in (answer.headers | framing).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: answer.sent_bytes])


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


@contextlib.contextmanager
def serving(answer):
    """Yields a server with `url`, `requests` without their bodies, and `answer`, which may be
    replaced."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.requests, server.is_over = answer, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.is_over.set()
            server.shutdown()


def forward(upstream, request):
    """What a real server on loopback answers. The Host header stays, since S3 signs it."""
    with contextlib.closing(http.client.HTTPConnection(upstream.removeprefix("http://"))) as line:
        path = re.sub("^http://[^/]*", "", request.path)
        line.request(request.method, path, request.body or None, request.headers)
        response = line.getresponse()
        headers = {name.lower(): value for name, value in response.getheaders()}
        for name in ("connection", "transfer-encoding"):
            headers.pop(name, None)
        if request.method != "HEAD":
            headers.pop("content-length", None)
        return Answer(response.status, response.read(), headers)


class Azure:
    """Blob storage as its REST reference describes it, over a folder of containers."""

    PAGE = 2

    def __init__(self, root, signature):
        self.root, self.signature = root, signature

    def __call__(self, request):
        url = urllib.parse.urlsplit(request.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        path = self.root / urllib.parse.unquote(url.path).lstrip("/")
        if query.get("sig") != self.signature or "x-ms-version" not in request.headers:
            detail = f"<Error><Message>Signature {query.get('sig')} did not match</Message></Error>"
            return Answer(403, detail.encode(), {"x-ms-error-code": "AuthenticationFailed"})
        if query.get("comp") == "list" and query.get("restype") == "container":
            return Answer(200, self.page(path, query).encode())
        if not path.is_file():
            return Answer(404, headers={"x-ms-error-code": "BlobNotFound"})
        data, headers = path.read_bytes(), {"etag": f'"0x{path.stat().st_mtime_ns:X}"'}
        # It has no ranges that count from the end.
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", ""))):
            return Answer(200, data, headers)
        start, stop = int(asked[1]), min(int(asked[2]) + 1, len(data))
        if start >= len(data):
            return Answer(416)
        headers["content-range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return Answer(206, data[start:stop], headers)

    def page(self, container, query):
        prefix, first = query.get("prefix", ""), int(query.get("marker", "2!0").removeprefix("2!"))
        members = sorted((container / prefix).glob("*"))
        entries = "".join(
            f"<BlobPrefix><Name>{escape(prefix + each.name)}/</Name></BlobPrefix>"
            if each.is_dir()
            else f"<Blob><Name>{escape(prefix + each.name)}</Name><Properties /></Blob>"
            for each in members[first : first + self.PAGE]
        )
        is_last = first + self.PAGE >= len(members)
        marker = "<NextMarker />" if is_last else f"<NextMarker>2!{first + self.PAGE}</NextMarker>"
        return (
            f'\ufeff<?xml version="1.0"?><EnumerationResults><Prefix>{escape(prefix)}</Prefix>'
            f"<Delimiter>/</Delimiter><Blobs>{entries}</Blobs>{marker}</EnumerationResults>"
        )


class Files:
    """A web server with some of: a tag of the content, one of the time as nginx makes it, a date,
    and ranges."""

    def __init__(self, root, *features):
        self.root, self.features, self.statuses = root, features, []

    def __call__(self, request):
        answer = self.answer(self.root / request.path.lstrip("/"), request.headers)
        self.statuses.append(answer.status)
        return answer

    def answer(self, path, asked):
        if not path.is_file():
            return Answer(404)
        data, seconds, headers = path.read_bytes(), int(path.stat().st_mtime), {}
        if "hash" in self.features:
            headers["etag"] = f'"{zlib.crc32(data)}-{zlib.adler32(data)}"'
        if "nginx" in self.features:
            headers["etag"] = f'"{seconds:x}-{len(data):x}"'
        if "date" in self.features:
            headers["last-modified"] = email.utils.formatdate(seconds, usegmt=True)
        if asked.get("if-none-match", "none") == headers.get("etag"):
            return Answer(304, headers=headers)
        if "ranges" not in self.features or "range" not in asked:
            return Answer(200, data, headers)
        first, last = re.fullmatch(r"bytes=(\d*)-(\d+)", asked["range"]).groups()
        start, stop = (int(first), int(last) + 1) if first else (len(data) - int(last), len(data))
        part = data[start:stop]
        headers["content-range"] = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        return Answer(206, part, headers) if part else Answer(416)
