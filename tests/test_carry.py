"""What goes back to the model of its own reasoning."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unstall.core.carry import Carry, without_last_fragment

WORK = " ".join(f"Step {n} gives {n * n}." for n in range(400))


def carried(*thoughts, limit=32_000):
    carry = Carry(limit)
    for thought in thoughts:
        carry = carry.adding(thought)
    return carry.text


def test_ordinary_reasoning_goes_back_whole():
    table = "| a | b |\n|" + "-" * 60 + "|\nif a < b and c > d: x = [0, 0, 0, 0] <div>"
    assert carried(WORK + table) == WORK + table


def test_past_the_limit_the_start_and_mostly_the_end_are_kept():
    start, end = carried(WORK, limit=1000).split("\n[...]\n")
    assert WORK.startswith(start) and WORK.endswith(end) and len(end) > 3 * len(start) > 0


@given(st.lists(st.text("ab <>|/think\n", max_size=400), max_size=3), st.integers(0, 300))
def test_the_limit_always_holds(thoughts, limit):
    assert len(carried(*thoughts, limit=limit)) <= limit


@pytest.mark.parametrize(
    "token",
    [
        "</think>",
        "<THINKING>",
        "<|im_end|>",
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
        "[/INST]",
        "<start_of_turn>",
        "</s>",
    ],
)
def test_special_tokens_are_defused(token):
    assert carried(f"one{token}two") == "one two"
    assert token not in carried(f"one{token[:3]}{token}{token[3:]}two")


@pytest.mark.parametrize("junk", ["!" * 5000, "a" * 5000, "a" * 20, "ha" * 4000, "\n \n" * 50, ". . . ."])
def test_junk_is_not_carried(junk):
    assert carried(junk) == ""


@pytest.mark.parametrize("after", ["", " So it is 42."])
def test_a_loop_is_carried_once(after):
    result = carried(f"{WORK} " + "Wait, let me check that again. " * 500 + after)
    assert result.startswith(WORK) and result.endswith(after) and result.count("check that") == 1


def test_the_same_text_never_goes_twice():
    paragraph = WORK[:200]
    assert carried(WORK, WORK) == carried(WORK, WORK[:900]) == carried(WORK[:900], WORK) == WORK
    assert carried(f"{paragraph}\n\nOne.", f"{paragraph}\n\nTwo.") == f"{paragraph}\n\nOne.\n\nTwo."


@pytest.mark.parametrize(
    ("whole", "fragment"),
    [
        ("It is 3.5 each.", " So 2 cost 7.0"),
        ("One.", " It is 12."),
        ("- one\n", "- tw"),
        ("\u597d\u3002", "\u6240\u4ee5"),
        ("Done. Is it?", ""),
        ("\nNo sentence has ended", ""),
        ("Start. " + "a long run of words " * 20, ""),
    ],
)
def test_only_a_short_last_fragment_is_dropped(whole, fragment):
    assert without_last_fragment(whole + fragment) == whole
