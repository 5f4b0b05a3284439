"""Where the SDKs send their requests, and how they are told otherwise."""

import re
from typing import NamedTuple

# Narrower than what a capture blanks out, because a match here refuses the request.
_CREDENTIAL = rb"(^|[-_])(auth|authorization|(api)?key|token|secret|password)$"
_VENDORS_OWN = rb"(x-)?(openai|oai|chatgpt|codex|anthropic|claude|stainless)-|(x-)?idempotency-key$"


class Address(NamedTuple):
    """One of a vendor's own base URLs, and how to know a request that is meant for it."""

    url: str
    headers: tuple[bytes, ...]
    pattern: bytes  # Of one of these headers' values.
    login: tuple[bytes, ...] = ()  # Further headers that hold the vendor's credentials, in any form.

    def has_key_in(self, headers: dict[bytes, bytes]) -> bool:
        return any(self._is_key(name, headers.get(name, b"")) for name in self.headers)

    def foreign_credential(self, headers: dict[bytes, bytes]) -> str | None:
        """The name of a header such as `Helicone-Auth`. A gateway takes its own key there, beside the vendor's."""
        for name, value in headers.items():
            is_credential = value and re.search(_CREDENTIAL, name) and not re.match(_VENDORS_OWN, name)
            if is_credential and name not in self.login and not self._is_key(name, value):
                return name.decode("latin-1")
        return None

    def _is_key(self, name: bytes, value: bytes) -> bool:
        return name in self.headers and bool(re.search(self.pattern, value))


class Vendor(NamedTuple):
    name: str
    variables: tuple[str, ...]  # That hold a base URL: first the SDK's, then LangChain's and LiteLLM's.
    keys: tuple[str, ...]  # The variables that hold a key.
    url: str  # The SDK's default base URL.
    addresses: tuple[Address, ...]


OPENAI = Vendor(
    "openai",
    ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    ("OPENAI_API_KEY",),
    "https://api.openai.com/v1",
    (
        # Codex, when signed in.
        Address("https://chatgpt.com/backend-api/codex", (b"chatgpt-account-id",), b".", (b"authorization",)),
        Address("https://api.openai.com/v1", (b"authorization",), rb"\bsk-(proj-|svcacct-|admin-|\S*T3BlbkFJ)"),
    ),
)
ANTHROPIC = Vendor(
    "anthropic",
    ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL", "ANTHROPIC_API_BASE"),
    ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    "https://api.anthropic.com",
    # With /v1, it also suits the Vercel AI SDK, which adds only /messages.
    (Address("https://api.anthropic.com/v1", (b"x-api-key", b"authorization"), rb"\bsk-ant-"),),
)
VENDORS = {vendor.name: vendor for vendor in (OPENAI, ANTHROPIC)}
