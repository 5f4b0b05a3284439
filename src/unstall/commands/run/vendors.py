"""Where the SDKs send their requests, and how they are told otherwise."""

from typing import NamedTuple


class Address(NamedTuple):
    """One of a vendor's own base URLs, and how to know a request that is meant for it."""

    url: str
    headers: tuple[bytes, ...]
    pattern: bytes  # Of one of these headers' values.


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
        Address("https://chatgpt.com/backend-api/codex", (b"chatgpt-account-id",), b"."),  # Codex, when signed in.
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
