"""Reads CSV tables as people and spreadsheets save them: with titles, blank rows and any usual delimiter."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path

from autotune.errors import InputError

_LARGEST_FILE = 64 << 20
_MOST_ROWS = 500_000
_MOST_COLUMNS = 2000
_MOST_TITLE_LINES = 1000
_LONGEST_LINE = 1 << 20


class Table:
    """The header and the rows of a CSV file, read one row at a time."""

    def __init__(self, header: str, lines: Iterator[str], lines_before: int) -> None:
        self.delimiter = max(",;\t|", key=header.count)
        self._lines_before = lines_before
        self._reader = csv.reader(
            chain([header], lines),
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
        if len(self.header) > _MOST_COLUMNS:
            raise InputError(f"It has more than {_MOST_COLUMNS:,} columns. Remove those that autotune does not read.")

    def rows(self) -> Iterator[list[str]]:
        """Yield each row's cells, stripped, one for each column. Blank rows and repeats of the header are skipped."""
        columns, width, count = len(self.header), 0, 0
        for cells in self._reader:
            stripped = [cell.strip() for cell in cells]
            if not any(stripped) or cells == self.header:
                continue
            width = width or max(len(cells), columns)  # every row may end in a separator
            if any(stripped[columns:]) or len(cells) != width:
                raise InputError(f"It has {len(cells)} cells under {columns} columns. Check its separators and quotes.")
            count += 1
            if count > _MOST_ROWS:
                raise InputError(f"The file has more than {_MOST_ROWS:,} rows. Split it into smaller files.")
            yield stripped[:columns]


def column_name(cell: str) -> str:
    """Return a header's cell as we name columns: in lower case, with underscores between words."""
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def is_totals(label: str) -> bool:
    """Return whether a row's label marks it as a spreadsheet's row of totals."""
    return label.lower() in ("total", "sum")


def _lines_of(path: Path) -> Iterator[str]:
    """Yield a file's lines, with composed accents, so that names which look the same are the same."""
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
        if len(content) > _LARGEST_FILE:
            raise InputError(f"{path} is larger than {_LARGEST_FILE >> 20} MiB. Split it into smaller files.")
        for line in io.TextIOWrapper(io.BytesIO(content), "utf-8-sig"):
            if len(line) > _LONGEST_LINE:
                raise InputError(f"{path} has a line of more than {_LONGEST_LINE:,} characters. Is it a table?")
            yield unicodedata.normalize("NFC", line)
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
    lines = _lines_of(path)
    for lines_before, line in enumerate(islice(lines, _MOST_TITLE_LINES)):
        if re.search(header_pattern, line, re.IGNORECASE):
            table = Table(line, lines, lines_before)
            break
    else:
        raise InputError(f"{path} has no header row. It needs the columns {columns}.")
    try:
        table.read_header()
        yield table
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}, line {table.line}: {error}") from None
