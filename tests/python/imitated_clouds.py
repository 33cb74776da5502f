"""Imitations, in memory, of Azure Blob Storage and of Google Cloud Storage's XML interface. Each is
an `answer` for `stand_in_servers.serving`."""

import base64
import email.utils
import hashlib
import itertools
import re
import secrets
import threading
import time
import urllib.parse
from dataclasses import dataclass, field
from datetime import UTC, datetime
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import google_crc32c
from stand_in_servers import Answer

SIGNATURE, TOKEN = "not-a-real-signature", "not-a-real-token"


class Refusal(Exception):
    """A status, and the service's code."""


def require(is_met, status, code):
    if not is_met:
        raise Refusal(status, code)


def xml(**members):
    return "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in members.items())


def document(root, content):
    text = f'<?xml version="1.0" encoding="utf-8"?><{root}>{content}</{root}>'
    return Answer(200, text.encode(), {"content-type": "application/xml"})


def md5_of(data):
    return base64.b64encode(hashlib.md5(data).digest()).decode()


def http_date(seconds):
    return email.utils.formatdate(seconds, usegmt=True)


def iso_date(seconds):
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f")[:-3] + "Z"


@dataclass
class Stored:
    data: bytes
    generation: int
    etag: str
    time: float = field(default_factory=time.time)
    blocks: dict = field(default_factory=dict)
    metadata: dict = field(default_factory=dict)


@dataclass
class Upload:
    key: str
    parts: dict = field(default_factory=dict)
    time: float = field(default_factory=time.time)
    metadata: dict = field(default_factory=dict)


def metadata_in(request):
    return {name: value for name, value in request.headers.items() if "-meta-" in name}


class _Cloud:
    """One bucket, whatever its name."""

    PAGE = 7

    def __init__(self):
        self.objects, self.uploads = {}, {}
        self.lock, self.generations = threading.Lock(), itertools.count(1 << 50)

    def __call__(self, request):
        url = urllib.parse.urlsplit(request.path)
        query = dict(urllib.parse.parse_qsl(url.query, keep_blank_values=True))
        key = urllib.parse.unquote(url.path[1:]).partition("/")[2]
        try:
            is_intact = request.headers.get("content-md5") in (None, md5_of(request.body))
            require(is_intact, 400, self.BAD_DIGEST)
            with self.lock:
                old, upload = self.objects.get(key), self.uploads.get(query.get("uploadId"))
                answer = self.answer(request, key, query)
                if (new := self.objects.get(key)) and new is not old:
                    new.metadata = upload.metadata if upload else metadata_in(request)
        except Refusal as refusal:
            status, code = refusal.args
            answer = document("Error", xml(Code=code, Message=code))
            answer.status, answer.headers["x-ms-error-code"] = status, code
        answer.headers["date"] = http_date(time.time())
        return answer

    def headers_of(self, stored):
        return {"etag": stored.etag, "last-modified": http_date(stored.time)} | stored.metadata

    def read(self, key, headers):
        require(stored := self.objects.get(key), 404, self.MISSING)
        require(headers.get("if-match") in (None, "*", stored.etag), 412, self.UNMET)
        data, about = stored.data, self.headers_of(stored)
        if headers.get("if-none-match") == stored.etag:
            return Answer(304, headers=about)
        asked = re.fullmatch(self.RANGE, headers.get("x-ms-range", headers.get("range", "")))
        if not asked:
            return Answer(200, data, about)
        first, last = asked.groups()
        start = int(first) if first else max(len(data) - int(last), 0)
        require(
            part := data[start : int(last) + 1 if first and last else None], 416, "InvalidRange"
        )
        about["content-range"] = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        return Answer(206, part, about)

    def page(self, query, after):
        """Its names, each with its object or with None for a folder, and what the next follows."""
        prefix, delimiter, members = query.get("prefix", ""), query.get("delimiter"), {}
        for key, stored in self.objects.items():
            if key.startswith(prefix):
                end = key.find(delimiter, len(prefix)) + 1 if delimiter else 0
                members[key[:end] or key] = None if end else stored
        names = sorted(name for name in members if name > after)
        last = names[self.PAGE - 1] if len(names) > self.PAGE else ""
        return [(name, members[name]) for name in names[: self.PAGE]], last


class Azure(_Cloud):
    """Block blobs. `uploads` has each blob's uncommitted blocks, which all its writers share."""

    MISSING, UNMET, BAD_DIGEST = "BlobNotFound", "ConditionNotMet", "Md5Mismatch"
    RANGE = r"bytes=(\d+)-(\d*)"

    def answer(self, request, key, query):
        headers, kind = request.headers, (request.method, query.get("comp"))
        require(query.get("sig") == SIGNATURE, 403, "AuthenticationFailed")
        if kind == ("GET", "list"):
            return self.listing(query)
        if kind in (("GET", None), ("HEAD", None)):
            return self.read(key, headers)
        if kind == ("PUT", "block"):
            return self.put_block(key, query["blockid"], request.body)
        if kind == ("DELETE", None):
            require(key in self.objects, 404, self.MISSING)
            self.check(key, headers)
            del self.objects[key]
            self.uploads.pop(key, None)
            return Answer(202)
        self.check(key, headers)
        if kind == ("PUT", "blocklist"):
            blocks = [(each.text, self.block(key, each)) for each in ElementTree.XML(request.body)]
            require(len(blocks) <= 50_000, 400, "BlockListTooLong")
            return self.commit(key, b"".join(data for _, data in blocks), dict(blocks))
        require(kind == ("PUT", None), 400, "UnsupportedQueryParameter")
        require(headers.get("x-ms-blob-type") == "BlockBlob", 400, "MissingRequiredHeader")
        return self.commit(key, request.body, {})

    def headers_of(self, stored):
        return super().headers_of(stored) | {"x-ms-blob-type": "BlockBlob"}

    def check(self, key, headers):
        old = self.objects.get(key)
        require(not (old and headers.get("if-none-match") == "*"), 409, "BlobAlreadyExists")
        if "if-match" in headers:
            require(
                old and headers["if-match"].strip('"') in ("*", old.etag[1:-1]), 412, self.UNMET
            )

    def put_block(self, key, name, data):
        require(data, 400, "InvalidHeaderValue")
        require(0 < len(base64.b64decode(name)) <= 64, 400, "InvalidQueryParameterValue")
        blocks = self.uploads.setdefault(key, Upload(key)).parts
        require(len(name) == len(next(iter(blocks), name)), 400, "InvalidBlobOrBlock")
        blocks[name] = data
        return Answer(201)

    def block(self, key, element):
        old = self.objects[key].blocks if key in self.objects else {}
        new = self.uploads.get(key, Upload(key)).parts
        among = {"Committed": old, "Uncommitted": new, "Latest": old | new}[element.tag]
        require(element.text in among, 400, "InvalidBlockList")
        return among[element.text]

    def commit(self, key, data, blocks):
        generation = next(self.generations)
        self.objects[key] = Stored(data, generation, f'"0x{generation:X}"', blocks=blocks)
        self.uploads.pop(key, None)
        return Answer(201, headers=self.headers_of(self.objects[key]))

    def listing(self, query):
        members, last = self.page(query, bytes.fromhex(query.get("marker", "")).decode())
        entries = ""
        for name, stored in members:
            if stored:
                about = {"Last-Modified": http_date(stored.time), "Etag": stored.etag.strip('"')}
                about |= {"Content-Length": len(stored.data), "Content-Type": "text/plain"}
                properties = f"<Properties>{xml(**about, BlobType='BlockBlob')}</Properties>"
                entries += f"<Blob>{xml(Name=name)}{properties}</Blob>"
            else:
                entries += f"<BlobPrefix>{xml(Name=name)}</BlobPrefix>"
        marker = xml(NextMarker=last.encode().hex()) if last else "<NextMarker />"
        prefix = xml(Prefix=query.get("prefix", ""))
        return document("EnumerationResults", f"{prefix}<Blobs>{entries}</Blobs>{marker}")


class Google(_Cloud):
    """A write's only condition is its generation, and a multipart upload takes none."""

    MISSING, UNMET, BAD_DIGEST = "NoSuchKey", "PreconditionFailed", "BadDigest"
    RANGE = r"bytes=(\d*)-(\d*)"

    def answer(self, request, key, query):
        headers, method = request.headers, request.method
        require(headers.get("authorization") == f"Bearer {TOKEN}", 401, "AuthenticationRequired")
        if not key:
            require(method == "GET", 405, "MethodNotAllowed")
            return self.list_uploads(query) if "uploads" in query else self.listing(query)
        if method in ("GET", "HEAD") and "uploadId" not in query:
            return self.read(key, headers)
        require(not {"if-match", "if-none-match"} & headers.keys(), 400, "NotImplemented")
        crc = base64.b64encode(google_crc32c.value(request.body).to_bytes(4, "big")).decode()
        hashes = set(filter(None, re.split(", ?", headers.get("x-goog-hash", ""))))
        require(hashes <= {f"crc32c={crc}", f"md5={md5_of(request.body)}"}, 400, "BadDigest")
        condition = headers.get("x-goog-if-generation-match")
        if {"uploads", "uploadId"} & query.keys():
            require(condition is None, 400, "NotImplemented")
            return self.multipart(request, key, query)
        old = self.objects.get(key)
        require(old or method != "DELETE", 404, self.MISSING)
        require(condition in (None, str(old.generation if old else 0)), 412, self.UNMET)
        if method == "DELETE":
            del self.objects[key]
            return Answer(204)
        require(method == "PUT", 405, "MethodNotAllowed")
        if "compose" not in query:
            return self.commit(key, request.body)
        names = [each.text for each in ElementTree.XML(request.body).iter("Name")]
        require(0 < len(names) <= 32, 400, "InvalidArgument")
        require(self.objects.keys() >= set(names), 404, self.MISSING)
        return self.commit(key, b"".join(self.objects[name].data for name in names))

    def headers_of(self, stored):
        return super().headers_of(stored) | {"x-goog-generation": stored.generation}

    @staticmethod
    def etag_of(data):
        return f'"{hashlib.md5(data).hexdigest()}"'

    def commit(self, key, data):
        self.objects[key] = Stored(data, next(self.generations), self.etag_of(data))
        return Answer(200, headers=self.headers_of(self.objects[key]))

    def multipart(self, request, key, query):
        if "uploads" in query:
            self.uploads[name := secrets.token_urlsafe()] = Upload(
                key, metadata=metadata_in(request)
            )
            return document("InitiateMultipartUploadResult", xml(Key=key, UploadId=name))
        upload = self.uploads.get(query["uploadId"])
        require(upload and upload.key == key, 404, "NoSuchUpload")
        if request.method == "PUT":
            require(1 <= int(query["partNumber"]) <= 10_000, 400, "InvalidArgument")
            upload.parts[int(query["partNumber"])] = request.body
            return Answer(200, headers={"etag": self.etag_of(request.body)})
        require(request.method != "GET", 501, "NotImplemented")
        answer = Answer(204)
        if request.method == "POST":
            answer = self.complete(upload, ElementTree.XML(request.body))
        del self.uploads[query["uploadId"]]
        return answer

    def complete(self, upload, parts):
        numbers = [int(part.findtext("{*}PartNumber")) for part in parts]
        require(numbers and numbers == sorted(set(numbers)), 400, "InvalidPartOrder")
        require(upload.parts.keys() >= set(numbers), 400, "InvalidPart")
        data = [upload.parts[number] for number in numbers]
        tags = [part.findtext("{*}ETag").strip('"') for part in parts]
        require(tags == [self.etag_of(each).strip('"') for each in data], 400, "InvalidPart")
        require(all(len(each) >= 5 << 20 for each in data[:-1]), 400, "EntityTooSmall")
        about = self.commit(upload.key, b"".join(data)).headers
        answer = document("CompleteMultipartUploadResult", xml(Key=upload.key, ETag=about["etag"]))
        answer.headers |= about
        return answer

    def list_uploads(self, query):
        entries = "".join(
            f"<Upload>{xml(Key=each.key, UploadId=name, Initiated=iso_date(each.time))}</Upload>"
            for name, each in self.uploads.items()
            if each.key.startswith(query.get("prefix", ""))
        )
        return document("ListMultipartUploadsResult", xml(IsTruncated="false") + entries)

    def listing(self, query):
        members, last = self.page(
            query, bytes.fromhex(query.get("continuation-token", "")).decode()
        )
        entries = xml(Prefix=query.get("prefix", ""), IsTruncated="true" if last else "false")
        entries += xml(NextContinuationToken=last.encode().hex()) if last else ""
        for name, each in sorted(members, key=lambda member: not member[1]):
            if each:
                about = xml(Key=name, Generation=each.generation, LastModified=iso_date(each.time))
                entries += f"<Contents>{about}{xml(ETag=each.etag, Size=len(each.data))}</Contents>"
            else:
                entries += f"<CommonPrefixes>{xml(Prefix=name)}</CommonPrefixes>"
        return document("ListBucketResult", entries)
