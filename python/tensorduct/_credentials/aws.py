"""S3's credentials, by botocore."""

import inspect
import os
from collections.abc import Sequence
from typing import Any

from .._errors import ArgumentError
from .source import Found, Options, Source, has_authorization, settings

_KEYS = "key", "secret", "aws_access_key_id", "aws_secret_access_key", "username", "password"


def serves(url: str) -> bool:
    return url.lower().startswith("s3://")


def _from_session(session: Any) -> Found:
    credentials = session.get_credentials()
    if credentials is None:
        return Found()
    # botocore has no public name for the expiry, and knows it only once the keys are frozen.
    keys = credentials.get_frozen_credentials()
    expiry = getattr(credentials, "_expiry_time", None)
    options = {"key": keys.access_key, "secret": keys.secret_key, "aws_session_token": keys.token}
    options["_key_found"] = True
    return Found(options, expiry.timestamp() if expiry else None, credentials.method)


def _from_chain(profile: str | None, region: str | None) -> Found:
    import botocore.exceptions
    import botocore.session

    session = botocore.session.Session(profile=profile)
    if region:
        session.set_config_variable("region", region)
    try:
        return _from_session(session)
    except botocore.exceptions.ProfileNotFound:
        return Found()  # C reports it


def _given_session(options: Options, session: Any) -> Source:
    if not hasattr(session, "get_credentials") or inspect.iscoroutinefunction(
        session.get_credentials
    ):
        raise ArgumentError("the storage option 'session' must be a session of boto3 or botocore")
    inner = getattr(session, "_session", session)  # boto3 wraps botocore's
    if "region_name" not in options:
        options.setdefault("region", inner.get_config_variable("region"))
    options.setdefault("profile", inner.profile)  # for its endpoint

    def fetch(_: bool) -> Found:
        found = _from_session(session)
        if not found.options:
            raise LookupError("it has no credentials")
        return found

    return Source("the given AWS session", "s3", fetch)


def prepare(options: Options, urls: Sequence[str]) -> Source | None:
    """Takes out of `options` what only Python understands."""
    session = options.pop("session", None)
    if type(options.get("signature_version")).__name__ == "UNSIGNED":
        options.update(signature_version=None, anon=True)
    if options.get("anon") or any(map(options.get, _KEYS)) or has_authorization(options):
        return None
    if "aws_session_token" in options and "_from_environment" not in options:
        return None  # C reports that it lacks its key
    options.pop("aws_session_token", None)
    if session is not None:
        return _given_session(options, session)
    profile = options.get("profile", options.get("profile_name"))
    region = options.get("region", options.get("region_name"))
    if not profile and os.environ.get("AWS_ACCESS_KEY_ID"):
        return None  # botocore's first choice, which C makes without the cost of importing it
    if not all(isinstance(each, str | None) for each in (profile, region)):
        return None  # C reports it
    files = (
        os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
    )
    key = profile, region, settings(("AWS_", "BOTO_", "HOME"), files)
    return Source("AWS's identity", "s3", lambda _: _from_chain(profile, region), key, True)
