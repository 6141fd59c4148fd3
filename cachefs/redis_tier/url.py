"""Reads the URL of --shared.

No message quotes any of it: in a malformed URL there is no telling which part is the password.
"""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from cachefs.errors import UsageError

_DEFAULT_PORT = 6379
_DEFAULT_TIMEOUT_S = 0.5
_LONGEST_TIMEOUT_S = 60.0
_OPTIONS = ("db", "username", "password", "socket_timeout")
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_TLS_OPTIONS = (*_TLS_FILES, "ssl_password", "ssl_cert_reqs", "ssl_check_hostname")
_FORMS = "write redis://HOST:PORT, rediss://HOST:PORT or unix:///PATH, and %-encode a password"

Address = tuple[str, int] | str  # a host and a port, or a socket's path


@dataclass(frozen=True)
class Endpoint:
    public_url: str  # without credentials or options
    address: Address
    uses_tls: bool
    timeout_s: float
    settings: dict[str, Any] = field(repr=False)  # for a redis-py connection

    @property
    def has_password(self) -> bool:
        return any(name.endswith("password") for name in self.settings)


def parse_url(url: str) -> Endpoint:
    try:
        url.encode()
        parts = urlsplit(url)
        address = _address(parts)
        options = dict(parse_qsl(parts.query, strict_parsing=bool(parts.query)))
    except ValueError:
        raise UsageError(f"the URL of --shared is malformed; {_FORMS}") from None
    uses_tls = parts.scheme == "rediss"
    known = _OPTIONS + _TLS_OPTIONS if uses_tls else _OPTIONS
    if options.keys() - set(known):
        raise UsageError(f"the URL of --shared has an unknown option; use {', '.join(known)}")

    in_path = "" if parts.scheme == "unix" else parts.path.strip("/")
    database = options.get("db", in_path or "0")
    # The path is shown, and after a bare slash in a password it holds the rest of that.
    if not all(re.fullmatch(r"[0-9]{1,9}", number) for number in (database, in_path or "0")):
        raise UsageError(f"the database in the URL of --shared is not a number; {_FORMS}")
    settings: dict[str, Any] = {"db": int(database)}
    for name, in_front in (("username", parts.username), ("password", parts.password)):
        if value := unquote(in_front or "") or options.get(name):
            settings[name] = value
    if uses_tls:
        settings |= _tls_settings(options)
    public_url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    return Endpoint(public_url, address, uses_tls, _timeout_s(options), settings)


def _address(parts: SplitResult) -> Address:
    host = parts.hostname or ""
    if parts.fragment or parts.port == 0:
        raise ValueError
    if parts.scheme == "unix" and parts.path.startswith("/") and not (host or parts.port):
        return unquote(parts.path)
    if parts.scheme in ("redis", "rediss") and re.fullmatch(r"[\w.:%-]+", host):
        return host, parts.port or _DEFAULT_PORT
    raise ValueError


def _timeout_s(options: dict[str, str]) -> float:
    try:
        timeout_s = float(options.get("socket_timeout", _DEFAULT_TIMEOUT_S))
    except ValueError:
        timeout_s = math.nan
    if not 0 < timeout_s <= _LONGEST_TIMEOUT_S:
        raise UsageError(
            "socket_timeout in the URL of --shared is out of range; "
            f"give seconds, above 0 and up to {_LONGEST_TIMEOUT_S:g}"
        )
    return timeout_s


def _tls_settings(options: dict[str, str]) -> dict[str, Any]:
    def choice(name: str, default: str, other: str) -> str:
        if (value := options.get(name, default).lower()) not in (default, other):
            raise UsageError(f"{name} in the URL of --shared is unclear; give {default} or {other}")
        return value

    requirement = choice("ssl_cert_reqs", "required", "none")
    checks_name = choice("ssl_check_hostname", "true", "false") == "true"
    settings: dict[str, Any] = {
        "ssl_cert_reqs": requirement,
        "ssl_check_hostname": checks_name and requirement == "required",
    }
    if "ssl_password" in options:
        settings["ssl_password"] = options["ssl_password"]
    for name in filter(options.__contains__, _TLS_FILES):
        path = options[name]
        if not (os.path.isabs(path) and os.path.isfile(path) and os.access(path, os.R_OK)):
            raise UsageError(
                f"{name} in the URL of --shared names no readable file; give its absolute path"
            )
        settings[name] = path
    return settings
