"""LaTeX -> MathML. The converter does not escape what it is given, so only numbers are ever filled in."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from string import Template
from typing import Any

from latex2mathml.converter import convert
from markupsafe import Markup

from .markup import tag

_MOST_TERMS = 5


@dataclass(frozen=True)
class Terms:
    """Numbers with a sign between them, each written into the pattern. A long list loses its middle."""

    numbers: Sequence[Any]
    between: str = "+"
    pattern: str = "$x"


def typeset(latex: str, /, is_inline: bool = False, **numbers: Any) -> Markup:
    r"""`$name` stands for a number, or for `Terms`. \class{term-x}{...} links a term to the cells of that class."""
    filled = Template(latex).substitute({name: _written(value) for name, value in numbers.items()})
    return Markup(convert(filled if is_inline else rf"\displaystyle {filled}"))


def formula(name: str, about: Any, *parts: str, **numbers: Any) -> Markup:
    """A formula beside a figure. A narrow screen breaks it between its parts. A lesson's step shows it by its name."""
    maths = tag("div.maths", *(typeset(part, **numbers) for part in parts), tabindex=0)
    return tag("div.formula", maths, tag("small", about), data_formula=name)


def _written(value: Any) -> str:
    r"""
    >>> _written(2048), _written(-0.126), _written(Terms([2, 3], pattern="$x^2"))
    ('\\text{2,048}', '-\\text{0.13}', '\\text{2}^2 + \\text{3}^2')
    """
    if isinstance(value, Terms):
        shown = [*value.numbers] if len(value.numbers) <= _MOST_TERMS else [*value.numbers[:3], None, value.numbers[-1]]
        terms = (r"\cdots" if x is None else Template(value.pattern).substitute(x=_written(x)) for x in shown)
        return f" {value.between} ".join(terms)
    if not isinstance(value, Real):
        raise TypeError(f"A formula takes only numbers, and not {type(value).__name__}.")
    digits = f"{value:,}" if isinstance(value, Integral) else f"{value:z,.2f}"
    return rf"{'-' * digits.startswith('-')}\text{{{digits.lstrip('-')}}}"
