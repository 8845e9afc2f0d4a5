"""Reads CSV tables as people and spreadsheets save them: with titles, blank rows and any usual delimiter."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from autotune.errors import InputError

_LARGEST_FILE = 64 << 20


class Table:
    """The header and the rows of a CSV file, read one row at a time."""

    def __init__(self, lines: Sequence[str], header_index: int) -> None:
        self.delimiter = max(",;\t|", key=lines[header_index].count)
        self._lines_before = header_index
        self._reader = csv.reader(
            (f"{line}\n" for line in lines[header_index:]),
            delimiter=self.delimiter,
            skipinitialspace=self.delimiter != "\t",
        )
        self.header: list[str] = []

    @property
    def line(self) -> int:
        """The file's line number for the row that was read last."""
        return self._lines_before + self._reader.line_num

    def read_header(self) -> None:
        """Take the first row as the header."""
        self.header = next(self._reader)

    def rows(self) -> Iterator[list[str]]:
        """Yield each row's cells, stripped, one for each column. Blank rows and repeats of the header are skipped."""
        columns, width = len(self.header), 0
        for cells in self._reader:
            stripped = [cell.strip() for cell in cells]
            if not any(stripped) or cells == self.header:
                continue
            width = width or max(len(cells), columns)  # every row may end in a separator
            if any(stripped[columns:]) or len(cells) != width:
                raise InputError(f"It has {len(cells)} cells under {columns} columns. Check its separators and quotes.")
            yield stripped[:columns]


def is_totals(label: str) -> bool:
    """Return whether a row's label marks it as a spreadsheet's row of totals."""
    return label.lower() in ("total", "sum")


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise InputError(f"{path} is larger than {_LARGEST_FILE >> 20} MiB. Split it into smaller files.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check its path.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None


@contextmanager
def open_table(path: Path, header_pattern: str, columns: str) -> Iterator[Table]:
    """Open a CSV file. An `InputError` raised inside the block gets the file's name and the current line.

    Args:
        path: The file.
        header_pattern: A regular expression, in any letter case. The first line that matches is the header.
        columns: The columns that the file needs, for the error when no line matches.
    """
    lines = _read_text(path).split("\n")
    header = re.compile(header_pattern, re.IGNORECASE)
    header_index = next((index for index, line in enumerate(lines) if header.search(line)), None)
    if header_index is None:
        raise InputError(f"{path} has no header row. It needs the columns {columns}.")
    table = Table(lines, header_index)
    try:
        table.read_header()
        yield table
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}, line {table.line}: {error}") from None
