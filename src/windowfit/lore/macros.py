"""Expands `{{macros}}`. The value of a macro is never parsed again, so expansion always terminates."""

import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from random import Random

from windowfit.lore.macro_syntax import CASE_CONVERTERS, Macro, MacroBlock, MacroNode, parse_macros

_MAX_ENTRY_OUTPUT_CHARS = 200_000
# Work is measured in characters: each produced character costs 1, and the two constants below price the rest.
_MAX_REPLY_WORK_CHARS = 5_000_000
_OPERATION_WORK_CHARS = 20  # One macro or one die.
_PARSED_CHARS_PER_WORK_CHAR = 4
_MAX_NESTING_DEPTH = 30
_MAX_DICE_COUNT = 1000
_DEFAULT_RANDOM_MAX = 100

_VARIABLE_ACCESS = re.compile(r"(?P<action>getvar|incvar|decvar)::(?P<name>[\w.-]+)", re.I | re.A)
_VARIABLE_ASSIGNMENT = re.compile(r"(?P<action>setvar|addvar)::(?P<name>[\w.-]+)::(?P<value>.*)", re.I | re.A | re.S)
_RANDOM_RANGE = re.compile(r"random(?::(?P<start>-?[0-9]{1,15}):(?P<end>-?[0-9]{1,15}))?", re.I | re.A)
_RANDOM_CHOICE = re.compile(r"(?:random|pick)(?P<colons>::?)(?P<options>.+)", re.I | re.A | re.S)
_DICE_ROLL = re.compile(
    r"roll[: ]+(?:(?P<count>[0-9]{0,9})d)?(?P<sides>[1-9][0-9]{0,8})(?P<modifier>[+-][0-9]{1,9})?", re.I | re.A
)
_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_CONDITION_TOKEN = re.compile(r'"[^"]*"|\'[^\']*\'|“[^“”]*”|&&|\|\||[=!<>]=|[<>!]|[^\s=!<>&|]+')

# This private-use character replaces each macro in a condition, so that its value is never parsed as an operator.
_PLACEHOLDER = "\ue000"
_OPENING_QUOTES = ('"', "'", "“")
_FALSE_VALUES = ("", "0", "false", "no", "off", "null")
_ORDER_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
# Whether each macro strips the white space before it, and after it.
_TRIM_MACROS = {"trim": (True, True), "trimstart": (False, True), "trimend": (True, False)}
_TIME_FORMATS = {
    "date": "%Y-%m-%d",
    "time": "%H:%M",
    "datetime": "%Y-%m-%d %H:%M",
    "isotime": "%H:%M",
    "isodate": "%Y-%m-%d",
}
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


class MacroLimitError(Exception):
    """An expansion exceeds a limit. The message completes the sentence "Its macros ..."."""


def build_time_macros(now: datetime) -> dict[str, str]:
    """Return the values of the date and time macros at `now`, by name."""
    values = {name: now.strftime(time_format) for name, time_format in _TIME_FORMATS.items()}
    return values | {"weekday": _WEEKDAYS[now.weekday()]}


class MacroExpander:
    """Expands the entries of one reply, which share one work limit. `constants` are the macros with fixed values."""

    def __init__(self, constants: Mapping[str, str]) -> None:
        self.constants = {"newline": "\n", "noop": "", **{name.lower(): value for name, value in constants.items()}}
        self.remaining_work_chars = _MAX_REPLY_WORK_CHARS

    def expand(self, text: str, variables: dict[str, str], create_rng: Callable[[], Random]) -> str:
        """Return `text` expanded and stripped, and apply its writes to `variables`.

        Raise `MacroLimitError`, with `variables` unchanged, if the expansion exceeds a limit.
        """
        if "{{" not in text:
            return text.strip()
        expansion = _MacroExpansion(self, variables, create_rng)
        expansion.charge_work(len(text) // _PARSED_CHARS_PER_WORK_CHAR + _OPERATION_WORK_CHARS * text.count("{{"))
        expanded_text = expansion.expand_nodes(parse_macros(text), depth=0).strip()
        variables.update(expansion.writes)
        return expanded_text


class _MacroExpansion:
    """The expansion of one entry. It buffers variable assignments in `writes`."""

    def __init__(self, expander: MacroExpander, variables: Mapping[str, str], create_rng: Callable[[], Random]) -> None:
        self._expander = expander
        self._variables = variables
        self._create_rng = create_rng
        self._rng: Random | None = None
        self._output_chars = 0
        self.writes: dict[str, str] = {}

    def charge_work(self, work_chars: int) -> None:
        if work_chars > self._expander.remaining_work_chars:
            raise MacroLimitError("take more work than is left of what one reply may spend on macros")
        self._expander.remaining_work_chars -= work_chars

    def _charge_output(self, text: str) -> None:
        self._output_chars += len(text)
        if self._output_chars > _MAX_ENTRY_OUTPUT_CHARS:
            raise MacroLimitError(f"produce more than {_MAX_ENTRY_OUTPUT_CHARS:,} characters")
        self.charge_work(len(text))

    def expand_nodes(self, nodes: list[MacroNode], depth: int) -> str:
        if depth > _MAX_NESTING_DEPTH:
            raise MacroLimitError(f"nest more than {_MAX_NESTING_DEPTH} deep")
        parts: list[str] = []
        is_stripping_after = False
        for node in nodes:
            if isinstance(node, str):
                part = node
            elif isinstance(node, MacroBlock):
                part = self._expand_block(node, depth + 1)
            elif node.prefix in _TRIM_MACROS:
                is_stripping_before, is_stripping_after = _TRIM_MACROS[node.prefix]
                if is_stripping_before:
                    _strip_trailing_space(parts)
                continue
            else:
                part = self._expand_macro(node, depth + 1)
            if is_stripping_after:
                part = part.lstrip()
                is_stripping_after = not part
            parts.append(part)
        return "".join(parts)

    def _expand_macro(self, macro: Macro, depth: int) -> str:
        expression = self.expand_nodes(macro.children, depth)
        value = self._evaluate_macro(expression)
        if value is None:
            return "{{" + expression + "}}"
        self._charge_output(value)
        return value

    def _expand_block(self, block: MacroBlock, depth: int) -> str:
        if convert_case := CASE_CONVERTERS.get(block.kind):
            (branch,) = block.branches
            return convert_case(self.expand_nodes(branch.children, depth))
        selected_nodes: list[MacroNode] = []
        for opener, children in block.branches:
            if opener.prefix == "else" or self._evaluate_condition(opener, depth):
                selected_nodes = children
                break
        return self.expand_nodes(selected_nodes, depth)

    def _evaluate_macro(self, expression: str) -> str | None:
        """Return the value of `{{expression}}`, or None if it is not a known macro."""
        if (value := self._expander.constants.get(expression.lower())) is not None:
            return value
        if match := _VARIABLE_ACCESS.fullmatch(expression):
            return self._access_variable(match["action"].lower(), match["name"])
        if match := _VARIABLE_ASSIGNMENT.fullmatch(expression):
            self._assign_variable(match["action"].lower(), match["name"], match["value"])
            return ""
        if match := _RANDOM_RANGE.fullmatch(expression):
            minimum, maximum = sorted((int(match["start"] or 0), int(match["end"] or _DEFAULT_RANDOM_MAX)))
            return str(self._draw_integer(minimum, maximum))
        if match := _RANDOM_CHOICE.fullmatch(expression):
            options = match["options"].split("::" if match["colons"] == "::" else ",")
            return options[self._draw_integer(0, len(options) - 1)].strip()
        if match := _DICE_ROLL.fullmatch(expression):
            return self._roll_dice(int(match["count"] or 1), int(match["sides"]), int(match["modifier"] or 0))
        return "" if expression.lower().startswith("outlet::") else None  # Outlets do not nest.

    def _roll_dice(self, dice_count: int, side_count: int, modifier: int) -> str | None:
        if dice_count > _MAX_DICE_COUNT:
            return None
        self.charge_work(dice_count * _OPERATION_WORK_CHARS)
        return str(sum(self._draw_integer(1, side_count) for _ in range(dice_count)) + modifier)

    def _draw_integer(self, minimum: int, maximum: int) -> int:
        if self._rng is None:
            self._rng = self._create_rng()
        # Only `Random.random` is guaranteed to produce the same sequence in every Python version.
        return minimum + int(self._rng.random() * (maximum - minimum + 1))

    def _get_variable(self, name: str) -> str:
        return self.writes.get(name, self._variables.get(name, ""))

    def _access_variable(self, action: str, name: str) -> str:
        """Run `getvar`, `incvar` or `decvar`, and return the resulting value."""
        if action != "getvar":
            step = 1 if action == "incvar" else -1
            self.writes[name] = _format_number((_parse_number(self._get_variable(name)) or 0) + step)
        return self._get_variable(name)

    def _assign_variable(self, action: str, name: str, value: str) -> None:
        """Run `setvar` or `addvar`. `addvar` adds two numbers, and concatenates any other values."""
        if action == "addvar":
            old_value = self._get_variable(name)
            old_number = _parse_number(old_value)
            increment = _parse_number(value)
            if old_number is None or increment is None:
                value = old_value + value
            else:
                value = _format_number(old_number + increment)
        self._charge_output(value)
        self.writes[name] = value

    def _evaluate_condition(self, opener: Macro, depth: int) -> bool:
        """Return whether the condition of an `{{#if ...}}` or `{{else if ...}}` tag is true."""
        # Conditions are resolved before variables, so they do not see the writes of their own entry.
        saved_writes = self.writes
        self.writes = {}
        macro_values = iter([self.expand_nodes([node], depth) for node in opener.children if not isinstance(node, str)])
        self.writes = saved_writes

        condition = "".join(
            node.replace(_PLACEHOLDER, "") if isinstance(node, str) else _PLACEHOLDER for node in opener.children
        )
        keywords = ("#if",) if opener.prefix.startswith("#") else ("else", "if")
        tokens = _CONDITION_TOKEN.findall(condition)[len(keywords) :]
        # No short circuit: every clause has to consume its own `macro_values`.
        results = [
            [self._evaluate_clause(clause, macro_values) for clause in _split_tokens(conjunction, "&&")]
            for conjunction in _split_tokens(tokens, "||")
        ]
        return any(map(all, results))

    def _evaluate_clause(self, tokens: list[str], macro_values: Iterator[str]) -> bool:
        """Evaluate `[!] operand` or `[!] operand operator operand`. Any other form is false before negation."""
        is_negated = tokens[:1] == ["!"]
        if is_negated:
            tokens = tokens[1:]
        match [self._resolve_operand(token, macro_values) for token in tokens]:
            case [value]:
                is_true = value.strip().lower() not in _FALSE_VALUES
            case [left, _, right]:
                _, operator_token, right_token = tokens
                # On the right, an unquoted word that names no value is a string literal.
                if not right and right_token.isalpha() and right_token not in self._variables:
                    right = right_token
                is_true = _compare_values(left.strip().lower(), operator_token.lower(), right.strip().lower())
            case _:
                is_true = False
        return is_true != is_negated

    def _resolve_operand(self, token: str, macro_values: Iterator[str]) -> str:
        is_quoted = token.startswith(_OPENING_QUOTES)
        if is_quoted or _PLACEHOLDER in token:
            return re.sub(_PLACEHOLDER, lambda _: next(macro_values), token[1:-1] if is_quoted else token)
        if token.lower() == "true" or _parse_number(token) is not None:
            return token
        name = token.removeprefix("getvar::").removeprefix("var:")
        value = self._expander.constants.get(token.lower(), self._variables.get(name, ""))
        self.charge_work(len(value))
        return value


def _strip_trailing_space(parts: list[str]) -> None:
    """Remove the white space at the end of the concatenation of `parts`, in place."""
    while parts:
        if stripped := parts.pop().rstrip():
            parts.append(stripped)
            return


def _split_tokens(tokens: list[str], separator: str) -> list[list[str]]:
    groups: list[list[str]] = [[]]
    for token in tokens:
        if token == separator:
            groups.append([])
        else:
            groups[-1].append(token)
    return groups


def _compare_values(left: str, operator_token: str, right: str) -> bool:
    """Return the result of a comparison. An unknown operator, or ordering a non-number, is false."""
    left_number = _parse_number(left)
    right_number = _parse_number(right)
    if compare := _ORDER_OPERATORS.get(operator_token):
        return left_number is not None and right_number is not None and bool(compare(left_number, right_number))
    is_equal = left == right or (left_number is not None and left_number == right_number)
    if operator_token in ("==", "is"):
        return is_equal
    if operator_token == "!=":
        return not is_equal
    return operator_token == "contains" and right in left


def _parse_number(text: str) -> float | None:
    """Return the finite decimal number in `text`, or None."""
    text = text.strip()
    if not _NUMBER.fullmatch(text):
        return None
    number = float(text)
    return number if math.isfinite(number) else None


def _format_number(number: float) -> str:
    return str(int(number)) if number % 1 == 0 else repr(number)
