"""What the scripted upstream answers: a list of moves, behind the checks that hosted APIs make of a history."""

import itertools
import json
from dataclasses import dataclass, field

from tests.harness import claude
from tests.harness.upstream import json_reply, refusal
from tests.harness.wires import Chat, Responses

_ids = itertools.count(1)


@dataclass
class Move:
    """One generation. With neither text nor a call, it is a stall."""

    text: str = ""
    call: tuple | None = None  # The tool's name and its arguments.
    cut: bool = False
    before: list = field(default_factory=list)  # As in `Reply`.


class Model:
    """Stands in for `Upstream.respond`. A request that it refuses uses up no move."""

    def __init__(self, *moves, hidden=False):
        self._moves = list(moves)
        self._hidden = hidden  # It never shows the text of its reasoning, as OpenAI's models do not.
        self.asked = []  # The request of each generation.
        self.refused = []
        self._stored = {}  # Responses by id.
        self._items = {}  # Output items by id.
        self._follower = {}  # By a reasoning item's id, that of the item generated after it.

    def __call__(self, request):
        if request.method == "GET":
            stored = self._stored.get(request.target.rpartition("/")[2])
            return json_reply(stored) if stored else refusal("Not found.", 404)
        body = request.json
        chat = "messages" in body
        anthropic = "anthropic-version" in request.headers
        if anthropic:
            complaint = claude.complaint(body)
        else:
            complaint = _chat_complaint(body["messages"]) if chat else self._responses_complaint(body)
        if "cache" in body:  # That field is for LiteLLM alone.
            complaint = "Unknown parameter: 'cache'."
        if complaint:
            self.refused.append(complaint)
            return (claude.error if anthropic else refusal)(complaint)
        self.asked.append(body)
        if not self._moves:
            return refusal("The script has no more moves.")
        move, number = self._moves.pop(0), next(_ids)
        calls = [(move.call[0], json.dumps(move.call[1]))] if move.call else []
        content = {"reasoning": f"Thought number {number}.", "text": move.text, "calls": calls, "cut": move.cut}
        if anthropic:
            reply = claude.signed_reply(body, hidden=self._hidden, **content)
        else:
            reply = self._completion(body, content) if chat else self._response(body, content)
        reply.before = move.before
        return reply

    def chain(self, body):
        """What the model reads for a request: that, and the stored turns that it continues."""
        stored = self._stored.get(body.get("previous_response_id"))
        return [*(stored["context"] if stored else ()), body | {"input": self._input(body)}]

    def _input(self, body):
        """The input items, with each reference replaced by its item, or by None."""
        given = body.get("input", ())
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        return [self._items.get(item["id"]) if item.get("type") == "item_reference" else item for item in items]

    def _completion(self, body, content):
        if self._hidden:
            content |= {"reasoning": "", "hidden": 5}
        if body.get("stream") and not body.get("stream_options", {}).get("include_usage"):
            content["usage"] = None
        return Chat(bool(body.get("stream"))).reply(**content)

    def _response(self, body, content):
        response = json.loads(Responses(False).reply(**content).body)
        thought, *rest = output = response["output"]
        thought["encrypted_content"] = thought["id"]
        if self._hidden:
            del thought["content"]
        self._items |= {item["id"]: item for item in output}
        self._follower[thought["id"]] = rest[0]["id"] if rest else None
        echoed = {"store": body.get("store") is not False, "instructions": body.get("instructions")}
        if echoed["store"]:  # Instructions are not inherited.
            context = [*self.chain(body)[:-1], {"input": body["input"], "output": output}]
            self._stored[response["id"]] = response | {"context": context}
        return Responses(bool(body.get("stream"))).reply_of(output, cut=content["cut"], id=response["id"], **echoed)

    def _responses_complaint(self, body):
        previous = body.get("previous_response_id")
        if previous and previous not in self._stored:
            return f"Previous response with id '{previous}' not found."
        items = self._input(body)
        if None in items:
            return f"Item with id '{body['input'][items.index(None)]['id']}' not found."
        earlier = self._stored[previous]["output"] if previous else []
        calls, results = (
            sorted(item["call_id"] for item in earlier + items if item.get("type") == kind)
            for kind in ("function_call", "function_call_output")
        )
        if calls != results:
            return f"The function calls {calls} do not match the outputs {results}."
        return self._pairing_complaint(items)

    def _pairing_complaint(self, items):
        """A reasoning item and the item that was generated after it must come back together."""
        thought_of = {follower: thought for thought, follower in self._follower.items() if follower}
        for before, item, after in zip([{}, *items], items, [*items[1:], {}], strict=False):
            name = _name(item)
            if item.get("type") == "reasoning":
                if name not in self._follower:
                    return f"Item with id '{name}' not found."
                is_output = after.get("role") == "assistant" or after.get("type") == "function_call"
                if not (is_output and self._follower[name] and after.get("id") in (None, self._follower[name])):
                    return f"Item '{name}' of type 'reasoning' was provided without its required following item."
            elif name in thought_of and _name(before) != thought_of[name]:
                return f"Item '{name}' was provided without its required 'reasoning' item: '{thought_of[name]}'."
        return None


def _name(item):
    # Some clients drop the ids of what they replay, and a real upstream then knows the item by what is encrypted in it.
    return item.get("id") or item.get("encrypted_content")


def _chat_complaint(messages):
    calls = [call["id"] for message in messages for call in message.get("tool_calls") or ()]
    results = [message["tool_call_id"] for message in messages if message["role"] == "tool"]
    return None if calls == results else f"The tool calls {calls} do not match the tool messages {results}."
