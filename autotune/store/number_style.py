"""Reads the decimal marks and thousands separators of one table, and never guesses which is which."""

import re

from autotune.errors import InputError

_OTHER_MARK = {",": ".", ".": ","}
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(?P<separator>[,.'\s])\d{3}(?P<more>(?:\1\d{3})*(?:(?!\1)[,.]\d+)?)")


class NumberStyle:
    """How one file writes numbers, as far as its cells have shown. A file has one decimal mark."""

    def __init__(self, delimiter: str) -> None:
        self._delimiter = delimiter
        self._decimal_mark: str | None = None
        self._separator: str | None = None

    def plain(self, name: str, cell: str) -> str:
        """Return a cell of the column `name` with a decimal point, and without thousands separators."""
        number = self._ungrouped(name, cell)
        for mark in _OTHER_MARK:
            if mark in number:
                self._decimal_mark = self._decimal_mark or mark
                if mark != self._decimal_mark:
                    raise _ambiguous(name, cell)
        return number.replace(",", ".")

    def _ungrouped(self, name: str, cell: str) -> str:
        """Remove thousands separators. The comma in 1,300 counts as one only after a cell such as 1,300.25."""
        if not (grouped := _GROUPED.fullmatch(cell)):
            return cell
        separator = grouped["separator"]
        if separator not in _OTHER_MARK:
            return cell.replace(separator, "")
        if not grouped["more"] and separator != self._separator:
            if separator == self._delimiter:
                raise _ambiguous(name, cell)
            return cell
        if separator == self._decimal_mark:
            raise _ambiguous(name, cell)
        self._separator, self._decimal_mark = separator, _OTHER_MARK[separator]
        return cell.replace(separator, "")


def _ambiguous(name: str, cell: str) -> InputError:
    return InputError(f"{name} {cell!r} is ambiguous. Use one decimal mark and no thousands separators.")
