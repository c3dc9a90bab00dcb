"""The reasons why a row cannot be used, how to fix each, and the limits of what is read."""

from dataclasses import dataclass

from drafthead.errors import InputError

MAX_RECORD = 16_000_000  # characters
MAX_NESTING = 100
# Between two usable rows. A spreadsheet may save all of its 1,048,576 rows, however many are empty.
MAX_GAP_ROWS = 1_100_000
MAX_GAP_CHARACTERS = 8 * MAX_RECORD

# These are keys of `skipped` in the commands' JSON.
NOT_JSON = "not valid JSON"
NOT_UTF8 = "not UTF-8 text"
BAD_CELLS = "cells that do not fit the header"
NO_LAYOUT = "no known layout"
BLANK_PROMPT = "blank prompt"
NOT_TEXT = "content that is not text"
BAD_ROLE = "message without a known role"
BAD_TOOL = "unreadable tool or call"
TOO_BIG = "too long or too deeply nested"
MESSAGE_PER_ROW = "one message of a conversation on each row"
ONLY_COUNTS = "token counts in the place of a prompt"
RENDERED = "already rendered by a chat template"
CURES = {
    NOT_JSON: "Fix or delete that line. A file that is not JSON must end in .csv, .tsv or .txt.",
    NOT_UTF8: 'Save the file as UTF-8 (in a spreadsheet, "CSV UTF-8").',
    BAD_CELLS: "Put quotes around a cell that holds the separator or a quote, and double the quotes within it.",
    NO_LAYOUT: "Give each record a key, or the table a header, named `prompt`, `messages` or `text`.",
    BLANK_PROMPT: "Give every row a user message, and every user message some text. Media are dropped.",
    NOT_TEXT: "Give a prompt as one string, `messages` and `turns` as lists, and content as a string or text parts.",
    BAD_ROLE: "Give each message a `role`: system, user, assistant or tool.",
    BAD_TOOL: "Write each tool and each call as a JSON object with a `name`.",
    TOO_BIG: f"Keep a record within {MAX_RECORD:,} characters and {MAX_NESTING} levels.",
    MESSAGE_PER_ROW: "Group the rows by conversation, so that each record has a list of `messages`.",
    ONLY_COUNTS: "Export the log with its prompts. If these numbers are the prompts, name their column `question`.",
    RENDERED: "Give the `messages` that it was rendered from. To learn a `text` as it is, set data.regenerate=false.",
}


class Unusable(Exception):
    """A row cannot be used, for a reason in CURES. A file's reader yields this in place of the record, and goes on."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class UnappliedField(Unusable):
    """A request has a field that changes the served prompt, and that cannot be applied. The reason names the field."""

    def __init__(self, field: str, cure: str) -> None:
        super().__init__(f"`{field}` cannot be applied")
        self.cure = cure


def builtin_tool_error() -> UnappliedField:
    """Return the error for a tool, such as a web search, whose definition only its vendor's server has."""
    return UnappliedField("tools", "Only functions are read. Define a built-in tool with a `name` and `parameters`.")


@dataclass
class Gap:
    """How much was read since the last usable row. It is bounded, as a small gzip file can unpack without end."""

    source: str
    last_usable_place: str = ""
    rows: int = 0
    characters: int = 0

    def widen(self, *, rows: int = 0, characters: int = 0) -> None:
        """Count what has just been read, and raise InputError if the gap is now beyond its limits."""
        self.rows += rows
        self.characters += characters
        if self.rows > MAX_GAP_ROWS or self.characters > MAX_GAP_CHARACTERS:
            size = f"{MAX_GAP_ROWS:,} rows" if self.rows > MAX_GAP_ROWS else f"{MAX_GAP_CHARACTERS:,} characters"
            where = f"after {self.last_usable_place}" if self.last_usable_place else f"at the start of {self.source}"
            raise InputError(f"Nothing can be used in over {size} {where}", "Delete the empty or broken rows there.")

    def close(self, place: str) -> None:
        """Start counting anew, as the row at this place is usable."""
        self.last_usable_place = place
        self.rows = 0
        self.characters = 0


def record_too_long(place: str) -> InputError:
    """Return the error for a record beyond the limit. It ends the file, as the next record could be any way off."""
    return InputError(
        f"{place}: no record ends within {MAX_RECORD:,} characters",
        "Shorten or delete that record, or close its open quote or bracket.",
    )
