"""Which side of a conversion its `storage_options` are for."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from .._credentials import azure
from .._credentials.resolver import flattened
from .._engine.paths import names_url
from .._errors import ArgumentError
from .._loading.remote_options import StorageOptions

# Not `token`, which may be meant for the hub, and must then not reach a cloud.
_ONLY_FOR_BUCKETS = re.compile(
    r"key|secret|aws_\w+|(profile|region)(_name)?|endpoint_url|s3_additional_kwargs|project"
    r"|(access|bearer|sas)_token|account_\w+|connection_string|credential|client_id"
)


def are_only_targets(source: object, path: str, options: StorageOptions) -> bool:
    """Whether the source is on the hub or a web server, and the options are a bucket's."""
    if not (isinstance(source, str) and isinstance(options, Mapping) and names_url(path)):
        return False
    names = flattened(options).keys()
    is_web = source.lower().startswith(("http://", "https://")) and not azure.serves(source)
    if "headers" in names or (is_web and names & {"sas_token", "credential"}):
        return False
    is_public = is_web or source.lower().startswith("hf://")
    return is_public and any(map(_ONLY_FOR_BUCKETS.fullmatch, names))


@contextmanager
def naming_target_options(is_in_doubt: bool) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        if not is_in_doubt or "storage option" not in str(error):
            raise
        raise ArgumentError(
            f"{error}. `storage_options` are the source's; give the target's as `target_options`"
        ) from None
