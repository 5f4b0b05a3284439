"""What can end an exchange early."""

from unstall.wire.json import Json, error


class Failure(Exception):
    """Something that the client is told about. The message never quotes a request or a reply."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def body(self) -> Json:
        kind = "invalid_request_error" if self.status < 500 else "upstream_error"
        return {"error": error(f"unstall: {self}", self.code, kind)}


class ClientGone(Exception):
    """There is nobody left to tell."""
