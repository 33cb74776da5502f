"""Real nginx, MinIO and SeaweedFS, started on loopback for one test module or benchmark."""

import contextlib
import getpass
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

BUILD = Path(os.environ.get("TENSORDUCT_TEST_BUILD", Path(__file__).parents[2] / "build"))
KEY, SECRET = "tensorduct-tests", "not-a-real-secret"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def find(name):
    return shutil.which(name, path=f"{BUILD}/servers/bin:{os.environ['PATH']}:/usr/sbin")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def _running(start, ready_path):
    """`start` takes a port. Another process may take that first, and then the server exits."""
    for _ in range(5):
        port = free_port()
        with start(port) as process:
            try:
                deadline = time.monotonic() + 60
                while process.poll() is None and not _answers(port, ready_path):
                    assert time.monotonic() < deadline, "the server does not start"
                    time.sleep(0.02)
                if process.poll() is None:
                    yield port
                    return
            finally:
                process.terminate()
    raise AssertionError(f"{process.args} exits with {process.returncode}")


def _answers(port, path):
    try:
        return DIRECT.open(f"http://127.0.0.1:{port}{path}", timeout=1).status == 200
    except OSError:
        return False


def back_date(root):
    """A file that is under 3 s old would be waited for."""
    earlier = time.time() - 10
    for path in Path(root).rglob("*"):
        if path.is_file() and path.stat().st_mtime > earlier:
            os.utime(path, (earlier, earlier))


@contextlib.contextmanager
def nginx(root, directives="", log=os.devnull):
    """Yields its URL. `directives` go into its one server block."""
    back_date(root)
    with tempfile.TemporaryDirectory() as home:
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"

        def start(port):
            Path(home, "nginx.conf").write_text(f"""
                daemon off; master_process off; pid {home}/pid; user {getpass.getuser()};
                events {{ worker_connections 900; }}
                http {{
                    {"".join(f"{kind}_temp_path {home};" for kind in kinds)}
                    log_format brief '$connection $status $body_bytes_sent $request_uri';
                    access_log {log} brief; log_not_found off; sendfile on;
                    server {{
                        listen 127.0.0.1:{port}; root "{root}";
                        location = /ready {{ access_log off; return 200; }}
                        {directives}
                    }}
                }}""")
            command = [find("nginx"), "-p", home, "-c", "nginx.conf", "-e", f"{home}/errors"]
            return subprocess.Popen(command, stderr=subprocess.DEVNULL)

        with _running(start, "/ready") as port:
            yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def minio(folder, region=""):
    """Yields its URL."""
    settings = {
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_SITE_REGION": region,
        "MINIO_API_REQUESTS_MAX": "1000",
        "HOME": str(folder),
    }

    def start(port):
        command = [
            find("minio"),
            "server",
            "--quiet",
            f"--address=127.0.0.1:{port}",
            folder / "data",
        ]
        return subprocess.Popen(
            command, env=settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )

    with _running(start, "/minio/health/cluster") as port:
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def seaweedfs(folder):
    """Yields the URL of its S3 gateway."""
    user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    user["actions"] = ["Admin", "Read", "Write", "List", "Tagging"]
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))

    def start(port):
        flags = {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false"}
        flags |= {"dir": folder, "master.volumeSizeLimitMB": 1000, "volume.max": 100}
        flags |= {"volume.preStopSeconds": 0, "s3.config": folder / "users.json"}
        for part in "master", "volume", "filer", "s3":
            flags |= {f"{part}.port": free_port(), f"{part}.port.grpc": free_port()}
        flags |= {"s3.port": port, "s3.port.iceberg": 0}
        command = [find("weed"), "server", "-s3", *(f"-{a}={b}" for a, b in flags.items())]
        silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(command, env={"HOME": str(folder)}, cwd=folder, **silent)
        process.terminate = process.kill  # it would take many seconds to end by itself
        return process

    with _running(start, "/healthz") as port:
        yield f"http://127.0.0.1:{port}"


def s3_client(url, region="us-east-1", service="s3"):
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    import boto3
    import botocore.config

    return boto3.client(
        service,
        endpoint_url=url,
        region_name=region,
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        config=botocore.config.Config(
            proxies={}, signature_version="s3v4" if service == "s3" else None
        ),
    )


def upload(client, path, bucket, key):
    """A file, or a folder with all in it."""
    for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
        name = key if file == path else f"{key}/{file.relative_to(path)}"
        with file.open("rb") as body:
            client.put_object(Bucket=bucket, Key=name, Body=body)
