"""Turns the base URLs that a command would use into URLs of our proxy.

/via/SECRET/SCHEME/HOST/...   stands for SCHEME://HOST/...; the secret keeps other programs from using us as a relay
/to/VENDOR/...                stands for --upstream, or else for the vendor's own address
"""

import contextlib
import os
import re
from collections.abc import Iterator
from urllib.parse import quote, urlsplit

from unstall.commands.run.vendors import ANTHROPIC, OPENAI, VENDORS, Vendor
from unstall.config.errors import UsageError
from unstall.config.urls import DEFAULT, by_name


class Pointer:
    """The command line and the variables that the command will get."""

    def __init__(self, command: list[str], origin: str, overrides: dict[str, str]) -> None:
        self.command, self.origin, self.overrides = list(command), origin, overrides
        self.environment = dict(os.environ)
        self.via_path = f"/via/{os.urandom(12).hex()}/"
        self.notes: list[str] = []  # What goes past us, and why.

    def to(self, vendor: Vendor) -> str:
        return f"{self.origin}/to/{vendor.name}{urlsplit(vendor.url).path}"

    def via(self, url: str) -> str:
        """A URL that we cannot stand in for stays as it is, so that the command does what it would have done."""
        parts = re.fullmatch(r"(https?)://([^/?#@\s]+)([/?#]\S*)?", url.strip(), re.IGNORECASE)
        if not parts:
            self.notes.append("A base URL was left alone: it is no plain http:// or https:// URL, or has a password.")
            return url
        return f"{self.origin}{self.via_path}{parts[1].lower()}/{quote(parts[2], safe=':')}{parts[3] or ''}"

    def instead_of(self, url: str, vendor: Vendor) -> str:
        return self.to(vendor) if vendor.name in self.overrides else self.via(url)

    def defers_to(self, file: str | None) -> bool:
        """Our variable would outrank a file's base URL. Nor can we follow the file: the command may never read it."""
        if file:
            self.notes.append(f"{file} sets a base URL, which was left alone. Export it, or give --upstream.")
        return bool(file)


def overrides(given: list[str], own: Vendor | None) -> dict[str, str]:
    """By vendor, the URL that `--upstream` puts in its place. `own` is the only one whose API the command speaks."""
    try:
        urls = by_name(given)
    except ValueError as error:
        raise UsageError(f"--upstream: {error}") from None
    choices = " or ".join(f"--upstream {name}=URL" for name in VENDORS)
    if set(urls) - {DEFAULT, *VENDORS}:
        raise UsageError(f"--upstream: for `run`, a name says whose traffic to take: {choices}")
    if url := urls.pop(DEFAULT, None):
        others = [vendor for vendor in ([own] if own else VENDORS.values()) if vendor.name not in urls]
        in_use = [vendor for vendor in others if any(map(os.environ.get, (*vendor.variables, *vendor.keys)))]
        if len(in_use) > 1:
            raise UsageError(f"both vendors' variables are set, so say whose key the upstream may get: {choices}")
        urls |= {vendor.name: url for vendor in in_use or others}
    return urls


def by_variables(pointer: Pointer) -> None:
    """For any program on the vendors' SDKs."""
    for vendor in VENDORS.values():
        given = {name: url for name in vendor.variables if (url := os.environ.get(name, "").strip())}
        pointer.environment |= {name: pointer.instead_of(url, vendor) for name, url in given.items()}
        variable = vendor.variables[0]
        file = None if given else _dotenv_that_sets(vendor) or profile_that_sets(vendor)
        if vendor.name in pointer.overrides:
            pointer.environment[variable] = pointer.to(vendor)
        elif vendor is OPENAI and not given and _is_set_for_azure():
            pointer.notes.append(f"Azure OpenAI was left alone. Export its base URL as {variable}.")
        elif not (given or pointer.defers_to(file)):
            pointer.environment[variable] = pointer.to(vendor)


def _is_set_for_azure() -> bool:
    """Node's client for Azure would follow our variable in place of its endpoint, or refuse to have both."""
    azure = any(value and name.startswith("AZURE_OPENAI_") for name, value in os.environ.items())
    return azure and not any(map(os.environ.get, OPENAI.keys))


def folders_upwards() -> Iterator[str]:
    with contextlib.suppress(OSError):  # The working directory has been deleted.
        folder, below = os.getcwd(), None
        while folder != below:
            yield folder
            folder, below = os.path.dirname(folder), folder


def text_of(*path: str) -> str:
    """Empty if there is no such file. A pipe, as some password managers put in a file's place, is left unread."""
    name = os.path.join(*path)
    with contextlib.suppress(OSError):
        if os.path.isfile(name):
            with open(name, encoding="utf-8-sig", errors="replace") as file:
                return file.read()
    return ""


def profile_that_sets(vendor: Vendor) -> str | None:
    """A profile of Anthropic's SDKs with another address than the vendor's."""
    if vendor is not ANTHROPIC:
        return None
    usual = os.path.expandvars("%APPDATA%/Anthropic") if os.name == "nt" else "~/.config/anthropic"
    folder = os.path.join(os.path.expanduser(os.environ.get("ANTHROPIC_CONFIG_DIR") or usual), "configs")
    other = re.compile(rf'"base_url"\s*:\s*"(?!({re.escape(vendor.url)}/?)?")')
    with contextlib.suppress(OSError):
        return next((each.path for each in list(os.scandir(folder)) if other.search(text_of(each.path))), None)
    return None


def _dotenv_that_sets(vendor: Vendor) -> str | None:
    line = re.compile(rf"^\s*(export\s+)?({'|'.join(vendor.variables)})[ \t]*[=:][ \t]*[\"']?[^\s\"'#]", re.MULTILINE)
    paths = (os.path.join(folder, name) for folder in folders_upwards() for name in (".env", ".env.local"))
    return next((path for path in paths if line.search(text_of(path))), None)
