"""Changing attributes for the length of an experiment."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ..isolation.policy import ISOLATION


@contextmanager
def overridden(owners: Iterable[Any], **values: Any) -> Iterator[None]:
    """Set these attributes on each owner. Afterwards one that came from the class comes from the class again."""
    tables = [vars(owner) for owner in owners]
    before = [{name: table[name] for name in values if name in table} for table in tables]
    for table in tables:
        table.update(values)
    try:
        yield
    finally:
        for table, own in zip(tables, before, strict=True):
            for name in values:
                table.pop(name, None)
            table.update(own)


def isolation_off(model: Any) -> AbstractContextManager[None]:
    """An isolated model runs as it would have untouched."""
    return overridden([vars(m)[ISOLATION] for m in model.modules() if ISOLATION in vars(m)], removed=True)
