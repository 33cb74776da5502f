"""Google Cloud Storage's credentials, by google-auth. The options are those of gcsfs."""

import datetime
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._errors import ArgumentError
from .source import Found, Options, Source, has_authorization, settings

_NAME = "Google's identity"
_ACCESS = "read_only", "read_write", "full_control"


def serves(url: str) -> bool:
    return url.lower().startswith(("gs://", "gcs://"))


def _default_file() -> str:
    folder = os.environ.get("CLOUDSDK_CONFIG", "~/.config/gcloud")
    return os.path.expanduser(f"{folder}/application_default_credentials.json")


def _from_credentials(credentials: Any, project: str | None, must_refresh: bool = True) -> Found:
    import google.auth.transport.requests
    import requests

    if must_refresh or not credentials.valid:
        with requests.Session() as session:
            credentials.refresh(google.auth.transport.requests.Request(session))
    expiry = credentials.expiry and credentials.expiry.replace(tzinfo=datetime.timezone.utc)
    options = {"access_token": credentials.token, "project": project}
    return Found(options, expiry and expiry.timestamp(), type(credentials).__module__)


def _lacks_service_account(error: BaseException) -> bool:
    """The metadata server answers 404 on a machine that was given none."""
    cause = error.__cause__
    return any(getattr(each, "status", None) == 404 for each in (cause.args if cause else ()))


def _from_default(scopes: list[str], is_required: bool) -> Found:
    import google.auth
    import google.auth.exceptions

    is_required |= bool(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"))
    is_required |= os.path.exists(_default_file())
    try:
        return _from_credentials(*google.auth.default(scopes=scopes))
    except google.auth.exceptions.DefaultCredentialsError:
        if is_required:
            raise
    except google.auth.exceptions.RefreshError as error:
        if is_required or not _lacks_service_account(error):
            raise
    return Found()


def _from_metadata_server(scopes: list[str]) -> Found:
    import google.auth.compute_engine

    return _from_credentials(google.auth.compute_engine.Credentials(scopes=scopes), None)


def _from_key(key: Any, scopes: list[str]) -> Found:
    """The contents of a key file, or its path."""
    import google.auth
    from google.oauth2 import credentials, service_account

    info = key if isinstance(key, dict) else json.loads(Path(key).expanduser().read_bytes())
    if "private_key" in info:
        made = service_account.Credentials.from_service_account_info(info, scopes=scopes)
    elif "refresh_token" in info and info.get("type", "authorized_user") == "authorized_user":
        made = credentials.Credentials.from_authorized_user_info(info)
    else:
        made, _ = google.auth.load_credentials_from_dict(info, scopes=scopes)
    return _from_credentials(made, info.get("project_id"))


def _is_key(token: object) -> bool:
    if isinstance(token, str):
        return token.endswith(".json") or os.path.isfile(os.path.expanduser(token))
    return isinstance(token, dict | os.PathLike)


def _is_aws_token(options: Options) -> bool:
    """In TENSORDUCT_STORAGE_OPTIONS, as assign_token in C decides it."""
    has_owner = any(map(options.get, ("key", "aws_access_key_id", "username", "profile")))
    token = str(options.get("token"))
    return has_owner and "aws_session_token" not in options and not token.startswith("ya29.")


def prepare(options: Options, urls: Sequence[str]) -> Source | None:
    """Takes out of `options` what only Python understands."""
    access = options.pop("access", "full_control")
    if access not in _ACCESS:
        raise ArgumentError(f"the storage option 'access' must be one of {', '.join(_ACCESS)}")
    scopes = [f"https://www.googleapis.com/auth/devstorage.{access}"]
    token: Any = options.get("token")
    is_plain = isinstance(token, str) and token not in ("google_default", "cloud")
    if is_plain and not _is_key(token):
        if token == "anon" or not _is_aws_token(options):
            return None
        token = None
    else:
        options.pop("token", None)
    if options.get("anon") or "access_token" in options or has_authorization(options):
        return None
    if _is_key(token):
        files = [] if isinstance(token, dict) else [os.path.abspath(os.path.expanduser(token))]
        token = files[0] if files else token
        key = access, repr(token), settings((), files)
        return Source("Google's key", "gcs", lambda _: _from_key(token, scopes), key)
    if hasattr(token, "refresh"):
        return Source(_NAME, "gcs", lambda again: _from_credentials(token, None, again))
    if not isinstance(token, str | None):
        raise ArgumentError(f"the storage option 'token' cannot be a {type(token).__name__}")
    files = [os.environ.get("GOOGLE_APPLICATION_CREDENTIALS", ""), _default_file()]
    key = access, repr(token), settings(("GOOGLE_", "GCE_", "NO_GCE_", "CLOUDSDK_"), files)
    if token == "cloud":
        return Source(_NAME, "gcs", lambda _: _from_metadata_server(scopes), key)
    return Source(_NAME, "gcs", lambda _: _from_default(scopes, bool(token)), key, not token)
