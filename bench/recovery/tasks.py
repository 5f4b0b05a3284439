"""Tasks of four kinds, generated from a seed, each with a value that a program can check."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

TASK_KINDS = {
    "answer": "Short answer",
    "call": "Tool call",
    "json": "JSON to a schema",
    "after_tool": "Reply after a tool result",
}
NAMES = ("Ada", "Bruno", "Chen", "Dara", "Emil", "Farah", "Goran", "Hana", "Ivo", "Jun")
GOODS = ("lamps", "chairs", "kettles", "helmets", "printers", "tents", "clocks", "drills")


@dataclass(frozen=True)
class Task:
    id: str
    kind: str
    request: Json
    """A Chat Completions body without model, cap or sampling."""
    expected: Any
    """A number for a reply in words; an object for JSON; `name` and `arguments` for a call; a job's calls left."""


def make_task(seed: int, kind: str, index: int) -> Task:
    """The same arguments always give the same task, so a larger run extends a smaller one."""
    makers = _MAKERS[kind]
    request, expected = makers[index % len(makers)](random.Random(f"{seed}/{kind}/{index}"))
    return Task(f"{kind}-{index}", kind, request, expected)


def user(text: str) -> Json:
    return {"role": "user", "content": text}


def _object(**types: str) -> Json:
    properties = {name: {"type": kind} for name, kind in types.items()}
    return {"type": "object", "properties": properties, "required": list(types), "additionalProperties": False}


def tool(name: str, description: str, /, **types: str) -> Json:
    parameters = _object(**types)
    del parameters["additionalProperties"]  # Some upstreams reject it in a tool.
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def tool_round(number: int, name: str, arguments: Json, result: Json) -> list[Json]:
    """A call and its result, as they stand in a history."""
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": f"call{number:05}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)},
    ]


def _short(question: str, value: int) -> tuple[Json, int]:
    return {"messages": [user(f"{question} Reply with just the number.")]}, value


def _stock(rng: random.Random) -> tuple[Json, int]:
    crates, each, daily, days, back = (rng.randint(*r) for r in ((14, 29), (24, 48), (17, 33), (4, 9), (11, 39)))
    return _short(
        f"A shop has {crates} crates of {each} {rng.choice(GOODS)}. It sells {daily} a day for {days} days, "
        f"then customers bring {back} back. How many does it have now?",
        crates * each - daily * days + back,
    )


def _wages(rng: random.Random) -> tuple[Json, int]:
    rate, extra, hours, fee = (rng.randint(*r) for r in ((14, 29), (5, 12), (43, 54), (31, 89)))
    return _short(
        f"{rng.choice(NAMES)} earns ${rate} an hour for the first 40 hours of a week and ${rate + extra} for each "
        f"further hour. A fee of ${fee} is taken off. How many dollars are paid for a week of {hours} hours?",
        40 * rate + (hours - 40) * (rate + extra) - fee,
    )


def _tank(rng: random.Random) -> tuple[Json, int]:
    start, fill, leak, first, second = (rng.randint(*r) for r in ((210, 590), (21, 39), (4, 9), (12, 25), (6, 19)))
    return _short(
        f"A tank holds {start} litres and leaks {leak} litres a minute all the time. A pump adds {fill} litres a "
        f"minute for {first} minutes and then stops. How many litres are in the tank {second} minutes after that?",
        start + fill * first - leak * (first + second),
    )


def _call(text: str, offered: Json, **arguments: object) -> tuple[Json, Json]:
    return {"messages": [user(text)], "tools": [offered]}, {"name": offered["function"]["name"], "arguments": arguments}


_PAY = tool("send_payment", "Send money to a person.", recipient="string", dollars="integer")
_ORDER = tool("order_stock", "Order units of a product.", product="string", quantity="integer")


def _pay(rng: random.Random) -> tuple[Json, Json]:
    name = rng.choice(NAMES)
    hours, rate, parts, advance = (rng.randint(*r) for r in ((12, 29), (23, 48), (41, 139), (55, 195)))
    return _call(
        f"{name} worked {hours} hours for me at ${rate} an hour and bought parts for ${parts}, which I must refund. "
        f"I already paid ${advance}. Send {name} what I still owe.",
        _PAY,
        recipient=name,
        dollars=hours * rate + parts - advance,
    )


def _order(rng: random.Random) -> tuple[Json, Json]:
    goods = rng.choice(GOODS)
    shops, each, spare, held = (rng.randint(*r) for r in ((12, 27), (14, 38), (15, 60), (45, 130)))
    return _call(
        f"Each of our {shops} shops needs {each} {goods}, and we want {spare} more as spares. We already have {held}. "
        f"Order the {goods} that are missing.",
        _ORDER,
        product=goods,
        quantity=shops * each + spare - held,
    )


def _structured(text: str, **expected: int) -> tuple[Json, Json]:
    schema = {"name": "result", "strict": True, "schema": _object(**dict.fromkeys(expected, "integer"))}
    return {
        "messages": [user(f"{text} Reply in JSON with the keys {', '.join(expected)}.")],
        "response_format": {"type": "json_schema", "json_schema": schema},
    }, expected


def _invoice(rng: random.Random) -> tuple[Json, Json]:
    first, second = rng.sample(GOODS, 2)
    a, price_a, b, price_b, voucher, shipping = (
        rng.randint(*r) for r in ((6, 19), (13, 47), (3, 9), (21, 68), (15, 45), (7, 14))
    )
    subtotal = a * price_a + b * price_b
    return _structured(
        f"An order has {a} {first} at ${price_a} each and {b} {second} at ${price_b} each. The total is the subtotal, "
        f"less a voucher of ${voucher}, plus ${shipping} for shipping.",
        subtotal=subtotal,
        total=subtotal - voucher + shipping,
    )


def _packing(rng: random.Random) -> tuple[Json, Json]:
    hourly, hours, broken, box = (rng.randint(*r) for r in ((31, 69), (6, 12), (11, 29), (12, 24)))
    full, left = divmod(hourly * hours - broken, box)
    return _structured(
        f"A factory makes {hourly} {rng.choice(GOODS)} an hour for {hours} hours. It throws away {broken} of them "
        f"and packs the rest in boxes of {box}.",
        full_boxes=full,
        left_over=left,
    )


def _after(text: str, offered: Json, arguments: Json, result: Json, value: int) -> tuple[Json, int]:
    messages = [user(text), *tool_round(1, offered["function"]["name"], arguments, result)]
    return {"messages": messages, "tools": [offered]}, value


def _paid(rng: random.Random) -> tuple[Json, int]:
    name = rng.choice(NAMES)
    dollars, before, fee, weekly, weeks = (
        rng.randint(*r) for r in ((120, 480), (1500, 2900), (3, 19), (65, 145), (3, 6))
    )
    return _after(
        f"Send {name} ${dollars}. Then tell me how much I will have left once I have paid that, its fee, "
        f"and {weeks} weeks of rent at ${weekly} a week.",
        _PAY,
        {"recipient": name, "dollars": dollars},
        {"status": "sent", "balance_before_payment": before, "fee": fee},
        before - dollars - fee - weekly * weeks,
    )


def _ordered(rng: random.Random) -> tuple[Json, int]:
    goods = rng.choice(GOODS)
    quantity, price, shipping, credit = (rng.randint(*r) for r in ((14, 39), (17, 58), (21, 49), (55, 140)))
    return _after(
        f"Order {quantity} {goods}. Then tell me what I owe for them, with shipping, after my credit of ${credit}.",
        _ORDER,
        {"product": goods, "quantity": quantity},
        {"status": "ordered", "unit_price": price, "shipping_for_order": shipping},
        quantity * price + shipping - credit,
    )


_MAKERS: dict[str, tuple[Callable[[random.Random], tuple[Json, Any]], ...]] = {
    "answer": (_stock, _wages, _tank),
    "call": (_pay, _order),
    "json": (_invoice, _packing),
    "after_tool": (_paid, _ordered),
}
