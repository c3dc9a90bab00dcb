"""Why a row cannot be used and how to mend it, and the limits of what is read."""

from dataclasses import dataclass

from drafthead.errors import InputError

MAX_RECORD = 16_000_000  # characters
MAX_NESTING = 100
# Between two usable rows. A spreadsheet may save all of its 1,048,576 rows, however many are empty.
MAX_GAP_ROWS, MAX_GAP_CHARACTERS = 1_100_000, 8 * MAX_RECORD

NOT_JSON, NOT_UTF8, BAD_CELLS = "not valid JSON", "not UTF-8 text", "cells that do not fit the header"
NO_LAYOUT, BLANK_PROMPT, NOT_TEXT = "no known layout", "blank prompt", "content that is not text"
BAD_ROLE, BAD_TOOL, TOO_BIG = "message without a known role", "unreadable tool or call", "too long or too deeply nested"
CURES = {
    NOT_JSON: "Mend or delete that line. A file that is not JSON must end in .csv, .tsv or .txt.",
    NOT_UTF8: 'Save the file as UTF-8 (in a spreadsheet, "CSV UTF-8").',
    BAD_CELLS: "Put quotes around a cell that holds the separator or a quote, and double the quotes within it.",
    NO_LAYOUT: "Give each record a key, or the table a header, named `prompt`, `messages` or `text`.",
    BLANK_PROMPT: "Give every row a user message, and every user message some text.",
    NOT_TEXT: "Give a prompt as one string, `messages` and `turns` as lists, and content as a string or text parts.",
    BAD_ROLE: "Give each message a `role`: system, user, assistant or tool.",
    BAD_TOOL: "Write each tool and each call as a JSON object with a `name`.",
    TOO_BIG: f"Keep a record within {MAX_RECORD:,} characters and {MAX_NESTING} levels.",
}


class Unusable(Exception):
    """Its one argument is a key of CURES. A file's reader yields it in place of a record, and goes on."""


@dataclass
class Gap:
    """What has been read since the last usable row. It is bounded, as a small gzip file can unpack without end."""

    source: str
    behind: str = ""  # the place of that row
    rows: int = 0
    characters: int = 0

    def widen(self, rows: int, characters: int) -> None:
        self.rows += rows
        self.characters += characters
        if self.rows > MAX_GAP_ROWS or self.characters > MAX_GAP_CHARACTERS:
            size = f"{MAX_GAP_ROWS:,} rows" if self.rows > MAX_GAP_ROWS else f"{MAX_GAP_CHARACTERS:,} characters"
            where = f"behind {self.behind}" if self.behind else f"at the start of {self.source}"
            raise InputError(f"Nothing can be used in over {size} {where}", "Delete the empty or broken rows there.")

    def close(self, place: str) -> None:
        self.behind = place
        self.rows = self.characters = 0


def too_long(place: str) -> InputError:
    """This ends the file, as the search for the next record could take any time."""
    return InputError(
        f"{place}: no record ends within {MAX_RECORD:,} characters",
        "Shorten or delete that record, or close its open quote or bracket.",
    )
