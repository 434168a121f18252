"""A typed rule -> a checked tree, which can be evaluated or written out as PyTorch. It is never run as Python.

A rule has no loop and no call, and is short, so its cost is bounded. `and`, `or`, `not` and `if` do not work on
tensors, so the tree has `&`, `|`, `~` and `where` in their place.

>>> rule = parse("0 if i < 2 or i == 3 else i", ["i"])
>>> print(rule.source)
torch.where((i < 2) | (i == 3), 0, i)
>>> rule.evaluate({"i": np.arange(5)})
array([0, 0, 2, 0, 4])
"""

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from packing.lab import PackingError

LONGEST = 200  # characters
LARGEST_NUMBER = 1_000_000
LISTS = ("example", "cu_seqlens", "token")
CONSTANTS = ("window", "prefix")

_AS_TYPED = str.maketrans({"−": "-", "–": "-", "×": "*", "≤": "<=", "≥": ">=", "≠": "!=", "\xa0": " "})
_ARITHMETIC = {ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply}
_DIVISIONS = {ast.FloorDiv: np.floor_divide, ast.Mod: np.mod}
_LOGIC = {ast.BitAnd: np.logical_and, ast.BitOr: np.logical_or}
_ORDER = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_COMPARISONS = {**_ORDER, ast.Eq: operator.eq, ast.NotEq: operator.ne}
_BINARY: dict[type, Callable[[Any, Any], Any]] = {**_ARITHMETIC, **_DIVISIONS, **_LOGIC, **_COMPARISONS}  # type: ignore[dict-item]
_ALLOWED = "A rule may have names, whole numbers, list[index], + - * // %, comparisons, and, or, not, and if … else."
_PAST_THE_END = {
    "token": "Do not shift the labels: the model does that itself.",
    "cu_seqlens": "It takes an example's number, such as example[i].",
}


@dataclass(frozen=True)
class Rule:
    """A whole rule, or a part of one."""

    tree: ast.expr
    is_condition: bool  # true or false, and not a number

    @property
    def names(self) -> set[str]:
        return {node.id for node in ast.walk(self.tree) if isinstance(node, ast.Name)} - {"torch"}

    @property
    def is_tensor(self) -> bool:
        return bool(self.names - set(CONSTANTS))

    @property
    def source(self) -> str:
        return ast.unparse(self.tree)

    def as_condition(self) -> "Rule":
        return self if self.is_condition else Rule(ast.Compare(self.tree, [ast.NotEq()], [ast.Constant(0)]), True)

    def as_number(self) -> "Rule":
        return Rule(ast.BinOp(ast.Constant(1), ast.Mult(), self.tree), False) if self.is_condition else self

    def evaluate(self, values: Mapping[str, Any]) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.asarray(_value_of(self.tree, values))


def parse(text: str, indices: Sequence[str]) -> Rule:
    """`indices` are the names that this rule has besides the lists and the constants."""
    if len(text) > LONGEST:
        raise PackingError(f"A rule has at most {LONGEST} characters.")
    text = text.translate(_AS_TYPED).strip()
    if not text:
        raise PackingError("This rule is empty.")
    try:
        tree = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError):
        advice = "Write one Python expression, with == to compare, and with “and”, “or” and “not” as words."
        raise PackingError(f"This is not a whole expression yet. {advice}") from None
    return _Checker((*indices, *CONSTANTS)).visit(tree)


class _Checker(ast.NodeVisitor):
    """Builds a new tree. A kind of node that has no method here is refused."""

    def __init__(self, numbers: Sequence[str]) -> None:
        self._numbers = numbers

    def generic_visit(self, node: ast.AST) -> Rule:
        raise PackingError(f"“{ast.unparse(node)}” is not allowed. {_ALLOWED}")

    def _number(self, node: ast.expr) -> ast.expr:
        return self.visit(node).as_number().tree

    def visit_Constant(self, node: ast.Constant) -> Rule:
        if not isinstance(node.value, int):
            return self.generic_visit(node)
        if node.value > LARGEST_NUMBER:
            raise PackingError(f"A number in a rule is at most {LARGEST_NUMBER:,}.")
        return Rule(ast.Constant(node.value), isinstance(node.value, bool))

    def visit_Name(self, node: ast.Name) -> Rule:
        if node.id in LISTS:
            raise PackingError(f"{node.id} is a list. Pick one value of it, as in {node.id}[0].")
        if node.id == "position":
            raise PackingError("One rule cannot use another. A position is 0 where i == cu_seqlens[example[i]].")
        if node.id not in self._numbers:
            raise PackingError(f"This rule has no “{node.id}”. It has {', '.join([*self._numbers, *LISTS])}.")
        return Rule(ast.Name(node.id), False)

    def visit_Subscript(self, node: ast.Subscript) -> Rule:
        if not isinstance(node.value, ast.Name) or node.value.id not in LISTS:
            raise PackingError(f"“{ast.unparse(node.value)}” is no list. The lists are {', '.join(LISTS)}.")
        return Rule(ast.Subscript(ast.Name(node.value.id), self._number(node.slice)), False)

    def visit_BinOp(self, node: ast.BinOp) -> Rule:
        if type(node.op) in _ARITHMETIC or type(node.op) in _DIVISIONS:
            return Rule(ast.BinOp(self._number(node.left), node.op, self._number(node.right)), False)
        if type(node.op) not in _LOGIC:
            return self.generic_visit(node)
        sides = [self.visit(node.left), self.visit(node.right)]
        if not all(side.is_condition for side in sides):
            raise PackingError("& and | bind more tightly than a comparison. Add brackets, or write “and” and “or”.")
        return _joined(sides, node.op)

    def visit_BoolOp(self, node: ast.BoolOp) -> Rule:
        sides = [self.visit(value) for value in node.values]
        if not all(side.is_condition for side in sides):  # Python would give one of the numbers
            raise PackingError("Each side of “and” and “or” must be a comparison, such as prefix > 0.")
        return _joined(sides, ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr())

    def visit_Compare(self, node: ast.Compare) -> Rule:
        if not all(type(each) in _COMPARISONS for each in node.ops):
            return self.generic_visit(node)
        pairs = zip(pairwise(map(self._number, [node.left, *node.comparators])), node.ops, strict=True)
        return _joined([Rule(ast.Compare(left, [op], [right]), True) for (left, right), op in pairs], ast.BitAnd())

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Rule:
        if isinstance(node.op, ast.USub | ast.UAdd):
            number = self._number(node.operand)
            return Rule(ast.UnaryOp(node.op, number) if isinstance(node.op, ast.USub) else number, False)
        operand = self.visit(node.operand)
        if isinstance(node.op, ast.Invert) and not operand.is_condition:
            return self.generic_visit(node)
        return Rule(ast.UnaryOp(ast.Invert() if operand.is_tensor else ast.Not(), operand.as_condition().tree), True)

    def visit_IfExp(self, node: ast.IfExp) -> Rule:
        test, sides = self.visit(node.test).as_condition(), [self.visit(node.body), self.visit(node.orelse)]
        is_condition = all(side.is_condition for side in sides)
        first, second = (side.tree if is_condition else side.as_number().tree for side in sides)
        return Rule(_call("where", _as_tensor(test).tree, first, second), is_condition)


def _joined(conditions: list[Rule], op: ast.operator) -> Rule:
    return reduce(lambda left, right: Rule(ast.BinOp(left.tree, op, right.tree), True), conditions)


def _as_tensor(rule: Rule) -> Rule:
    return rule if rule.is_tensor else Rule(_call("as_tensor", rule.tree), rule.is_condition)


def _call(function: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(ast.Name("torch"), function), list(arguments), [])


def _value_of(node: ast.expr, values: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(value):
            return np.asarray(value)
        case ast.Name(name):
            return np.asarray(values[name])
        case ast.Subscript(ast.Name(name), index):
            return _picked(name, values[name], _value_of(index, values))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            second = _value_of(right, values)
            if type(op) in _DIVISIONS and (second == 0).any():
                raise PackingError(f"This divides by “{ast.unparse(right)}”, which can be 0.")
            return _BINARY[type(op)](_value_of(left, values), second)
        case ast.UnaryOp(op, operand):
            return (np.negative if isinstance(op, ast.USub) else np.logical_not)(_value_of(operand, values))
        case ast.Call(ast.Attribute(_, "where"), arguments):
            return np.where(*(_value_of(each, values) for each in arguments))
        case ast.Call(_, [argument]):
            return _value_of(argument, values)
    raise AssertionError(node)


def _picked(name: str, entries: np.ndarray, indices: np.ndarray) -> np.ndarray:
    outside = indices[(indices >= len(entries)) | (indices < -len(entries))]
    if outside.size:
        raise PackingError(
            f"This asks for {name}[{outside.flat[0]}], but {name} has only the places 0 to {len(entries) - 1}. "
            + _PAST_THE_END.get(name, "Every part of a rule is worked out for every token, even after an “if”.")
        )
    return entries[indices]
