"""Keeping text in a CSV file from being run as a formula."""

import numbers
from typing import Any

#: A spreadsheet runs a cell that starts with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def inert(cell: Any) -> Any:
    """The cell, behind a quote if it would be written as a formula. Numbers stay numbers."""
    is_number = isinstance(cell, numbers.Number) or getattr(cell, "ndim", None) == 0
    is_formula = (isinstance(cell, str) or not is_number) and str(cell).startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell


def inert_row(row: dict[str, Any]) -> dict[str, Any]:
    """Applies `inert` to a flat row's values, and to its keys, which form the header."""
    return {inert(key): inert(cell) for key, cell in row.items()}
