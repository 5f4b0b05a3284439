"""Upstreams' URLs and names as people give them. `unstall run` needs these before it can afford any library."""

import re
from collections.abc import Iterable
from urllib.parse import urlsplit

DEFAULT = "default"  # What logs and metrics call the upstream that has no name.
LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "::")
ADDRESSES = ("host", "port", "admin_host", "admin_port")  # The settings that say where we listen.

_ENDPOINT = re.compile(r"/(chat/completions|completions|responses|messages)$", re.IGNORECASE)
_BETWEEN = re.compile(r"(?<![=\s])\s*[\s,]\s*(?=([\w.-]+\s*=\s*)?https?://)", re.IGNORECASE)
_NAMED = re.compile(r"([^=/:]*)=(.*)", re.DOTALL)
_AROUND = " \t\r\n\"'"


def base_url(url: str) -> str:
    """The base URL, without a trailing slash or the path of an endpoint that was pasted with it."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("must be a URL that starts with http:// or https://, such as http://127.0.0.1:8000/v1")
    if "@" in parts.netloc:
        raise ValueError("must not hold a user or a password: each client's own key is sent on")
    if re.search(r"\s", url) or parts.port == 0:  # Reading the port also checks it.
        raise ValueError("must have no spaces, and a port from 1 to 65535")
    path = re.sub("/V1$", "/v1", _ENDPOINT.sub("", re.sub("/+", "/", parts.path).rstrip("/")))
    return parts._replace(netloc=parts.netloc.lower(), path=path, fragment="").geturl()


def shown(url: str) -> str:
    """Without the query, which can hold a key."""
    return url.partition("?")[0]


def upstream_name(name: str) -> str:
    name = name.strip().lower()
    if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,63}", name):
        raise ValueError("an upstream's name is up to 64 letters, digits, dots, - and _")
    if name == DEFAULT:
        raise ValueError(f"the name {DEFAULT} stands for the upstream without a name; choose another")
    return name


def by_name(given: Iterable[str]) -> dict[str, str]:
    """The URLs in `URL` and `NAME=URL`, of which one value can list several. The one without a name is `DEFAULT`."""
    urls: dict[str, str] = {}
    for each in (each for value in given for each in _BETWEEN.sub("\0", value.strip(_AROUND)).split("\0")):
        named = _NAMED.fullmatch(each)
        name, url = (upstream_name(named[1]), named[2]) if named else (DEFAULT, each)
        if name in urls:
            twice = f"the name {name} is given twice"
            raise ValueError(twice if named else "only one upstream can be without a name; give others as NAME=URL")
        urls[name] = base_url(url.strip(_AROUND))
    return urls
