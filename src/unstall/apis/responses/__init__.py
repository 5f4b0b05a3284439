"""Responses."""

from unstall.apis.openai import error_body
from unstall.apis.responses.answer import ResponsesAnswer
from unstall.apis.responses.read import ResponsesReader
from unstall.apis.responses.repair import repaired
from unstall.apis.responses.retry import ResponsesRequest, ResponsesSummary
from unstall.apis.responses.splice import ResponsesSplice
from unstall.core.api import Api

RESPONSES = Api(
    "responses",
    lambda path: path.endswith("/responses"),
    ResponsesSummary,
    ResponsesRequest,
    ResponsesReader,
    ResponsesAnswer,
    ResponsesSplice,
    error_body,
    repair=repaired,
)
