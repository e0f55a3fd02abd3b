"""Translates the JavaScript patterns of lorebooks to the syntax of the `regex` module.

The parser rejects constructs that are known to backtrack excessively. It also extracts literals that every match must
contain, so that a pattern is compiled and run only when one of them occurs in the text.
"""

import re
from dataclasses import dataclass
from itertools import pairwise
from math import inf

import regex

_MAX_PATTERN_CHARS = 1000
_MAX_GROUP_DEPTH = 25
_MAX_ATOMS = 5000  # After counted repeats are unrolled, as `regex` does when it compiles.
_MAX_REPEAT_COUNT = 2**31
_MAX_WILDCARD_RUNS = 2
_CONTROL_CHARACTER_COUNT = 32  # `\cX` is the code of X modulo this number.

_WORD = "0-9A-Za-z_"
_SPACE = r"\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"
_LINE_END = r"\n\r\u2028\u2029"
_ANY_CHARACTER = r"[\x00-\U0010ffff]"
_CLASS_ESCAPES = {
    "d": "[0-9]",
    "D": "[^0-9]",
    "w": f"[{_WORD}]",
    "W": f"[^{_WORD}]",
    "s": f"[{_SPACE}]",
    "S": f"[^{_SPACE}]",
}
_WILDCARD_ESCAPES = "wWSD"
_CONTROL_ESCAPES = {"t": "\t", "n": "\n", "v": "\v", "f": "\f", "r": "\r", "0": "\0", "b": "\b"}
_ANCHORS = {"^": r"\A", "$": r"\Z", r"\b": r"(?a:\b)", r"\B": r"(?!(?a:\b))"}
_MULTILINE_ANCHORS = _ANCHORS | {"^": f"(?<![^{_LINE_END}])", "$": f"(?![^{_LINE_END}])"}
_SYMBOL_BOUNDS = {"*": (0, inf), "+": (1, inf), "?": (0, 1)}

_ANCHOR = re.compile(r"[$^]|\\[bB]")
# A quantifier applies only to the last letter, so a run ends before that letter.
_ALPHANUMERIC_RUN = re.compile(r"[^\W_]+(?![*+?{])")
_GROUP_START = re.compile(r"\((?:\?(?:[:=!]|<[=!]|<(?P<name>\w+)>))?")
_QUANTIFIER = re.compile(r"(?:(?P<symbol>[*+?])|\{(?P<min>[0-9]+)(?P<comma>,(?P<max>[0-9]*))?\})\??")
_BACKREFERENCE = re.compile(r"\\(?:(?P<number>[1-9][0-9]?)|k<(?P<name>[^\W\d]\w*)>)")
_UNICODE_PROPERTY = re.compile(r"\\[pP]\{[\w=]+\}")
_HEX_ESCAPE = re.compile(
    r"(?:\\u[dD][89abAB]HH\\u[dD][c-fC-F]HH|\\uHHHH|\\xHH)|\\u\{(H{1,5}|10HHHH)\}".replace("H", "[0-9a-fA-F]")
)


class PatternError(ValueError):
    """A pattern is invalid or unsafe. The message completes the sentence "The pattern ..."."""


@dataclass(slots=True)
class PatternFragment:
    """A translated part of a pattern, with the properties that the safety checks need."""

    source: str
    literal: str = ""
    """The only text that the fragment matches, or "" if it is not a literal."""
    required_literals: tuple[str, ...] = ()
    """Every match contains one of these. Empty if none are known."""
    is_wildcard: bool = False
    r"""Whether it is a broad character class, such as `.` or `\w`."""
    is_wildcard_run: bool = False
    """Whether it is a wildcard with an unbounded quantifier, such as `.*`."""
    has_repeat: bool = False
    has_overlapping_alternatives: bool = False
    """Whether one of its alternatives is a prefix of another."""
    can_repeat: bool = True
    atom_count: int = 1


def translate_pattern(pattern: str, flags: str) -> PatternFragment:
    """Return the translation of the JavaScript `pattern` with `flags`. Raise `PatternError` if it is rejected."""
    if len(pattern) > _MAX_PATTERN_CHARS:
        raise PatternError(f"is longer than {_MAX_PATTERN_CHARS:,} characters")
    parser = _PatternParser(pattern, flags)
    fragment = parser.parse_alternation(depth=0)
    if parser.offset < len(pattern):
        raise PatternError("has a `)` with no `(`")
    group_numbers = map(str, range(1, len(parser.group_names) + 1))
    if parser.backreferences - {*parser.group_names, *group_numbers}:
        raise PatternError("refers to a group that it does not have")
    if parser.wildcard_run_count > _MAX_WILDCARD_RUNS:
        raise PatternError("has three open-ended runs such as `.*`")
    if fragment.atom_count > _MAX_ATOMS:
        raise PatternError(f"asks for more than {_MAX_ATOMS:,} repeats")
    # Version 1 supports nested sets. It also enables full case folding (ß as ss), which JavaScript lacks: hence `-f`.
    inline_flags = "i-f" if "i" in flags else ""
    sticky_anchor = r"\A" if "y" in flags else ""
    fragment.source = f"(?V1)(?{inline_flags}:{sticky_anchor}(?:{fragment.source}))"
    return fragment


class _PatternParser:
    """A recursive descent parser. Each `parse_` method consumes one construct at `offset`."""

    def __init__(self, pattern: str, flags: str) -> None:
        self._pattern = pattern
        self._flags = flags
        self.offset = 0
        self.wildcard_run_count = 0
        self.group_names: list[str] = []  # One item for each capturing group; "" if it has no name.
        self.backreferences: set[str] = set()

    def _consume_match(self, token: re.Pattern[str]) -> re.Match[str] | None:
        if match := token.match(self._pattern, self.offset):
            self.offset = match.end()
        return match

    def _consume_text(self, text: str) -> bool:
        if self._pattern.startswith(text, self.offset):
            self.offset += len(text)
            return True
        return False

    def _consume_character(self, expected: str) -> str:
        """Return the next character. At the end of the pattern, raise a `PatternError` that names `expected`."""
        if self.offset == len(self._pattern):
            raise PatternError(f"lacks {expected}")
        self.offset += 1
        return self._pattern[self.offset - 1]

    def parse_alternation(self, depth: int) -> PatternFragment:
        if depth > _MAX_GROUP_DEPTH:
            raise PatternError(f"nests more than {_MAX_GROUP_DEPTH} groups")
        alternatives = [self._parse_sequence(depth)]
        while self._consume_text("|"):
            alternatives.append(self._parse_sequence(depth))
        if len(alternatives) == 1:
            return alternatives[0]
        literals: tuple[str, ...] = ()
        if all(alternative.required_literals for alternative in alternatives):
            literals = tuple(literal for alternative in alternatives for literal in alternative.required_literals)
        fragment = _join_fragments("|", alternatives, literals)
        sources = sorted(alternative.source for alternative in alternatives)
        if any(second.startswith(first) for first, second in pairwise(sources)):
            fragment.has_overlapping_alternatives = True
        return fragment

    def _parse_sequence(self, depth: int) -> PatternFragment:
        fragments: list[PatternFragment] = []
        while self.offset < len(self._pattern) and self._pattern[self.offset] not in "|)":
            if match := self._consume_match(_ALPHANUMERIC_RUN):
                text = match.group()
                fragments.append(PatternFragment(text, text, atom_count=len(text)))
            else:
                fragments.append(self._parse_quantifier(self._parse_atom(depth)))
        if any(first.is_wildcard_run and second.is_wildcard_run for first, second in pairwise(fragments)):
            raise PatternError("has two open-ended runs such as `.*` side by side")
        return _join_fragments("", fragments, _choose_required_literals(fragments))

    def _parse_quantifier(self, atom: PatternFragment) -> PatternFragment:
        """Return `atom` with the quantifier that follows it, or unchanged if none does."""
        quantifier = self._consume_match(_QUANTIFIER)
        if not quantifier:
            return atom
        min_count, max_count = _get_quantifier_bounds(quantifier)
        if max_count < min_count or _MAX_REPEAT_COUNT < max_count < inf or not atom.can_repeat:
            raise PatternError(f"cannot take the repeat `{quantifier.group()}`")
        if max_count > 1 and atom.has_repeat:
            raise PatternError("repeats a group that holds a repeat")
        if max_count > 1 and atom.has_overlapping_alternatives:
            raise PatternError("repeats a group in which one alternative starts with another")
        is_wildcard_run = atom.is_wildcard and max_count == inf
        if is_wildcard_run:
            self.wildcard_run_count += 1
        return PatternFragment(
            atom.source + quantifier.group(),
            required_literals=atom.required_literals if min_count else (),
            is_wildcard_run=is_wildcard_run,
            has_repeat=atom.has_repeat or max_count > 1,
            has_overlapping_alternatives=atom.has_overlapping_alternatives,
            atom_count=atom.atom_count * max(min_count, 1),
        )

    def _parse_atom(self, depth: int) -> PatternFragment:
        if group_start := self._consume_match(_GROUP_START):
            return self._parse_group(group_start.group(), group_start["name"], depth)
        if _QUANTIFIER.match(self._pattern, self.offset):
            raise PatternError(f"has nothing for `{self._pattern[self.offset]}` to repeat")
        if backreference := self._consume_match(_BACKREFERENCE):
            group = backreference["number"] or backreference["name"]
            self.backreferences.add(group)
            # In JavaScript, a reference to a group that did not participate matches the empty string.
            return PatternFragment(f"(?({group})\\g<{group}>)")
        if anchor := self._consume_match(_ANCHOR):
            anchors = _MULTILINE_ANCHORS if "m" in self._flags else _ANCHORS
            return PatternFragment(anchors[anchor.group()], can_repeat=False)
        if self._consume_text("."):
            return PatternFragment(_ANY_CHARACTER if "s" in self._flags else f"[^{_LINE_END}]", is_wildcard=True)
        if self._consume_text("["):
            return self._parse_set()
        return self._parse_character()

    def _parse_group(self, prefix: str, name: str | None, depth: int) -> PatternFragment:
        """Parse the rest of a group whose `prefix`, such as `(` or `(?<=`, is already consumed."""
        if name and not name.isidentifier():
            raise PatternError("has a group whose name is no identifier")
        if prefix == "(" or name:
            self.group_names.append(name or "")
        group = self.parse_alternation(depth + 1)
        self._consume_character("a closing `)`")
        group.source = f"{prefix}{group.source})"
        group.can_repeat = prefix not in ("(?<=", "(?<!")
        if prefix in ("(?!", "(?<!"):
            group.required_literals = ()
        return group

    def _parse_character(self) -> PatternFragment:
        """Parse a character or a class escape, inside or outside a set."""
        if match := self._consume_match(_UNICODE_PROPERTY):
            try:
                regex.compile(match.group())
            except regex.error, OverflowError, ValueError:
                raise PatternError("names an unknown Unicode property") from None
            return PatternFragment(match.group(), is_wildcard=True)
        if match := self._consume_match(_HEX_ESCAPE):
            code_units = "".join(chr(int(digits, 16)) for digits in re.findall("[0-9a-fA-F]+", match.group()))
            # JavaScript writes a character above U+FFFF as a surrogate pair.
            return _create_literal(code_units.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass"))
        character = self._consume_character("a closing `]`")
        if character != "\\":
            return _create_literal(character)
        escaped = self._consume_character("a character after its last `\\`")
        if escaped in _CLASS_ESCAPES:
            return PatternFragment(_CLASS_ESCAPES[escaped], is_wildcard=escaped in _WILDCARD_ESCAPES)
        if escaped == "c":
            letter = self._consume_character("a letter after `\\c`")
            return _create_literal(chr(ord(letter) % _CONTROL_CHARACTER_COUNT))
        return _create_literal(_CONTROL_ESCAPES.get(escaped, escaped))

    def _parse_set(self) -> PatternFragment:
        is_negated = self._consume_text("^")
        members = []
        while not self._consume_text("]"):
            first = self._parse_character()
            members.append(first)
            if not self._pattern.startswith("-]", self.offset) and self._consume_text("-"):
                last = self._parse_character()
                is_range = bool(first.literal and last.literal)
                if is_range and first.literal > last.literal:
                    raise PatternError("has a range that runs backwards")
                members += [PatternFragment("-") if is_range else _create_literal("-"), last]
        if not members:
            # In JavaScript, `[^]` matches any character and `[]` matches none.
            return PatternFragment(_ANY_CHARACTER if is_negated else "(?!)", is_wildcard=is_negated)
        prefix = "[^" if is_negated else "["
        source = prefix + "".join(member.source for member in members) + "]"
        return PatternFragment(source, is_wildcard=is_negated or any(member.is_wildcard for member in members))


def _create_literal(character: str) -> PatternFragment:
    source = character if character.isalnum() else f"\\U{ord(character):08x}"
    return PatternFragment(source, character, (character,))


def _get_quantifier_bounds(quantifier: re.Match[str]) -> tuple[int, float]:
    """Return the minimum and the maximum repeat count of a match of `_QUANTIFIER`."""
    if symbol := quantifier["symbol"]:
        return _SYMBOL_BOUNDS[symbol]
    min_count = int(quantifier["min"])
    if quantifier["max"]:
        return min_count, int(quantifier["max"])
    return min_count, inf if quantifier["comma"] else min_count


def _choose_required_literals(sequence: list[PatternFragment]) -> tuple[str, ...]:
    """Return the most selective required literals in `sequence`: the set whose shortest member is the longest."""
    choices = []
    literal_run = ""
    for fragment in sequence:
        literal_run = literal_run + fragment.literal if fragment.literal else ""
        choices.append((literal_run,) if literal_run else fragment.required_literals)
    return max(choices, key=lambda literals: min(map(len, literals), default=0), default=())


def _join_fragments(
    separator: str, fragments: list[PatternFragment], required_literals: tuple[str, ...]
) -> PatternFragment:
    return PatternFragment(
        separator.join(fragment.source for fragment in fragments),
        required_literals=required_literals,
        is_wildcard_run=len(fragments) == 1 and fragments[0].is_wildcard_run,
        has_repeat=any(fragment.has_repeat for fragment in fragments),
        has_overlapping_alternatives=any(fragment.has_overlapping_alternatives for fragment in fragments),
        atom_count=sum(fragment.atom_count for fragment in fragments),
    )
