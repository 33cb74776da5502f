"""URLs, against real nginx and MinIO, and an imitation of Azure."""

import json
import os
import pickle
import shutil
import warnings

import numpy
import pytest
import servers
import torch
import zarr
from samples import (
    contents_of,
    described,
    driver_environment,
    program,
    run,
    run_python,
    write_gguf,
    write_random,
)
from stand_in_servers import Answer, Azure, forward, serving
from zarr_samples import (
    BYTES,
    ZSTD,
    assert_same,
    make_group,
    sharded,
    values,
    write,
    write_without_separator,
)

import tensorduct

pytestmark = pytest.mark.usefixtures("no_cloud_settings")
ODD = "größe #1 +&=%41?"
MODELS = [
    "one.safetensors",
    "set",
    "set/",
    "set/model.safetensors",
    "set/model.safetensors.index.json",
    "t.pt",
    "m-00001-of-00002.gguf",
    "a.npy",
    "a.npz",
]
STORES = ["v3.zarr", "v2.zarr/", "v3.zarr/sharded", "v2.zarr/a", "plain"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A container, or a bucket, called "data"."""
    data = tmp_path_factory.mktemp("served") / "data"
    data.mkdir()
    layout = {"w": ("BF16", [900, 4000]), "b": ("F32", [7]), "none": ("U8", [0])}
    write_random(data / "one.safetensors", layout, misalignment=3)
    tensorduct.convert(data / "one.safetensors", data / "set", max_shard_size="1M")
    torch.save({"t": torch.rand(300, 500).T, "u": torch.arange(9)}, data / "t.pt")
    arrays = {"a": values((300, 500)), "b": values(7)}
    write_gguf(data / "m.gguf", arrays, split_max_tensors=1)
    numpy.save(data / "a.npy", arrays["a"].T)
    numpy.savez_compressed(data / "a.npz", **arrays)
    make_group(data / "v3.zarr", title="t")
    make_group(data / "v3.zarr" / ODD)
    write(data / "v3.zarr" / ODD / "x", values((5, 4)), (2, 2), [BYTES, ZSTD])
    inner = [sharded((20, 50), [sharded((10, 25), [BYTES, ZSTD], "start")])]
    write(data / "v3.zarr/sharded", values((70, 150)), (40, 100), inner)
    (data / "v3.zarr/sharded/c/1/1").unlink()
    group = zarr.open_group(data / "v2.zarr", mode="w", zarr_format=2, attributes={"k": 1})
    group.create_array("a", data=values((9, 9)), chunks=(4, 4), attributes={"units": "K"})
    group.create_group("g").create_array("b", data=values(3), compressors=None)
    shutil.copytree(data / "v2.zarr", data / "unconsolidated2")
    shutil.copytree(data / "v3.zarr", data / "unconsolidated3")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        zarr.consolidate_metadata(data / "v2.zarr")
        zarr.consolidate_metadata(data / "v3.zarr")
    tensorduct.save({"large": values((5, 1 << 20))}, data / "plain", format="zarr")
    return data.parent


@pytest.fixture(scope="module")
def log(root):
    return root / "access.log"


@pytest.fixture(scope="module")
def web(root, log, need_server):
    need_server("nginx")
    directives = f'location /rangeless/ {{ alias "{root}/"; max_ranges 0; }}'
    with servers.nginx(root, directives, log) as url:
        yield url


@pytest.fixture(scope="module")
def minio(root, tmp_path_factory, need_server):
    need_server("minio")
    with servers.minio(tmp_path_factory.mktemp("minio"), "eu-north-1") as url:
        client = servers.s3_client(url, "eu-north-1")
        for bucket in ("data", "public"):
            client.create_bucket(Bucket=bucket)
            for each in (root / "data").iterdir():
                servers.upload(client, each, bucket, each.name)
        everyone = {
            "Effect": "Allow",
            "Principal": "*",
            "Action": ["s3:GetObject", "s3:ListBucket"],
        }
        everyone["Resource"] = ["arn:aws:s3:::public", "arn:aws:s3:::public/*"]
        policy = json.dumps({"Version": "2012-10-17", "Statement": [everyone]})
        client.put_bucket_policy(Bucket="public", Policy=policy)
        yield url


@pytest.fixture
def signed(minio):
    return {"key": servers.KEY, "secret": servers.SECRET, "client_kwargs": {"endpoint_url": minio}}


@pytest.fixture
def azure(root):
    with serving(Azure(root, "good+/=")) as server:
        server.options = {"endpoint_url": server.url, "credential": "sv=2021&sig=good%2B%2F%3D"}
        yield server


def assert_like_local(url, root, name, options=None, device=None):
    local, remote = (
        tensorduct.open(f"{root}/data/{name}"),
        tensorduct.open(url, storage_options=options),
    )
    assert (remote.metadata, remote.groups) == (local.metadata, local.groups)
    assert described(tensorduct.load(remote, device)) == described(tensorduct.load(local))
    for key, tensor in remote.items():
        index = (slice(1, None, 3),) * len(tensor.shape)
        assert described({key: tensor.read(index, device)}) == described({key: local[key][index]})
        assert tensor.attributes == local[key].attributes


@pytest.mark.parametrize("name", MODELS + STORES)
@pytest.mark.parametrize("place", ["data", "rangeless/data"])
def test_every_format_through_nginx(web, root, place, name, device):
    assert_like_local(f"{web}/{place}/{name}", root, name, device=device)


@pytest.mark.parametrize(
    "name", [*MODELS, *STORES, "unconsolidated2", "unconsolidated3", f"v3.zarr/{ODD}"]
)
def test_every_format_from_s3_google_and_azure(root, minio, signed, azure, name):
    assert_like_local(f"s3://data/{name}", root, name, signed)
    assert_like_local(f"gs://public/{name}", root, name, {"endpoint_url": minio, "token": "anon"})
    if "?" not in name:
        assert_like_local(f"az://data/{name}", root, name, azure.options)


@pytest.mark.parametrize("version", [2, 3])
def test_stale_consolidated_metadata_can_be_passed_over(root, azure, version):
    group = zarr.open_group(root / f"data/grown{version}", zarr_format=version)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        zarr.consolidate_metadata(group.store)
    group.create_array("late", data=values(3))
    for consolidated, names in [(None, []), (False, ["late"])]:
        options = azure.options | {"consolidated": consolidated}
        assert list(tensorduct.open(f"az://data/grown{version}/", storage_options=options)) == names


def test_the_other_forms_of_azure(root, azure):
    name, options = "unconsolidated3", azure.options | {"account_name": "us"}
    assert_like_local(f"abfs://data@us.dfs.core.windows.net/{name}", root, name, options)
    assert_like_local(f"abfs://data/{name}?{options.pop('credential')}", root, name, options)


def test_the_report_the_program_and_conversions(web, root, tmp_path):
    url = f"{web}/data/one.safetensors?token=hidden"
    assert json.loads(program("load", url, "--device=cpu", "--json").stdout)["routes"] == {
        "remote": 7_200_028
    }
    assert program("verify", url).stdout.startswith(f"{web}/data/one.safetensors: ok".encode())
    tensorduct.load(f"{web}/data/v2.zarr", route="uncached")
    assert set(tensorduct.last_report().routes) == {"remote"}
    for name in ("set", "v3.zarr"):
        tensorduct.convert(f"{web}/data/{name}", tmp_path / "a.zarr", compress=True)
        assert described(tensorduct.load(tmp_path / "a.zarr")) == described(
            tensorduct.load(root / "data" / name)
        )
    with pytest.raises(tensorduct.UnsupportedError, match="only reads URLs"):
        tensorduct.load(tmp_path / "a.zarr", route="remote")
    assert described(tensorduct.safetensors.load_file(url)) == described(tensorduct.load(url))


def requests_of(log, web, action):
    """Connection, status, bytes and path of each."""
    for step in (lambda: log.write_text(""), action, lambda: None):
        servers.DIRECT.open(f"{web}/ready")  # nginx has one thread, so it has logged the rest
        step()
    return [line.split() for line in log.read_text().splitlines()]


def test_only_what_is_needed_is_asked_for_on_kept_connections(web, log):
    stored = tensorduct.open(f"{web}/data/plain", storage_options={"immutable": True})["large"]
    first = requests_of(log, web, lambda: stored[3, 100:200])
    assert [int(row[2]) for row in first] == [10 * 16 + 4, 400]  # the index, and the values
    later = requests_of(log, web, lambda: [stored[1, start] for start in range(20)])
    assert len(later) == 20
    assert len({row[0] for row in later}) <= 2  # nginx closes one after 1,000 requests
    assert len(requests_of(log, web, lambda: tensorduct.open(f"{web}/data/v3.zarr"))) == 1


@pytest.mark.parametrize(("name", "separator"), [("nested.zarr", "/"), ("flat.zarr", ".")])
def test_an_old_store_is_searched_both_ways_until_a_chunk_is_found(web, root, log, name, separator):
    held = write_without_separator(root / name, values((6, 4)), separator, unwritten_rows=2)
    stored = tensorduct.open(f"{web}/{name}")[""]
    assert_same(stored[...], held)
    assert len(requests_of(log, web, lambda: stored[:2, :2])) == 2  # the chunk, and the metadata


def test_a_server_that_ignores_ranges_sends_the_file_once(web, log, configure):
    configure(block_bytes=128 << 10, queue_depth=2)
    sent = requests_of(log, web, lambda: tensorduct.load(f"{web}/rangeless/data/one.safetensors"))
    assert len(sent) <= 4  # the head, a try by each thread, and the whole


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_long_requests_go_through_one_slot(web, root, log, configure, device, dtype):
    layout = {f"t{number}": ("BF16", [37 * number, 501]) for number in range(24)}
    paths = [root / f"{name}.safetensors" for name in ("first", "second")]
    write_random(paths[0], layout, misalignment=1)
    write_random(paths[1], {"u": ("F32", [999, 1001])}, seed=1)
    servers.back_date(root)
    configure(block_bytes=128 << 10, queue_depth=1)
    checkpoint = tensorduct.open([f"{web}/{each.name}" for each in paths])
    for more in ({"names": list(checkpoint)[1::3]}, {"slices": lambda _: numpy.s_[:, 9:400]}, {}):
        expected = described(tensorduct.load(paths, dtype=dtype, **more))
        assert described(tensorduct.load(checkpoint, device, dtype=dtype, **more)) == expected
    sent = requests_of(log, web, lambda: tensorduct.load(checkpoint, device))
    assert max(int(row[2]) for row in sent) == 8 * (128 << 10)
    assert sum(int(row[2]) for row in sent) == tensorduct.last_report().bytes


def test_a_gpu_gets_the_right_bytes(web, root):
    code = """
import sys, driver_arrays, tensorduct
from tensorduct._loading.checkpoint import catalog_of
from tensorduct._loading.options import LoadOptions
tensorduct.configure(block_bytes=128 << 10, queue_depth=2)
for name in ("one.safetensors", "v3.zarr/sharded"):
    checkpoint = tensorduct.open(f"{sys.argv[1]}/data/{name}")
    expected = tensorduct.load(f"{sys.argv[2]}/data/{name}", framework="numpy")
    key = max(expected, key=lambda each: expected[each].nbytes)
    array = driver_arrays.Array(expected[key].nbytes)
    request = key, array.address, array.nbytes, True, 0, b"", checkpoint[key].dtype, None, array
    catalog_of(checkpoint).start([request], LoadOptions(), None).wait()
    print(array.read() == expected[key].tobytes())
"""
    assert run_python(code, web, root, **driver_environment("double")).stdout == "True\nTrue\n"


def test_a_large_chunk_comes_in_parallel_parts(web, root, log):
    noise = numpy.random.default_rng(0).integers(256, size=20_000_001, dtype="u1")
    write(root / "large", noise, noise.shape, [BYTES, ZSTD])
    stored = tensorduct.open(f"{web}/large/", storage_options={"immutable": True})[""]
    assert len(requests_of(log, web, lambda: assert_same(stored[...], noise))) == 3


def test_what_is_missing_or_cannot_be_listed(web, signed):
    for url, options in [
        (f"{web}/data/nothing", None),
        (f"{web}/nothing.zarr", None),
        ("s3://data/nothing", signed),
        ("s3://data/nothing/", signed),
        ("s3://nobucket/x", signed),
    ]:
        with pytest.raises(FileNotFoundError, match=f"^{url}: not found"):
            tensorduct.open(url, storage_options=options)
    with pytest.raises(tensorduct.UnsupportedError, match="no consolidated metadata"):
        tensorduct.open(f"{web}/data/unconsolidated2")
    with pytest.raises(tensorduct.UnsupportedError, match=r"^ftp://127.0.0.1/a: a URL must start"):
        tensorduct.open("ftp://me:secret@127.0.0.1/a")


def test_listings_are_read_page_after_page(minio, signed):
    client = servers.s3_client(minio, "eu-north-1")
    for number in range(1001):
        client.put_object(Bucket="data", Key=f"long/{number:04}.txt")
    client.put_object(Bucket="data", Key="long/")
    client.copy_object(Bucket="data", Key="long/z&z.safetensors", CopySource="data/one.safetensors")
    assert list(tensorduct.open("s3://data/long", storage_options=signed)) == ["w", "b", "none"]


def test_credentials_come_from_variables_and_profiles(minio, root, tmp_path, monkeypatch):
    url, name = "s3://data/t.pt", "t.pt"
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio)
    assert_like_local("s3://public/t.pt", root, name)
    with pytest.raises(PermissionError, match=f"^{url}: access is refused: .* 403 AccessDenied"):
        tensorduct.open(url)

    (tmp_path / ".aws").mkdir()
    keys = f"aws_access_key_id = {servers.KEY}\r\nAWS_SECRET_ACCESS_KEY={servers.SECRET}\r\n"
    wrong = f"aws_access_key_id = {servers.KEY}\naws_secret_access_key = wrong\n"
    (tmp_path / ".aws/credentials").write_text(f"[default]\n{wrong}# a comment\n[ work ]\n{keys}")
    (tmp_path / ".aws/config").write_text(f"[profile other]\nregion = eu-north-1\n{keys}")
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(PermissionError, match=r"403 SignatureDoesNotMatch$"):
        tensorduct.open(url)
    assert_like_local("s3://public/t.pt", root, name, {"anon": True})
    assert_like_local(url, root, name, {"profile": "work"})
    with pytest.raises(ValueError, match="no profile 'play'"):
        tensorduct.open(url, storage_options={"profile": "play"})
    monkeypatch.setenv("AWS_PROFILE", "other")
    assert_like_local(url, root, name)

    monkeypatch.delenv("AWS_PROFILE")
    sts = servers.s3_client(minio, "eu-north-1", "sts")
    role = {"RoleArn": "arn:aws:iam::123456789012:role/any", "RoleSessionName": "tests"}
    temporary = sts.assume_role(**role)["Credentials"]
    monkeypatch.setenv("AWS_PROFILE", "default")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", temporary["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", temporary["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", temporary["SessionToken"])
    assert_like_local(url, root, name, {"requester_pays": True})
    program("verify", "s3://public/t.pt", env={"TENSORDUCT_STORAGE_OPTIONS": '{"anon": true}'})


def test_aws_files_are_read_as_botocore_reads_them(minio, root, tmp_path, monkeypatch):
    (tmp_path / ".aws").mkdir()
    keys = f"aws_access_key_id: {servers.KEY}\naws_secret_access_key: {servers.SECRET}\n"
    (tmp_path / ".aws/credentials").write_text(f"[work]\n{keys}")
    (tmp_path / ".aws/config").write_text(
        "[profile work]\ndynamodb =\n  region = nowhere\nservices = own\naws_session_token = old\n"
        "endpoint_url = http://127.0.0.1:1\n[services own]\nsqs =\n  endpoint_url = http://127.0.0.1:1\n"
        f"s3 =\n  endpoint_url = {minio}\n"
    )
    monkeypatch.setenv("AWS_DEFAULT_PROFILE", "work")
    assert_like_local("s3://data/t.pt", root, "t.pt")


def test_amazons_own_headers_are_signed(minio, root, signed):
    with serving(lambda request: forward(minio, request)) as proxy:
        headers = {"X-Amz-Expected-Bucket-Owner": " a  b", "x-amz-date-like": "1", "Other": "c"}
        options = signed | {"client_kwargs": {"endpoint_url": proxy.url}, "headers": headers}
        assert_like_local("s3://data/t.pt", root, "t.pt", options)
    sent = proxy.requests[-1].headers
    assert ";x-amz-date;x-amz-date-like;x-amz-expected-bucket-owner," in sent["authorization"]
    assert (sent["other"], sent["accept-encoding"]) == ("c", "identity")


def test_a_password_follows_a_redirect_within_its_host(web, root):
    def answer(request):
        if request.headers.get("authorization") != "Basic bWU6YUBi":
            return Answer(401)
        moved = Answer(302, headers={"location": f"{server.url}/data/t.pt"})
        return moved if request.path == "/old" else forward(web, request)

    with serving(answer) as server:
        assert_like_local(server.url.replace("//", "//me:a%40b@") + "/old", root, "t.pt")


def test_a_presigned_url_and_a_list_of_them(minio, root):
    client = servers.s3_client(minio, "eu-north-1")
    names = ["one.safetensors", "t.pt"]
    urls = [
        client.generate_presigned_url("get_object", {"Bucket": "data", "Key": key}) for key in names
    ]
    checkpoint = tensorduct.open(urls)
    assert checkpoint.path == f"{minio}/data/one.safetensors"
    assert "Signature" not in repr(checkpoint) + checkpoint["t"].file
    expected = tensorduct.load([root / "data" / name for name in names])
    assert contents_of(tensorduct.load(pickle.loads(pickle.dumps(checkpoint)))) == contents_of(
        expected
    )


def test_a_token_that_expires_in_mid_run_is_renewed_once(root, azure, configure):
    configure(block_bytes=128 << 10)
    blobs, renewals = azure.answer, []

    def expire_midway(request):
        if len(azure.requests) > 10:
            blobs.signature = "2"
        return blobs(request)

    def options():
        renewals.append(len(renewals) + 1)
        return azure.options | {"credential": f"?sig={renewals[-1]}"}

    azure.answer, blobs.signature = expire_midway, "1"
    found = tensorduct.load("az://data/one.safetensors", storage_options=options)
    assert contents_of(found) == contents_of(tensorduct.load(root / "data/one.safetensors"))
    assert renewals == [1, 2]


def test_a_token_that_cannot_be_renewed_is_an_error_without_the_token(azure):
    answers = [azure.options]
    checkpoint = tensorduct.open("az://data/v2.zarr", storage_options=answers.pop)
    azure.answer.signature = "another"
    with pytest.raises(PermissionError) as raised:
        tensorduct.load(checkpoint)
    assert str(raised.value).endswith(
        "access is refused: the server answers 403 AuthenticationFailed, and the credentials could "
        "not be renewed: IndexError: pop from empty list"
    )
    assert str(raised.value).startswith("az://data/v2.zarr/")


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"acount_name": "hidden"}, "'acount_name' is no storage option; there are key, "),
        ({"client_kwargs": {"verify": False}}, "checking them cannot be turned off"),
        ({"headers": {"a": "hidden\r\nb: c"}}, "'headers' must be"),
        ({"credential": "hidden+key=="}, "a SAS token; an account's key cannot be used"),
        ({"retries": -1}, "'retries' must be"),
        ({"key": "hidden"}, "needs its secret"),
        ({"credential": object()}, "cannot hold a object"),
    ],
)
def test_wrong_options(options, pattern):
    with pytest.raises(tensorduct.ArgumentError, match=pattern) as raised:
        tensorduct.open(
            "s3://data/a", storage_options=options | {"endpoint_url": "http://127.0.0.1:1"}
        )
    assert "hidden" not in str(raised.value)


def test_secrets_do_not_follow_a_redirect_to_another_host(web, root):
    with serving(lambda request: forward(web, request)) as mirror:

        def redirect(request):
            is_first = request.path.startswith("/old/")
            place = (
                request.path.replace("/old/", "/data/") if is_first else mirror.url + request.path
            )
            return Answer(302, b"moved", {"location": place})

        with serving(redirect) as hub:
            url = hub.url.replace("//", "//me:hidden@") + "/old/one.safetensors?sv=1&sig=hidden"
            assert_like_local(url, root, "one.safetensors", {"headers": {"X-Key": "hidden"}})
    assert len(hub.requests) == 2  # the mirror is remembered
    for request in hub.requests:
        assert (request.headers["x-key"], request.headers["authorization"]) == (
            "hidden",
            "Basic bWU6aGlkZGVu",
        )
    assert len(mirror.requests) > 4
    assert not [
        each for each in mirror.requests if "hidden" in str(each) or "authorization" in each.headers
    ]


def test_a_proxy_from_the_options_or_the_environment(web, root, monkeypatch):
    monkeypatch.delenv("no_proxy")
    with serving(lambda request: forward(web, request)) as proxy:
        assert_like_local(f"{web}/data/v2.zarr", root, "v2.zarr", {"proxy": proxy.url})
        count = len(proxy.requests)
        monkeypatch.setenv("http_proxy", proxy.url)
        assert_like_local(f"{web}/data/v2.zarr", root, "v2.zarr")
    assert 0 < count < len(proxy.requests)
    assert all(request.path.startswith(web) for request in proxy.requests)


def test_certificates_are_checked(root, tmp_path, need_server, monkeypatch):
    need_server("nginx")
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", servers.free_port()
    subject = ["-subj", "/CN=tests", "-addext", "subjectAltName=IP:127.0.0.1"]
    run(
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        *subject,
        "-keyout",
        key,
        "-out",
        certificate,
    )
    directives = f"""
        listen 127.0.0.1:{port} ssl; ssl_certificate {certificate}; ssl_certificate_key {key};
        location /down {{ return 302 http://127.0.0.1:$server_port/data/t.pt; }}"""
    url, trusting = f"https://127.0.0.1:{port}/data/set", {"ca_bundle": certificate}
    with servers.nginx(root, directives):
        assert_like_local(url, root, "set", trusting)
        for other_url, options in [(url, None), (url.replace("127.0.0.1", "localhost"), trusting)]:
            with pytest.raises(OSError, match="certificate is not trusted, or is for another name"):
                tensorduct.open(other_url, storage_options=options)
        with pytest.raises(OSError, match="from HTTPS to plain HTTP"):
            tensorduct.open(f"https://127.0.0.1:{port}/down", storage_options=trusting)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert_like_local(url, root, "set")


def test_a_forked_child_makes_its_own_connections(web):
    code = """
import os, sys, tensorduct
stored = tensorduct.open(sys.argv[1], framework="numpy")["large"]
expected = stored[...]
child = os.fork()
is_right = all((stored[at % 5, at:9999] == expected[at % 5, at:9999]).all() for at in range(50))
if not child:
    tensorduct.trim()
    os._exit(not is_right)
print(is_right, os.waitpid(child, 0)[1], (stored[...] == expected).all())
"""
    assert run_python(code, f"{web}/data/plain").stdout == "True 0 True\n"


def test_descriptors_stay_flat(web):
    def count():
        for name in ("rangeless/data/one.safetensors", "data/v3.zarr"):
            tensorduct.load(f"{web}/{name}")
        tensorduct.trim()
        return len(os.listdir("/proc/self/fd"))

    assert count() >= count()
