"""Puts names and text from other programs into messages."""

from collections.abc import Collection

_EXAMPLES = 5
_LONGEST_TEXT = 2000


def printable(text: str) -> str:
    """`text`, shortened, with its control characters escaped so that no terminal obeys them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:_LONGEST_TEXT])


def some_of(names: Collection[str]) -> str:
    shown = sorted(names)[:_EXAMPLES]
    return printable(", ".join(shown)) + (", ..." if len(names) > len(shown) else "")
