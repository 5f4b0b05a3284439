"""An error of ours in Anthropic's shape."""

from unstall.core.commands import Failure
from unstall.wire.json import Json

_TYPES = {404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error", 504: "timeout_error"}


def error_body(failure: Failure) -> Json:
    kind = _TYPES.get(failure.status, "invalid_request_error" if failure.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": failure.message, "code": failure.code}}
