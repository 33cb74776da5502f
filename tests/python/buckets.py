"""What the fixture `bucket` gives: an empty folder on a server, with an independent client."""

import contextlib
import copy
import email.utils
import functools
import secrets
from pathlib import Path

import pytest
import servers
from stand_in_servers import forward, serving

NAME = "data"
PROGRAMS = {"minio": "minio", "seaweedfs": "weed"}
KINDS = ["minio", pytest.param("seaweedfs", marks=pytest.mark.clouds), "azure", "google"]


def on(*kinds):
    """Runs a test on these servers by default, and on the others in `make test-clouds`."""
    marked = [
        pytest.param(kind, marks=[] if kind in kinds else [pytest.mark.clouds])
        for kind in (*PROGRAMS, "azure", "google")
    ]
    return pytest.mark.parametrize("bucket", marked, indirect=True)


def only(*kinds):
    chosen = [each for each in KINDS if getattr(each, "values", [each])[0] in kinds]
    return pytest.mark.parametrize("bucket", chosen, indirect=True)


@contextlib.contextmanager
def running(kind, folder):
    """Yields the server's URL, and the imitation if it is one."""
    if kind in PROGRAMS:
        with getattr(servers, kind)(folder) as url:
            client = servers.s3_client(url)
            client.create_bucket(Bucket=NAME)
            client.put_object(Bucket=NAME, Key="ready", Body=b"1")
            yield url, None
    else:
        import imitated_clouds

        imitation = getattr(imitated_clouds, kind.title())()
        with serving(imitation) as server:
            yield server.url, imitation


class Bucket:
    """`url` has no slash at its end. Names are relative to it."""

    def __init__(self, kind, endpoint, imitation):
        self.kind, self.endpoint, self.imitation = kind, endpoint, imitation
        self.prefix = f"test-{secrets.token_hex(4)}"
        scheme = {"azure": "az", "google": "gs"}.get(kind, "s3")
        self.url = f"{scheme}://{NAME}/{self.prefix}"

    @property
    def options(self):
        if not self.imitation:
            return {"endpoint_url": self.endpoint, "key": servers.KEY, "secret": servers.SECRET}
        from imitated_clouds import SIGNATURE, TOKEN

        if self.kind == "azure":
            return {"endpoint_url": self.endpoint, "sas_token": f"sv=2021-08-06&sig={SIGNATURE}"}
        return {"endpoint_url": self.endpoint, "token": TOKEN}

    @functools.cached_property
    def client(self):
        """obstore. It is given its credentials, so it asks no metadata address for any."""
        from obstore import store

        options = self.options
        common = {"prefix": self.prefix, "client_options": {"allow_http": True}}
        if self.kind == "google":
            token = {"token": options["token"], "expires_at": None}
            return store.GCSStore(
                NAME, base_url=self.endpoint, credential_provider=lambda: token, **common
            )
        common["endpoint"] = self.endpoint
        if self.kind == "azure":
            sas = options["sas_token"]
            return store.AzureStore(NAME, account_name="tests", sas_key=sas, **common)
        keys = {"access_key_id": servers.KEY, "secret_access_key": servers.SECRET}
        return store.S3Store(NAME, region="us-east-1", **keys, **common)

    def names(self):
        return sorted(each["path"] for each in self.client.list().collect())

    def get(self, name):
        return bytes(self.client.get(name).bytes())

    def put(self, name, data):
        self.client.put(name, data, use_multipart=False)

    def remove(self, name):
        if self.imitation:  # obstore would send a batch, which is not imitated
            del self.imitation.objects[f"{self.prefix}/{name}"]
        else:
            self.client.delete(name)

    def clear(self):
        for name in self.names():
            self.remove(name)

    def upload(self, folder):
        for path in filter(Path.is_file, folder.rglob("*")):
            self.put(str(path.relative_to(folder)), path.read_bytes())

    def download(self, folder):
        for name in self.names():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self.get(name))
        return folder

    def unfinished(self):
        """The names of multipart uploads, or of blobs with uncommitted blocks."""
        if self.imitation:
            keys = [each.key for each in list(self.imitation.uploads.values())]
        else:  # MinIO takes a prefix for a whole key
            listed = servers.s3_client(self.endpoint).list_multipart_uploads(Bucket=NAME)
            keys = [each["Key"] for each in listed.get("Uploads", [])]
        start = f"{self.prefix}/"
        return sorted(key.removeprefix(start) for key in keys if key.startswith(start))

    @contextlib.contextmanager
    def relay(self, answer=lambda request, send: send(), seconds_later=0):
        """Yields this bucket behind a proxy, with the proxy's `requests`.

        `answer(request, send)` returns an `Answer`; `send()` gets the server's. With
        `seconds_later`, the server's clock seems that far ahead, so its objects seem older."""

        def send(request):
            sent = self.imitation(request) if self.imitation else forward(self.endpoint, request)
            if seconds_later:
                now = email.utils.parsedate_to_datetime(sent.headers["date"]).timestamp()
                sent.headers["date"] = email.utils.formatdate(now + seconds_later, usegmt=True)
            return sent

        self.client  # noqa: B018 (the copy's client does not go through the proxy)
        with serving(lambda request: answer(request, lambda: send(request))) as proxy:
            relayed = copy.copy(self)
            relayed.endpoint, relayed.requests = proxy.url, proxy.requests
            yield relayed
