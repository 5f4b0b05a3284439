"""What Chat Completions and Responses have in common."""

from unstall.core.commands import Failure
from unstall.wire.json import Json


def error_body(failure: Failure) -> Json:
    kind = "invalid_request_error" if failure.status < 500 else "upstream_error"
    kind = "rate_limit_error" if failure.status == 429 else kind
    return {"error": {"message": failure.message, "type": kind, "param": None, "code": failure.code}}


def is_anthropic(block: Json) -> bool:
    """Whether a block of reasoning that a gateway has translated is, or is about to be, signed by Anthropic."""
    if dialect := block.get("format"):
        return str(dialect).startswith("anthropic")
    # OpenRouter's default format is Anthropic's.
    return bool(block.get("signature")) or block.get("type") == "reasoning.encrypted"
