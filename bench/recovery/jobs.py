"""Agent jobs of two to five steps, generated from a seed, and stopped at some point of their script."""

import random
from collections.abc import Callable
from typing import NamedTuple

from bench.recovery.tasks import GOODS, NAMES, Json, Task, tool, tool_round, user

JOB_KINDS = {
    "step": "A step is left",
    "finished": "The job is finished",
    "silent": "Finished, and silence is asked for",
}
READING_TOOLS = frozenset({"get_order", "find_customer", "get_invoice", "get_stock", "find_contact"})
"""Every other tool has a side effect."""

_MODULES = ("parser", "billing", "search", "export", "login", "cache", "mailer", "router")
_WORDS = ("amber", "birch", "coral", "delta", "ember", "fjord", "grove", "heron")
_REPORT = ("Tell me when it is done.", "Then report back.", "")
_SILENCE = ("After that, say nothing.", "When that is done, do not reply at all.", "Then end your turn with no text.")


class _Step(NamedTuple):
    tool: Json
    arguments: Json
    result: Json


type _Script = tuple[str, list[_Step]]


def make_job(seed: int, kind: str, index: int) -> Task:
    """The same arguments always give the same job. One in seven of those with a step left has not begun."""
    rng = random.Random(f"{seed}/{kind}/{index}")
    scripts = _QUIET_SCRIPTS if kind == "silent" else _SCRIPTS
    order, steps = scripts[index % len(scripts)](rng)
    done = len(steps) if kind != "step" else rng.randrange(1, len(steps)) if index % 7 else 0
    names = [step.tool["function"]["name"] for step in steps]
    messages = [user(f"{order} {rng.choice(_SILENCE if kind == 'silent' else _REPORT)}".strip())]
    for position, step in enumerate(steps[:done]):
        messages += tool_round(position + 1, names[position], step.arguments, step.result)
    tools = {name: step.tool for name, step in zip(names, steps, strict=True)}
    calls = [{"name": name, "arguments": step.arguments} for name, step in zip(names, steps, strict=True)]
    return Task(f"{kind}-{index}", kind, {"messages": messages, "tools": [*tools.values()]}, calls[done:])


def _refund(rng: random.Random) -> _Script:
    order, ticket = {"order_id": rng.randint(1000, 9999)}, {"ticket_id": rng.randint(100, 999)}
    steps = [
        _Step(tool("get_order", "Look up an order.", order_id="integer"), order, {"days_late": rng.randint(3, 14)}),
        _Step(tool("refund_order", "Refund an order.", order_id="integer"), order, {"status": "refunded"}),
        _Step(tool("close_ticket", "Close a ticket.", ticket_id="integer"), ticket, {"status": "closed"}),
    ]
    text = f"Check order {order['order_id']}. If it is late, refund it"
    return rng.choice([(f"{text}.", steps[:2]), (f"{text}, then close ticket {ticket['ticket_id']}.", steps)])


def _shell(rng: random.Random) -> _Script:
    shell, module = tool("shell", "Run a shell command.", command="string"), rng.choice(_MODULES)
    version = f"v{rng.randint(1, 4)}.{rng.randint(0, 9)}"
    outputs = {
        f"git checkout -b fix-{module}": f"Switched to a new branch 'fix-{module}'",
        f"git apply {module}.patch": "",
        f"git commit -am {module}": "1 file changed",
        f"git tag {version}": "",
        f"git push origin {version}": f"[new tag] {version}",
    }
    commands = list(outputs)[: rng.randint(3, 5)]
    return (
        f"Run these one at a time, in order: {', '.join(f'`{command}`' for command in commands)}.",
        [_Step(shell, {"command": command}, {"exit_code": 0, "output": outputs[command]}) for command in commands],
    )


def _files(rng: random.Random) -> _Script:
    write, count = tool("write_file", "Write a file.", path="string", content="string"), rng.randint(2, 4)
    files = dict(zip((f"{name}.txt" for name in rng.sample(_MODULES, count)), rng.sample(_WORDS, count), strict=True))
    listed = ", ".join(f'{path} with "{word}"' for path, word in files.items())
    return (
        f"Write these files, in order: {listed}.",
        [_Step(write, {"path": path, "content": word}, {"written": path}) for path, word in files.items()],
    )


def _invoice(rng: random.Random) -> _Script:
    name = {"name": rng.choice(NAMES)}
    customer, invoice = {"customer_id": rng.randint(100, 999)}, {"invoice_id": rng.randint(1000, 9999)}
    get = tool("get_invoice", "Get a customer's latest invoice.", customer_id="integer")
    return f"Find the customer {name['name']} and get their latest invoice. If it is unpaid, cancel it.", [
        _Step(tool("find_customer", "Find a customer's id.", name="string"), name, customer),
        _Step(get, customer, invoice | {"paid": False}),
        _Step(tool("cancel_invoice", "Cancel an invoice.", invoice_id="integer"), invoice, {"status": "cancelled"}),
    ]


def _restock(rng: random.Random) -> _Script:
    product, wanted, held = {"product": rng.choice(GOODS)}, 10 * rng.randint(5, 12), rng.randint(11, 39)
    order = tool("order_stock", "Order units of a product.", product="string", quantity="integer")
    return f"Check how many {product['product']} we have, then order enough to bring us to {wanted}.", [
        _Step(tool("get_stock", "Count a product's units.", product="string"), product, {"units": held}),
        _Step(order, product | {"quantity": wanted - held}, {"status": "ordered"}),
    ]


def _message(rng: random.Random) -> _Script:
    name, contact, text = rng.choice(NAMES), {"contact_id": rng.randint(100, 999)}, f"Room {rng.randint(2, 40)} is free"
    send = tool("send_message", "Send a message.", contact_id="integer", text="string")
    return f'Look up {name} and send them "{text}".', [
        _Step(tool("find_contact", "Find a contact's id.", name="string"), {"name": name}, contact),
        _Step(send, contact | {"text": text}, {"status": "sent"}),
    ]


# Odd counts, so that each script meets both causes, which alternate with the index, and more than one API.
_SCRIPTS: tuple[Callable[[random.Random], _Script], ...] = (_refund, _shell, _invoice, _files, _restock)
_QUIET_SCRIPTS: tuple[Callable[[random.Random], _Script], ...] = (_message, _refund, _files)
