"""Reads a pattern's text, whose operators bind as Python's do."""

import difflib
import inspect
import re
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from blocksparse.patterns._library import BY_NAME
from blocksparse.patterns._pattern import MAX_LEVELS, Pattern

MAX_CHARACTERS = 10_000
_NUMBER, _NAME = r"[-+]?[0-9]+(?:_[0-9]+)*", r"[a-z_][a-z_0-9]*"
_QUOTED = r"'\w*'|\"\w*\""
_TOKEN = re.compile(rf"{_QUOTED}|{_NUMBER}(?![\w.])|[-+]?[\w.]+|\S")
_CLOSING = {"(": ")", "[": "]"}
_OPERATOR_FOR = {"not": "~", "!": "~", "and": "&", "or": "|", "+": "|"}
# Digits grouped as in 4,096, or with a space after the comma if a zero leads the next group.
_THOUSANDS = re.compile(r"(?<![\w.])[1-9][0-9]{0,2}(?:,[0-9]{3}|, 0[0-9]{2})+(?![\w.])")


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens = [(m[0].lower(), m.start()) for m in _TOKEN.finditer(text)]
        self._tokens += [("", len(text))] * 2
        self._at = 0

    def _peek(self, ahead: int = 0) -> str:
        return self._tokens[self._at + ahead][0]

    def _take(self) -> str:
        self._at += 1
        return self._peek(-1)

    def _accept(self, token: str) -> bool:
        found = self._peek() == token
        self._at += found
        return found

    def _fail(self, expected: str) -> NoReturn:
        token, position = self._tokens[self._at]
        got = repr(token[:30]) if token else "the end"
        advice = f"; write {_OPERATOR_FOR[token]} for {got}" if token in _OPERATOR_FOR else ""
        raise ValueError(
            f"expected {expected} at character {position + 1} of the pattern, got {got}{advice}"
        )

    def whole(self) -> Pattern:
        pattern = self._either(0)
        if self._peek():
            self._fail("& or |")
        return pattern

    def _either(self, level: int) -> Pattern:
        pattern = self._both(level)
        while self._accept("|"):
            pattern |= self._both(level)
        return pattern

    def _both(self, level: int) -> Pattern:
        pattern = self._operand(level)
        while self._accept("&"):
            pattern &= self._operand(level)
        return pattern

    def _operand(self, level: int) -> Pattern:
        if level > MAX_LEVELS:
            raise ValueError(f"a pattern may be nested at most {MAX_LEVELS} levels deep")
        if self._accept("~"):
            return ~self._operand(level + 1)
        if self._accept("("):
            pattern = self._either(level + 1)
            return pattern if self._accept(")") else self._fail("&, | or )")
        if not re.fullmatch(_NAME, self._peek()) or self._peek() in _OPERATOR_FOR:
            self._fail("the name of a pattern")
        return self._call(self._take(), level)

    def _list(self, item: Callable[[], Any]) -> list[Any]:
        closing, items = _CLOSING[self._take()], []
        while not self._accept(closing):
            items.append(item())
            if not self._accept(",") and self._peek() != closing:
                self._fail(f", or {closing}")
        return items

    def _number(self) -> int:
        if not re.fullmatch(_NUMBER, self._peek()) or len(self._peek()) > 30:
            self._fail("a whole number")
        return int(self._take())

    def _word(self) -> str:
        """Its quotes are optional, since a shell may have taken them."""
        if not re.fullmatch(f"{_QUOTED}|{_NAME}", self._peek()):
            self._fail("a word such as 'shift'")
        return self._take().strip("'\"")[:30]

    def _call(self, name: str, level: int) -> Pattern:
        if name == "from_function":
            raise ValueError("a from_function pattern has no text; save its Layout instead")
        if name not in BY_NAME:
            nearest = difflib.get_close_matches(name[:40], BY_NAME, 1, 0)[0]
            raise ValueError(f"there is no pattern '{name[:40]}'; the nearest is '{nearest}'")
        positional: list[Any] = []
        keywords: dict[str, Any] = {}

        def value() -> Any:
            if name == "per_head":
                return self._either(level + 1)
            return tuple(self._list(self._number)) if self._peek() in _CLOSING else self._number()

        def argument() -> None:
            if self._peek(1) == "=" and self._peek() not in keywords:
                keyword, _ = self._take(), self._take()
                keywords[keyword] = self._word() if keyword == "border" else value()
            elif keywords:
                self._fail("another keyword")
            else:
                positional.append(value())

        if self._peek() == "(":
            self._list(argument)
        signature = inspect.signature(BY_NAME[name])
        try:
            signature.bind(*positional, **keywords)
            return BY_NAME[name](*positional, **keywords)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name}({', '.join(signature.parameters)}): {error}") from None


def _doubts_about_commas(text: str) -> list[str]:
    """Advice on numbers that may have thousands separators. Raises where they surely have."""
    doubts = []
    for grouped in _THOUSANDS.findall(text):
        groups = [group.strip() for group in grouped.split(",")]
        number, apart = int("".join(groups)[:30]), ", ".join(str(int(x)) for x in groups)
        advice = (
            f"a comma separates arguments, so {grouped} is not one number: "
            f"write {''.join(groups)} for one, or {apart} for several"
        )
        # 16,384 and 8,191 look like lengths; 128,128 and 3,128 do not.
        is_round = number % 512 in (0, 511) or number % 500 in (0, 499)
        if ",0" in grouped and is_round:
            raise ValueError(advice)
        if " " in grouped or ",0" in grouped or (is_round and len(set(groups)) > 1):
            doubts.append(advice)
    return doubts


def parse(text: str) -> Pattern:
    """Reads a pattern from text, such as `str(pattern)` returns.

    Args:
        text: an expression like `causal & (window(255, 0) | sinks(4))`. Case and spacing are
            ignored, and an empty `()` may be left out.

    Returns:
        The pattern.

    Raises:
        ValueError: the text is not a valid pattern.
    """
    if not isinstance(text, str):
        raise TypeError(f"text must be a string, got {type(text).__name__}")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(
            f"a pattern's text may have at most {MAX_CHARACTERS:,} characters, got {len(text):,}"
        )
    doubts = _doubts_about_commas(text)
    try:
        pattern = _Parser(text).whole()
    except ValueError as error:
        raise ValueError("; ".join([str(error), *doubts[:1]])) from None
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=2)
    return pattern
