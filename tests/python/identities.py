"""One server on loopback that imitates the clouds' identity services, and a bucket."""

import datetime
import json
import os
import re
import socket
import time
import urllib.parse

import numpy
import safetensors.numpy
from stand_in_servers import Answer

import tensorduct

FILE = safetensors.numpy.save({"t": numpy.arange(1 << 18, dtype="u4")})


def only_loopback(lookup):
    """For socket.getaddrinfo. The libraries catch every Exception, but not this."""

    def guarded(host, *arguments, **options):
        if host != "127.0.0.1":
            raise SystemExit(f"a library tried to reach {host}")
        return lookup(host, *arguments, **options)

    return guarded


def guard_this_process():
    socket.getaddrinfo = only_loopback(socket.getaddrinfo)


def read(checkpoint):
    assert (tensorduct.load(checkpoint, framework="numpy")["t"] == numpy.arange(1 << 18)).all()


def load(url, options=None):
    read(tensorduct.open(url, storage_options=options))


def _json(status=200, **members):
    return Answer(status, json.dumps(members).encode(), {"content-type": "application/json"})


class Cloud:
    """It issues credentials named ID1, ID2 and so on. The bucket takes all but the `revoked`."""

    def __init__(self):
        self.seconds, self.revoked, self.is_broken, self.has_identity = 3600, set(), False, True
        self.issued = []  # the request for each
        self.asked = []  # every path but the bucket's
        self.seen = []  # whose each request to the bucket was
        self.keys = None  # to issue, if they must be real

    def issue(self, request):
        self.issued.append(request)
        return f"ID{len(self.issued)}"

    def aws_keys(self, request, token_name="SessionToken"):
        name = self.issue(request)
        key, secret, token = self.keys or (name, "secret", f"token-of-{name}")
        expiry = datetime.datetime.fromtimestamp(time.time() + self.seconds, datetime.timezone.utc)
        keys = {"AccessKeyId": key, "SecretAccessKey": secret, token_name: token}
        return keys | {"Expiration": expiry.isoformat()}

    def bucket(self, request):
        self.last = request
        said = f"{request.headers.get('authorization', '')} {request.path}"
        found = re.search(r"(?:Credential=|Bearer |sig=)([^/& ]+)", said)
        self.seen.append(who := found and found[1])
        if who in self.revoked:
            return Answer(403, b"<Error><Code>ExpiredToken</Code></Error>")
        first, last = map(int, re.findall(r"\d+", request.headers["range"]))
        body = FILE[first : last + 1]
        place = f"bytes {first}-{first + len(body) - 1}/{len(FILE)}"
        return Answer(206, body, {"etag": '"hash"', "content-range": place})

    def sts(self, request):
        action = urllib.parse.parse_qs(request.body.decode())["Action"][0]
        keys = "".join(f"<{name}>{text}</{name}>" for name, text in self.aws_keys(request).items())
        result = f"<{action}Result><Credentials>{keys}</Credentials></{action}Result>"
        return Answer(200, f"<{action}Response>{result}</{action}Response>".encode())

    def sso(self, request):
        keys = {name[0].lower() + name[1:]: text for name, text in self.aws_keys(request).items()}
        return _json(roleCredentials=keys | {"expiration": int(time.time() + self.seconds) * 1000})

    def oauth(self, request):
        return _json(
            access_token=self.issue(request),
            token_type="Bearer",
            expires_in=self.seconds,
            expires_on=int(time.time() + self.seconds),
            resource="https://storage.azure.com",
        )

    def __call__(self, request):
        path = request.path.partition("?")[0]
        if ".safetensors" in request.path:
            return self.bucket(request)
        self.asked.append(path)
        if "google" in request.headers.get("metadata-flavor", "").lower():
            answer = self.google_metadata(request, path)
            answer.headers["metadata-flavor"] = "Google"
            return answer
        if path.endswith("openid-configuration"):
            base = f"https://{request.headers['host']}/adfs"
            return _json(issuer=base, authorization_endpoint=base, token_endpoint=f"{base}/token")
        if self.is_broken:
            return _json(400, error="invalid_grant", error_description="the door is shut")
        if path == "/latest/api/token":
            return Answer(200, b"session")
        if path.endswith("/security-credentials/"):
            return Answer(200, b"role") if self.has_identity else Answer(404)
        if path.endswith(("/security-credentials/role", "/container")):
            return _json(Code="Success", **self.aws_keys(request, "Token"))
        if path == "/federation/credentials":
            return self.sso(request)
        if path == "/":
            return self.sts(request)
        return self.oauth(request) if self.has_identity else _json(400, error="invalid_request")

    def google_metadata(self, request, path):
        if path == "/" or path.endswith("project-id"):
            return Answer(200, b"ours", {"content-type": "application/text"})
        if not self.has_identity or "service-accounts" not in path:
            return Answer(404)
        if path.endswith("/token"):
            return self.oauth(request)
        return _json(email="a@ours.iam.gserviceaccount.com", scopes=[])


def use(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, os.fspath(value))
