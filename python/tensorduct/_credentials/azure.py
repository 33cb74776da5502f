"""Azure's credentials, by azure-identity and azure-storage-blob. The options are those of adlfs."""

import datetime
import inspect
import os
import re
import time
from collections.abc import Sequence
from typing import Any

from .._errors import ArgumentError
from .source import Found, Options, Source, has_authorization, settings

_NAME = "Azure's identity"
_SCOPE = "https://storage.azure.com/.default"
_SAS_SECONDS = 3600
_HOSTS = ".core.windows.net", ".core.chinacloudapi.cn", ".core.usgovcloudapi.net"
_URL = re.compile(
    r"(?:az|abfss?)://[^/?#@]*(?:@(?P<named>[^/?#]*))?"
    r"|https://(?P<web>[^/?#@]*\.blob\.core\.windows\.net)(?=[/?#]|$)",
    re.IGNORECASE,
)
_PRINCIPAL = "tenant_id", "client_id", "client_secret"
# A variable that asks for one member of DefaultAzureCredential's chain.
_MEMBERS = {
    "AZURE_CLIENT_SECRET": "EnvironmentCredential",
    "AZURE_CLIENT_CERTIFICATE_PATH": "EnvironmentCredential",
    "AZURE_FEDERATED_TOKEN_FILE": "WorkloadIdentityCredential",
    "IDENTITY_ENDPOINT": "ManagedIdentityCredential",
    "MSI_ENDPOINT": "ManagedIdentityCredential",
}


def serves(url: str) -> bool:
    return bool(_URL.match(url))


def _is_sas(query: str) -> bool:
    return bool(re.search(r"(^|[?&])sig=", query))


def _variable(name: str) -> str | None:
    return os.environ.get(f"AZURE_STORAGE_{name.upper()}") or None


def _account_of(host: str | None) -> str | None:
    return host and host.partition(".")[0].lower()


def _from_key(account: str, key: str) -> Found:
    from azure.storage.blob import generate_account_sas

    expires = time.time() + _SAS_SECONDS
    expiry = datetime.datetime.fromtimestamp(expires, datetime.timezone.utc)
    # For containers and objects: read, write, delete, list, add and create.
    return Found({"sas_token": generate_account_sas(account, key, "co", "rwdlac", expiry)}, expires)


def _key_source(options: Options, account: str | None, key: str) -> Source:
    if not account:
        raise ArgumentError("an Azure account key needs the storage option 'account_name'")
    options.setdefault("account_name", account)  # so that no other account gets the signature
    name = str(_account_of(account))
    return Source("Azure's account key", "azure", lambda _: _from_key(name, key), (name, key))


def _from_connection_string(text: str) -> Found:
    from azure.storage.blob import BlobServiceClient

    with BlobServiceClient.from_connection_string(text) as client:
        endpoint, _, sas = client.url.partition("?")
        account, key = client.account_name, getattr(client.credential, "account_key", None)
    found = _from_key(str(account), key) if key else Found({"sas_token": sas})
    found.options.update(account_name=account, endpoint_url=endpoint)
    return found


def _connection_source(text: str) -> Source:
    name = "Azure's connection string"
    return Source(name, "azure", lambda _: _from_connection_string(text), (text,))


def _from_credential(credential: Any) -> Found:
    token = credential.get_token(_SCOPE)
    return Found({"bearer_token": token.token}, token.expires_on)


def _from_principal(tenant: Any, client: Any, secret: Any) -> Found:
    from azure.identity import ClientSecretCredential

    with ClientSecretCredential(tenant, client, secret) as credential:
        return _from_credential(credential)


def _principal_source(given: Options) -> Source:
    values = [given.get(name) or _variable(name) for name in _PRINCIPAL]
    key = *map(repr, values), settings(("AZURE_",), [])
    return Source("Azure's service principal", "azure", lambda _: _from_principal(*values), key)


class _Nobody:
    """The chain's last member. The chain raises one and the same error when no member applies and
    when one fails, and with this it raises only when one fails."""

    def get_token(self, *_: object, **__: object) -> Any:
        from azure.core.credentials import AccessToken

        return AccessToken("", 0)


def _from_chain() -> Found:
    from azure.identity import ChainedTokenCredential, DefaultAzureCredential

    variable = next(filter(os.environ.get, _MEMBERS), None)
    with DefaultAzureCredential() as default:
        members = list(default.credentials)
        if variable and not os.environ.get("AZURE_TOKEN_CREDENTIALS"):
            members = [each for each in members if type(each).__name__ == _MEMBERS[variable]]
            if not members:
                raise LookupError(f"{variable} needs AZURE_TENANT_ID and AZURE_CLIENT_ID")
        chain = ChainedTokenCredential(*members, *([] if variable else [_Nobody()]))
        found = _from_credential(chain)
    found.kind = type(getattr(chain, "_successful_credential", chain)).__name__
    return found if found.options["bearer_token"] else Found()


def _credential_source(options: Options, credential: Any, account: str | None) -> Source | None:
    if isinstance(credential, str):
        if not _is_sas(credential):
            return _key_source(options, account, credential)
        options["sas_token"] = credential
        return None
    if isinstance(credential, dict) and "account_key" in credential:
        return _key_source(
            options, credential.get("account_name", account), credential["account_key"]
        )
    if hasattr(credential, "named_key"):
        return _key_source(options, *credential.named_key)
    if hasattr(credential, "signature"):
        return Source(_NAME, "azure", lambda _: Found({"sas_token": credential.signature}))
    if not hasattr(credential, "get_token") or inspect.iscoroutinefunction(credential.get_token):
        raise ArgumentError(
            "the storage option 'credential' must be a SAS token, an account key, or a credential "
            "of azure.identity, and not of azure.identity.aio"
        )
    return Source(_NAME, "azure", lambda _: _from_credential(credential))


def _environment_source(options: Options, url: str, host: str | None) -> Source | None:
    """`host` is the account that the URL or the options name, perhaps with its domain."""
    own = _variable("account_name") or _variable("account")
    is_own = not host or not own or _account_of(host) == _account_of(own)
    if is_own and _variable("sas_token") and "?" not in url:
        return None  # C adds it
    if connection := _variable("connection_string"):
        named = re.search(r"AccountName=([^;]*)|BlobEndpoint=\w+://(\w+)\.blob\.", connection, re.I)
        if not host or not named or _account_of(host) == _account_of(named[1] or named[2]):
            return _connection_source(connection)
    if is_own and (key := _variable("account_key")):
        return _key_source(options, host or own, key)
    if _variable("client_id") or _variable("client_secret"):
        return _principal_source({})
    if (_variable("anon") or "false").lower() not in ("false", "0", "f"):
        return None
    files = [f"{os.environ.get('AZURE_CONFIG_DIR', '~/.azure')}/azureProfile.json"]
    variables = settings(("AZURE_", "IDENTITY_", "IMDS_", "MSI_"), files)
    return Source(_NAME, "azure", lambda _: _from_chain(), variables, True)


def prepare(options: Options, urls: Sequence[str]) -> Source | None:
    """Takes out of `options` what only Python understands."""
    names = "connection_string", "credential", "account_key", "account_host", *_PRINCIPAL
    given = {name: options.pop(name) for name in names if name in options}
    if "account_host" in given:
        options.setdefault("endpoint_url", f"https://{given['account_host']}")
    url = next((each for each in urls if not _is_sas(each.partition("?")[2])), urls[0])
    match = _URL.match(url)
    in_url = match and (match["named"] or match["web"])
    own = _account_of(str(options.get("account_name", "")))
    if "_from_environment" in options and in_url and own and own != _account_of(in_url):
        given = {name: given[name] for name in given.keys() & _PRINCIPAL}
        del options["account_name"]  # it and its secrets were meant for other URLs
        options.pop("sas_token", None)
    host = in_url or options.get("account_name")
    if not isinstance(host, str | None):
        return None  # C reports it
    account = host or _variable("account_name") or _variable("account")
    if "connection_string" in given:
        return _connection_source(given["connection_string"])
    if "credential" in given:
        return _credential_source(options, given["credential"], account)
    if "account_key" in given:
        return _key_source(options, account, given["account_key"])
    if "sas_token" in options or "bearer_token" in options:
        return None
    if given.keys() & _PRINCIPAL:
        return _principal_source(given)
    is_foreign = in_url and "." in in_url and not in_url.lower().endswith(_HOSTS)
    is_settled = options.get("anon") or has_authorization(options) or _is_sas(url.partition("?")[2])
    return None if is_foreign or is_settled else _environment_source(options, url, host)
