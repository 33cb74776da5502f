"""Finding and renewing credentials, against imitations of the identity services and on MinIO."""

import datetime
import hashlib
import json
import multiprocessing
import shlex
import socket
import ssl
import sys
import threading
import time
import urllib.parse

import identities
import pytest
import safetensors.numpy
import servers
import stand_in_servers
from identities import load, read, use
from samples import program, run, run_python
from stand_in_servers import serving

import tensorduct
from tensorduct._credentials import source

S3, GS, AZ = (f"{scheme}://data/m.safetensors" for scheme in ("s3", "gs", "az"))
ROLE = "arn:aws:iam::123456789012:role/reader"
clouds = pytest.mark.clouds


@pytest.fixture
def cloud(no_cloud_settings, monkeypatch, tmp_path):
    monkeypatch.setattr(socket, "getaddrinfo", identities.only_loopback(socket.getaddrinfo))
    monkeypatch.setattr(source, "_cache", {})
    (tmp_path / ".aws").mkdir()
    with serving(cloud := identities.Cloud()) as server:
        cloud.url, cloud.options = server.url, {"endpoint_url": server.url}
        use(monkeypatch, AWS_ENDPOINT_URL=server.url, AWS_DEFAULT_REGION="us-east-1")
        yield cloud


def keys(name):
    return f"aws_access_key_id = {name}\naws_secret_access_key = s\n"


def process(name, **more):
    text = json.dumps({"Version": 1, "AccessKeyId": name, "SecretAccessKey": "s"} | more)
    return f"credential_process = printf %s {shlex.quote(text)}\n"


def write(home, config="", credentials=""):
    (home / ".aws/config").write_text(config)
    (home / ".aws/credentials").write_text(credentials)


@pytest.fixture
def no_libraries(monkeypatch):
    """What is left is C alone."""
    for name in "botocore", "google", "azure":
        for each in [name, *(each for each in sys.modules if each.startswith(f"{name}."))]:
            monkeypatch.setitem(sys.modules, each, None)


ENVIRONMENT_KEY = {"AWS_ACCESS_KEY_ID": "E", "AWS_SECRET_ACCESS_KEY": "s"}
TWO_PROFILES = f"[profile a]\n{keys('A')}[profile b]\n{keys('B')}"


@pytest.mark.parametrize(
    ("config", "credentials", "variables", "profile"),
    [
        (f'[profile "my team"]\n{keys("A")}', "", {"AWS_PROFILE": "my team"}, None),
        (TWO_PROFILES, "", {"AWS_PROFILE": "a", "AWS_DEFAULT_PROFILE": "b"}, None),
        (TWO_PROFILES, "", {"AWS_PROFILE": "a", **ENVIRONMENT_KEY}, None),
        (TWO_PROFILES, "", ENVIRONMENT_KEY, "b"),
        ("", "", {**ENVIRONMENT_KEY, "AWS_SECURITY_TOKEN": "1", "AWS_SESSION_TOKEN": "2"}, None),
        (f"[default]\n{keys('A')}aws_security_token = 1\n", "", {}, None),
        (f"[default]\n{keys('A')}" + process("P", SessionToken='a "b'), "", {}, None),
        (f"[default]\n{process('P')}", f"[default]\n{keys('C')}", {}, None),
        (f"[default]\n{process('P')}", f"[default]\n{process('Q')}", {}, None),
        (f"[a]\n{keys('A')}[profile a]\n{keys('B')}", f"[profile a]\n{keys('C')}", {}, "a"),
        (f"[default]\nrole_arn = {ROLE}\n", "", ENVIRONMENT_KEY, None),
    ],
)
def test_c_chooses_the_key_that_botocore_chooses(
    cloud, tmp_path, monkeypatch, request, config, credentials, variables, profile
):
    import botocore.session

    write(tmp_path, config, credentials)
    use(monkeypatch, **variables)
    theirs = botocore.session.Session(profile=profile).get_credentials()
    request.getfixturevalue("no_libraries")
    load(S3, {"profile": profile})
    assert set(cloud.seen) == {theirs.access_key}
    assert cloud.last.headers.get("x-amz-security-token") == theirs.token


@pytest.mark.parametrize(
    ("url", "config", "variable", "pattern"),
    [
        (S3, f"role_arn = {ROLE}\n{keys('A')}", "", r"profile's role .*tensorduct\[s3\]"),
        (S3, f"sso_role_name = r\n{keys('A')}", "", "single sign-on .*export-credentials"),
        (S3, keys("A"), "AWS_WEB_IDENTITY_TOKEN_FILE", "web identity"),
        (S3, "", "AWS_CONTAINER_CREDENTIALS_FULL_URI", "container's AWS role"),
        (S3, "credential_process = sh -c 'echo log in >&2; exit 1'", "", "failed: log in$"),
        (S3, "credential_process = no-such-command", "", "cannot start no-such-command"),
        (S3, "credential_process = echo hidden", "", "must print JSON"),
        (S3, process("hidden", Version=2), "", "must print JSON"),
        (S3, process("hidden", Expiration="soon"), "", "must print JSON"),
        (S3, "credential_process = yes", "", "prints more than 1 MiB"),
        (GS, "", "GOOGLE_APPLICATION_CREDENTIALS", r"tensorduct\[gcs\].*print-access-token"),
        (AZ, "", "AZURE_FEDERATED_TOKEN_FILE", r"TOKEN_FILE can .*tensorduct\[azure\]"),
    ],
)
def test_an_identity_that_c_cannot_use_is_an_error(
    cloud, no_libraries, tmp_path, monkeypatch, url, config, variable, pattern
):
    write(tmp_path, f"[default]\n{config}\n")
    use(monkeypatch, **{variable or "UNUSED": "hidden"})
    with pytest.raises(tensorduct.AccessError, match=pattern) as raised:
        load(url, cloud.options)
    assert "hidden" not in str(raised.value)
    load(url, cloud.options | {"anon": True})
    assert set(cloud.seen) == {None}


def test_the_program_runs_a_credential_process_and_refuses_an_account_key(cloud, tmp_path):
    write(tmp_path, f"[default]\n{process('P')}")
    common = json.dumps({"account_key": "hidden"})
    program("verify", S3, env={"TENSORDUCT_STORAGE_OPTIONS": common})
    assert set(cloud.seen) == {"P"}
    common = json.dumps({"account_key": "hidden"} | cloud.options)
    said = program("verify", AZ, status=1, env={"TENSORDUCT_STORAGE_OPTIONS": common}).stderr
    assert b"'account_key' can be used only from Python" in said


def test_a_missing_library_is_named(cloud, no_libraries):
    for url in S3, GS, AZ:
        load(url, cloud.options)
    assert set(cloud.seen) == {None}
    with pytest.raises(tensorduct.UnsupportedError, match=r"install 'tensorduct\[gcs\]'"):
        load(GS, cloud.options | {"token": "google_default"})
    with pytest.raises(tensorduct.UnsupportedError, match=r"install 'tensorduct\[azure\]'"):
        load(AZ, cloud.options | {"account_name": "a", "account_key": "a2V5"})


def test_no_library_is_imported_without_need(cloud):
    code = """if True:
        import sys, identities
        identities.load(f"{sys.argv[1]}/m.safetensors")
        for url in sys.argv[2:]:
            identities.load(url, {"endpoint_url": sys.argv[1], "anon": True})
        identities.load(sys.argv[2])
        assert not {"botocore", "google.auth", "azure.core"} & sys.modules.keys()"""
    run_python(code, cloud.url, S3, GS, AZ, **ENVIRONMENT_KEY)


def read_until(checkpoint, is_done):
    deadline = time.monotonic() + 60
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(0.05)
        read(checkpoint)


def test_credentials_are_renewed_before_they_expire_and_a_failure_is_survived(cloud):
    calls = []

    def options():
        calls.append(None)
        if len(calls) == 2:
            raise ConnectionError("for a moment")
        expires = datetime.datetime.now() + datetime.timedelta(seconds=2 * len(calls) ** 8)
        return cloud.options | {"token": f"T{len(calls)}", "expires": expires}

    checkpoint = tensorduct.open(GS, storage_options=options)
    read_until(checkpoint, lambda: cloud.seen[-1] == "T3")
    read(checkpoint)
    assert (len(calls), set(cloud.seen)) == (3, {"T1", "T3"})


def test_c_runs_a_credential_process_again_before_its_expiry(cloud, no_libraries, tmp_path):
    zone = datetime.timezone(datetime.timedelta(hours=5, minutes=30))
    expiry = datetime.datetime.now(zone) + datetime.timedelta(seconds=2)
    write(tmp_path, f"[default]\n{process('P', Expiration=expiry.isoformat())}")
    checkpoint = tensorduct.open(S3)
    write(tmp_path, f"[default]\n{process('Q')}")
    read_until(checkpoint, lambda: cloud.seen[-1] == "Q")
    write(tmp_path)
    cloud.revoked.add("Q")
    with pytest.raises(PermissionError, match=r"be renewed: they are no longer found$"):
        read(checkpoint)
    assert None not in cloud.seen


def set_up_aws(kind, cloud, home, monkeypatch):
    """Returns what the request for credentials must hold."""
    if kind == "web identity":
        (home / "token").write_text("from-the-cluster")
        use(monkeypatch, AWS_WEB_IDENTITY_TOKEN_FILE=home / "token", AWS_ROLE_ARN=ROLE)
        return "WebIdentityToken=from-the-cluster"
    if kind == "container":
        use(monkeypatch, AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{cloud.url}/container")
        return "/container"
    if kind == "instance":
        use(monkeypatch, AWS_EC2_METADATA_SERVICE_ENDPOINT=cloud.url)
        use(monkeypatch, AWS_EC2_METADATA_DISABLED="false")
        return "/security-credentials/role"
    if kind == "role":
        write(home, f"[default]\nrole_arn = {ROLE}\nsource_profile = a\n{TWO_PROFILES}")
        return "Credential=A/"
    start = "https://portal.invalid/start"
    account = "sso_region = us-east-1\nsso_account_id = 1\nsso_role_name = r\n"
    write(home, f"[default]\nsso_start_url = {start}\n{account}")
    (folder := home / ".aws/sso/cache").mkdir(parents=True)
    monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(folder))
    login = {"accessToken": "from-the-login", "expiresAt": "2100-01-01T00:00:00Z"}
    (folder / f"{hashlib.sha1(start.encode()).hexdigest()}.json").write_text(json.dumps(login))
    return "from-the-login"


def check_life(cloud, url, options, proof):
    """It is found once, renewed after a refusal, and never given up for anonymous requests."""
    checkpoint = tensorduct.open(url, storage_options=options)
    read(checkpoint)
    load(url, options)
    first = f"ID{len(cloud.issued)}"
    assert set(cloud.seen) == {first}
    assert proof in urllib.parse.unquote(repr(cloud.issued[-1]))
    cloud.revoked.add(first)
    cloud.is_broken = True
    with pytest.raises(PermissionError, match=r"ExpiredToken, .* be renewed: .* cannot be used: "):
        read(checkpoint)
    cloud.is_broken = False
    read(checkpoint)
    assert set(cloud.seen) == {first, f"ID{len(cloud.issued)}"}


@pytest.mark.parametrize("kind", ["web identity", "container", "instance", "role", "sso"])
def test_an_aws_identity(cloud, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    check_life(cloud, S3, None, set_up_aws(kind, cloud, tmp_path, monkeypatch))
    assert cloud.last.headers["x-amz-security-token"] == "token-of-ID2"


@clouds
def test_an_aws_identity_is_renewed_before_it_expires(cloud, tmp_path, monkeypatch):
    set_up_aws("container", cloud, tmp_path, monkeypatch)
    cloud.seconds = 3
    checkpoint = tensorduct.open(S3)
    cloud.seconds, first = 3600, cloud.seen[-1]
    read_until(checkpoint, lambda: cloud.seen[-1] != first)


def test_an_aws_identity_that_fails_is_an_error_with_its_cause(cloud, tmp_path, monkeypatch):
    set_up_aws("web identity", cloud, tmp_path, monkeypatch)
    write(tmp_path, f"[default]\n{keys('A')}")
    (tmp_path / "token").unlink()
    with pytest.raises(tensorduct.AccessError, match=f"^{S3}: AWS's identity cannot be") as raised:
        load(S3)
    assert isinstance(raised.value.__cause__, FileNotFoundError)
    assert not cloud.seen


def test_the_search_is_not_repeated_for_public_data(cloud, tmp_path, monkeypatch):
    set_up_aws("instance", cloud, tmp_path, monkeypatch)
    cloud.has_identity = False
    load(S3)
    asked = len(cloud.asked)
    load(S3)
    assert (len(cloud.asked), set(cloud.seen)) == (asked, {None})
    cloud.revoked.add(None)
    for _ in range(3):
        with pytest.raises(PermissionError):
            load(S3)
    assert len(cloud.asked) == 2 * asked


def test_a_found_key_is_not_paired_with_googles_token(cloud, tmp_path, monkeypatch):
    write(tmp_path, f"[default]\n{keys('A')}")
    use(monkeypatch, TENSORDUCT_STORAGE_OPTIONS='{"token": "for-google"}')
    load(S3)
    assert (cloud.seen[-1], cloud.last.headers.get("x-amz-security-token")) == ("A", None)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_renews_by_itself(cloud, tmp_path, monkeypatch, method):
    set_up_aws("container", cloud, tmp_path, monkeypatch)
    checkpoint = tensorduct.open(S3)
    cloud.revoked.add("ID1")
    worker = multiprocessing.get_context(method).Process(target=read, args=[checkpoint])
    with source._lock:  # as if another thread were renewing
        worker.start()
    worker.join()
    assert (worker.exitcode, cloud.seen[-1]) == (0, "ID2")


@pytest.mark.parametrize("bucket", ["minio"], indirect=True)
def test_minio_accepts_a_role_and_a_containers_keys(cloud, bucket, tmp_path, monkeypatch):
    bucket.put("m.safetensors", identities.FILE)
    url = f"{bucket.url}/m.safetensors"
    use(monkeypatch, AWS_ENDPOINT_URL=bucket.endpoint)
    with pytest.raises(PermissionError):
        load(url)
    base = f"aws_access_key_id = {servers.KEY}\naws_secret_access_key = {servers.SECRET}\n"
    write(tmp_path, f"[profile r]\nrole_arn = {ROLE}\nsource_profile = a\n[profile a]\n{base}")
    load(url, {"profile": "r"})
    sts = servers.s3_client(bucket.endpoint, service="sts")
    made = sts.assume_role(RoleArn=ROLE, RoleSessionName="tests")["Credentials"]
    cloud.keys = made["AccessKeyId"], made["SecretAccessKey"], made["SessionToken"]
    set_up_aws("container", cloud, tmp_path, monkeypatch)
    load(url)


@pytest.mark.parametrize("bucket", ["minio"], indirect=True)
def test_a_save_finds_an_identity_and_takes_s3fs_parameters(cloud, bucket, tmp_path, monkeypatch):
    base = f"aws_access_key_id = {servers.KEY}\naws_secret_access_key = {servers.SECRET}\n"
    write(tmp_path, f"[default]\nrole_arn = {ROLE}\nsource_profile = a\n[profile a]\n{base}")
    use(monkeypatch, AWS_ENDPOINT_URL=bucket.endpoint)
    url, tensors = f"{bucket.url}/m.safetensors", safetensors.numpy.load(identities.FILE)
    options = {"s3_additional_kwargs": {"StorageClass": "REDUCED_REDUNDANCY", "Tagging": "a=b"}}
    tensorduct.save(tensors, url, storage_options=options | {"headers": {"x-amz-meta-c": "d"}})
    load(url, options)
    client, place = servers.s3_client(bucket.endpoint), {"Bucket": "data", "Key": url[10:]}
    stored = client.head_object(**place)
    assert (stored["StorageClass"], stored["Metadata"]["c"]) == ("REDUCED_REDUNDANCY", "d")
    assert client.get_object_tagging(**place)["TagSet"] == [{"Key": "a", "Value": "b"}]
    with pytest.raises(tensorduct.ArgumentError, match="give any other in 'headers'"):
        load(url, {"s3_additional_kwargs": {"SSECustomerKey": "hidden"}})


@clouds
@pytest.mark.parametrize("bucket", ["azure", "google"], indirect=True)
def test_every_request_of_a_save_carries_the_found_token(
    cloud, bucket, authority, service_account, monkeypatch
):
    from imitated_clouds import SIGNATURE, TOKEN

    def answer(request, send):
        cloud.seen.append(request.headers["authorization"])
        if bucket.kind == "azure":  # the imitations know one credential each
            request.path += f"{'&' if '?' in request.path else '?'}sig={SIGNATURE}"
        else:
            request.headers["authorization"] = f"Bearer {TOKEN}"
        return send()

    use(monkeypatch, GOOGLE_APPLICATION_CREDENTIALS=service_account)
    with bucket.relay(answer) as relayed:
        options, url = {"endpoint_url": relayed.endpoint}, f"{bucket.url}/m.safetensors"
        tensorduct.save(safetensors.numpy.load(identities.FILE), url, storage_options=options)
        load(url, options)
    assert set(cloud.seen) == {"Bearer ID1"}


def test_the_options_of_s3fs(cloud, monkeypatch):
    import boto3
    import botocore

    use(monkeypatch, **ENVIRONMENT_KEY)
    config = {"retries": {"max_attempts": 2, "mode": "standard"}, "max_pool_connections": 9}
    config |= {"signature_version": "s3v4", "connect_timeout": 5, "read_timeout": 60, "proxies": {}}
    tuning = {"default_block_size": 1, "use_ssl": False, "version_aware": False}
    for options, key in [
        ({"username": "U", "password": "s", "config_kwargs": config, **tuning}, "U"),
        ({"config_kwargs": {"signature_version": botocore.UNSIGNED}}, None),
        ({"session": boto3.Session("S", "s", region_name="eu-north-1")}, "S"),
    ]:
        load(S3, options)
        assert cloud.seen[-1] == key
    assert "/eu-north-1/" in cloud.last.headers["authorization"]
    with pytest.raises(tensorduct.ArgumentError, match="'version_aware' must be false"):
        load(S3, {"version_aware": True})


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """The paths of a certificate for 127.0.0.1 and of its key."""
    folder = tmp_path_factory.mktemp("certificate")
    paths = folder / "certificate", folder / "key"
    subject = "-subj", "/CN=tests", "-addext", "subjectAltName=IP:127.0.0.1"
    request = "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject
    run(*request, "-out", paths[0], "-keyout", paths[1])
    return paths


@pytest.fixture
def service_account(cloud, certificate, tmp_path):
    key = {"type": "service_account", "client_email": "a@ours.iam.gserviceaccount.com"}
    key |= {"private_key": certificate[1].read_text(), "project_id": "ours"}
    (path := tmp_path / "key.json").write_text(
        json.dumps(key | {"token_uri": f"{cloud.url}/token"})
    )
    return path


@clouds
@pytest.mark.parametrize("form", ["variable", "google_default", "path", "text", "mapping"])
def test_a_google_service_account(cloud, service_account, monkeypatch, form):
    tokens = {"path": service_account, "text": str(service_account), "variable": None}
    tokens["mapping"] = json.loads(service_account.read_text())
    if form in ("variable", "google_default"):
        use(monkeypatch, GOOGLE_APPLICATION_CREDENTIALS=service_account)
    options = cloud.options | {"token": tokens.get(form, form), "requester_pays": True}
    check_life(cloud, GS, options, "jwt-bearer")
    assert cloud.last.headers["x-goog-user-project"] == "ours"


@clouds
def test_the_other_options_of_gcsfs(cloud, service_account, monkeypatch):
    from google.oauth2.service_account import Credentials

    use(monkeypatch, STORAGE_EMULATOR_HOST=cloud.url.removeprefix("http://"))
    made = Credentials.from_service_account_file(service_account, scopes=["any"])
    check_life(cloud, GS, {"token": made}, "jwt-bearer")
    load(GS)
    assert cloud.seen[-1] is None
    with pytest.raises(PermissionError, match="DefaultCredentialsError"):
        load(GS, {"token": "google_default"})
    use(monkeypatch, GOOGLE_APPLICATION_CREDENTIALS="no-such-file")
    with pytest.raises(PermissionError, match="no-such-file"):
        load(GS)
    load(GS, {"token": "anon", "access": "read_only", "consistency": "md5", "project": "p"})
    assert cloud.seen[-1] is None


@clouds
@pytest.mark.parametrize(("token", "who"), [("", "ID1"), ("cloud", "ID1"), ("", None)])
def test_googles_metadata_server(cloud, token, who):
    """In a new process, since google-auth reads these variables when it is imported."""
    cloud.has_identity, host = bool(who), cloud.url.removeprefix("http://")
    code = """if True:
        import sys, identities
        identities.guard_this_process()
        for _ in range(2):
            identities.load(sys.argv[1], {"endpoint_url": sys.argv[2], "token": sys.argv[3]})"""
    variables = {"GCE_METADATA_HOST": host, "GCE_METADATA_IP": host, "NO_GCE_CHECK": "false"}
    assert run_python(code, GS, cloud.url, token, **variables).stderr == ""
    assert set(cloud.seen) == {who}
    assert cloud.asked.count("/") == (not token)


@pytest.fixture
def authority(cloud, certificate, monkeypatch):
    """Azure's libraries insist on TLS. For the tenant "adfs", they ask no other host about it."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate)
    with stand_in_servers._Server(("127.0.0.1", 0), stand_in_servers._Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.answer, server.requests = cloud, []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        use(monkeypatch, AZURE_AUTHORITY_HOST=f"https://127.0.0.1:{server.server_port}")
        use(monkeypatch, REQUESTS_CA_BUNDLE=certificate[0])
        use(monkeypatch, AZURE_POD_IDENTITY_AUTHORITY_HOST=cloud.url)
        use(monkeypatch, PATH="")  # so that no tool's login is found
        monkeypatch.delenv("AZURE_TOKEN_CREDENTIALS")
        yield
        server.shutdown()


@clouds
@pytest.mark.parametrize("kind", ["managed", "app service", "workload", "secret", "options"])
def test_an_azure_identity(cloud, authority, tmp_path, monkeypatch, kind):
    options, proof = cloud.options, "client_secret=hidden"
    if kind in ("workload", "secret"):
        use(monkeypatch, AZURE_TENANT_ID="adfs", AZURE_CLIENT_ID="client")
    if kind == "managed":
        proof = "/metadata/identity/oauth2/token"
    elif kind == "app service":
        use(monkeypatch, IDENTITY_ENDPOINT=f"{cloud.url}/app", IDENTITY_HEADER=(proof := "proof"))
    elif kind == "workload":
        (tmp_path / "token").write_text(proof := "from-the-cluster")
        use(monkeypatch, AZURE_FEDERATED_TOKEN_FILE=tmp_path / "token")
    elif kind == "secret":
        use(monkeypatch, AZURE_CLIENT_SECRET="hidden")
    else:
        options = options | {"tenant_id": "adfs", "client_id": "client", "client_secret": "hidden"}
    check_life(cloud, AZ, options, proof)
    assert cloud.last.headers["x-ms-date"].endswith(" GMT")


@clouds
def test_azure_is_anonymous_only_if_no_identity_is_set_up(cloud, authority, monkeypatch, caplog):
    cloud.has_identity = False
    load(AZ, cloud.options)
    asked = len(cloud.asked)
    load(AZ, cloud.options)
    assert (len(cloud.asked), set(cloud.seen), caplog.text) == (asked, {None}, "")
    cloud.has_identity = True
    for variable in "AZURE_FEDERATED_TOKEN_FILE", "AZURE_CLIENT_SECRET":  # each without its tenant
        use(monkeypatch, **{variable: "hidden"})
        with pytest.raises(PermissionError, match="Azure's identity cannot be used"):
            load(AZ, cloud.options)
    load(f"{AZ}?sig=own", cloud.options)
    load("abfs://data@a.elsewhere.invalid/m.safetensors", cloud.options)
    assert (set(cloud.seen), cloud.issued) == ({None, "own"}, [])


@clouds
def test_an_azure_account_key_becomes_a_signature(cloud, monkeypatch):
    from azure.core.credentials import AzureNamedKeyCredential, AzureSasCredential
    from azure.storage.blob import generate_account_sas

    def check(url, options):
        load(url, options)
        query = dict(urllib.parse.parse_qsl(cloud.last.path.partition("?")[2]))
        expected = generate_account_sas("ours", key, query["srt"], query["sp"], query["se"])
        assert query == dict(urllib.parse.parse_qsl(expected))
        assert key not in repr(cloud.last)

    key, named = "aGlkZGVu", cloud.options | {"account_name": "ours"}
    connection = f"AccountName=ours;AccountKey={key};BlobEndpoint={cloud.url}/ours"
    check(AZ, named | {"account_key": key})
    check(AZ, named | {"credential": key})
    check(AZ, cloud.options | {"credential": AzureNamedKeyCredential("ours", key)})
    check(AZ, {"connection_string": connection})
    assert cloud.last.path.startswith("/ours/data/m.safetensors?")
    load(AZ, {"connection_string": f"BlobEndpoint={cloud.url}/ours;SharedAccessSignature=sig=1"})
    load(AZ, cloud.options | {"credential": AzureSasCredential("sig=2")})
    assert list(dict.fromkeys(cloud.seen))[-2:] == ["1", "2"]
    for variable, value in ("ACCOUNT_KEY", key), ("CONNECTION_STRING", connection):
        use(
            monkeypatch,
            **{"AZURE_STORAGE_ACCOUNT_NAME": "ours", f"AZURE_STORAGE_{variable}": value},
        )
        check(AZ, cloud.options)
        load("az://data@theirs/m.safetensors", cloud.options)
        assert cloud.seen[-1] is None
