"""Seeded text, with the escapes and non-ASCII characters that make real JSON slower to read than a run of x."""

import string
from random import Random

VOCABULARY = """the a of to and is in that it for so if we need then first but not with this should check file test
value error function returns because remainder request handler config import timeout 37 0.25 naïve → 文件"""
SIGNS = (",", ".", ".\n\n", ":\n    ", "()", ' "name"', " {", "}\n", " `src/app.py`", " \\d+", "\t")
WORDS = [*(" " + word for word in VOCABULARY.split()), *SIGNS]


def tokens(rng: Random, count: int, words: int = 1) -> list[str]:
    return ["".join(rng.choices(WORDS, k=words)) for _ in range(count)]


def prose(rng: Random, chars: int) -> str:
    return "".join(rng.choices(WORDS, k=chars // 3))[:chars]


def identifier(rng: Random, prefix: str) -> str:
    return prefix + "".join(rng.choices(string.ascii_letters + string.digits, k=32))
