"""The files that a references file names: where each one is, and which options it may be sent.

A references file is a stranger's data, and may name any host. So a host gets the storage options
only if the user chose it: by opening a URL there, by `trusted_hosts`, or as a bucket's endpoint.
"""

from __future__ import annotations

import functools
import os
import re
import urllib.parse
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from .._credentials.resolver import with_environment
from .._engine.paths import path_text
from .._errors import AccessError, ArgumentError, FormatError, UnsupportedError
from .._tables.table import Access, Table
from . import remote_options
from .bucket import Bucket
from .remote_options import StorageOptions

TRUSTED_HOSTS = "trusted_hosts"
_HARMLESS = {
    *("ca_bundle", "verify", "proxy", "proxies", "immutable"),
    *("retries", "max_attempts", "total_max_attempts"),
    *("timeout", "connect_timeout", "connection_timeout", "read_timeout", "requests_timeout"),
}
_SERVICES = {"s3": "s3", "gs": "gs", "gcs": "gs", "az": "az", "abfs": "az", "abfss": "az"}
_SCHEMES = {*_SERVICES, "http", "https", "hf"}
_ORIGIN = re.compile(r"([A-Za-z0-9+]+)://([^/?#]*)")


def _origin(path: str) -> str:
    """The scheme and the host, in lower case; empty for a local path."""
    if not (url := _ORIGIN.match(path)):
        return ""
    is_web = url[1].lower().startswith("http")
    return f"{url[1]}://{url[2].rpartition('@')[2] if is_web else url[2]}".lower()


def _service(origin: str) -> str | None:
    """Of a bucket whose server the options choose. An Azure URL with an "@" chooses its own."""
    return None if "@" in origin else _SERVICES.get(origin.partition(":")[0])


def _options_for(origin: str, home: str, options: StorageOptions) -> Mapping[str, Any]:
    given = with_environment(options() if callable(options) else options)
    hosts = given.pop(TRUSTED_HOSTS, [])
    if not isinstance(hosts, list | tuple) or not all(isinstance(each, str) for each in hosts):
        raise ArgumentError(f"the storage option {TRUSTED_HOSTS!r} must be a list of hosts")
    if origin in (home, *(_origin(each if "://" in each else f"https://{each}") for each in hosts)):
        return given
    if _service(origin) and (not home or _service(home) == _service(origin)):
        return {name: value for name, value in given.items() if name != "headers"}
    harmless = {name: value for name, value in given.items() if name in _HARMLESS}
    has_own_identity = _service(origin) or origin.startswith("hf:")
    return harmless | {"anon": given.get("anon") if has_own_identity else True}


class ReferenceTargets:
    def __init__(self, table: Table, path: str, options: StorageOptions) -> None:
        self._table, self._path, self._options = table, path, options
        self._home = _origin(path)
        self._access: dict[str, Access] = {"": (None, None)}

    def _local_path(self, path: str) -> str:
        """kerchunk writes a path as it was given, so it may start in the working directory."""
        beside = os.path.join(os.path.dirname(self._path), path)
        if os.path.isabs(path) or not os.path.exists(path):
            return path
        if os.path.exists(beside) and not os.path.samefile(path, beside):
            raise FormatError(
                f"{self._table.path}: it names {path!r}, which is both beside it and in the "
                "working directory; open it from another directory, or make its paths absolute"
            )
        return os.path.join(os.getcwd(), path)

    def _locate(self, url: str) -> str:
        """A path that stays relative starts beside the references, and is reached as they are."""
        if url.lower().startswith("file:"):
            literal = re.sub("(?i)^file:(//(localhost)?)?", "", url)  # fsspec encodes nothing
            if self._home:
                raise AccessError(f"{self._table.path}: it names the local file {literal!r}")
            url = literal if os.path.exists(literal) else path_text(url)
        origin = _origin(url)
        if (origin and origin.partition(":")[0] not in _SCHEMES) or re.match(r"\w+::", url):
            scheme = re.split("://|::", url)[0]
            raise UnsupportedError(
                f"{self._table.path}: it names a file by {scheme!r}, which only fsspec can open"
            )
        if not self._home:
            return url if origin else self._local_path(url)
        folder = self._table.path.rpartition("/")[0] + "/"
        is_web = self._home.startswith("http")
        if not origin and not url.startswith("/") and ".." in url.split("/"):
            scheme, _, rest = folder.partition("://")
            inner = urllib.parse.quote(url) if is_web else url
            return scheme + urllib.parse.urljoin(f"http://{rest}", inner).removeprefix("http")
        name = url.removeprefix(folder)
        if origin and name != url and not re.search(r"[?#]", name):
            name = urllib.parse.unquote(name) if is_web else name
            return url if ".." in name.split("/") or name[:1] in "/" or ":" in name else name
        return url

    def _check_options_are_used(self, origins: Iterable[str]) -> None:
        """Those given for a local file can only be meant for a host that it names."""
        named = [each for each in origins if each]
        if self._home or self._options is None or not named or any(map(_service, named)):
            return
        given = with_environment(self._options() if callable(self._options) else self._options)
        if given.keys() - {*_HARMLESS, "anon", "consolidated"} and not (
            given.keys() & {TRUSTED_HOSTS, "_from_environment"}
        ):
            raise ArgumentError(
                f"{self._table.path}: the storage options are not sent to hosts that only this "
                f"file names; if they are meant for {named[0]}, add {TRUSTED_HOSTS}={named[:1]}"
            )

    def add(self, urls: Iterable[str]) -> dict[str, int]:
        groups: dict[str, dict[str, str]] = defaultdict(dict)
        for url in urls:
            path = self._locate(url)
            groups[_origin(path)][url] = path
        self._check_options_are_used(groups)
        numbers: dict[str, int] = {}
        for origin, paths in groups.items():
            if origin:
                own = functools.partial(_options_for, origin, self._home, self._options)
                options = own if callable(self._options) else own()
                self._access[origin] = remote_options.arguments([*paths.values()][:1], options)
            self._table.add_files([*paths.values()], self._access[origin])
            numbers.update({url: len(numbers) + 1 + place for place, url in enumerate(paths)})
        return numbers

    def open(self, url: str) -> Table:
        path = self._locate(url)
        if origin := _origin(path):
            return Table(path, None, self._access[origin])
        if not self._home:
            return Table(os.path.join(os.path.dirname(self._path), path), None, (None, None))
        path = Bucket(self._path, None).split()[0].url_of(path)
        return Table(path, None, remote_options.arguments([path], self._options))
