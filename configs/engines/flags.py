"""Read the flags that a user gives a server in `export.ENGINE.args`."""

import re
import shlex
from collections.abc import Sequence

from drafthead.configs.sections.base import as_list
from drafthead.errors import InputError
from drafthead.files import user_path

_FLAG = r"--?[A-Za-z][\w-]*"
_SECRET_NAME = "(api[-_]key|hf[-_]token|password|secret|access[-_]key)"
_SECRET = re.compile(
    rf"""
    ^--[\w.-]*{_SECRET_NAME}(=|$)  # a flag
    | "[\w-]*{_SECRET_NAME}"\s*:   # a key in JSON
    | ://[^/@\s]*:[^/@\s]*@        # user:password@ in a URL
    """,
    re.VERBOSE | re.IGNORECASE,
)


def flag_of(word: str) -> str | None:
    """Return the option that a word of a command names, without any value, or None if the word is only a value.

    Servers take an underscore for a hyphen, and vLLM takes `--flag.key` for one key of a flag's JSON.
    """
    match = re.match(_FLAG, word)
    return match[0].replace("_", "-") if match else None


def value_of(flag: str, command: Sequence[str]) -> str | None:
    """Return the value that a command last gives this flag, as `--flag value` or `--flag=value`, or None."""
    value = None
    for word, next_word in zip(command, [*command[1:], ""], strict=False):
        if flag_of(word) == flag:
            value = word.partition("=")[2] or next_word
    return value


def words_of(flag: str, command: Sequence[str]) -> list[str]:
    """Return the words of a command that belong to this flag: each that names it, and the values that follow."""
    words = []
    current = None
    for word in command:
        current = flag_of(word) or current
        if current == flag:
            words.append(word)
    return words


def number_of(flags: Sequence[str], command: Sequence[str]) -> int | None:
    """Return the number that a command gives any of these flags, or None. Refuse a value that is no such number."""
    for flag in flags:
        value = value_of(flag, command)
        if value is None:
            continue
        if not re.fullmatch("[1-9][0-9]{0,4}", value):
            raise ValueError(f"{flag} should be followed by a whole number")
        return int(value)
    return None


def as_words(value: object) -> object:
    """Read a line of flags as a shell would. An item of a list is one word, unless it is a flag with its values."""
    if isinstance(value, str):
        return shlex.split(value)
    if isinstance(value, dict):
        raise ValueError("Input should be a line of flags in quotes, or a list of words")
    if not isinstance(value, list):
        return as_list(value)
    words: list[object] = []
    for item in value:
        is_line = isinstance(item, str) and re.match(rf"{_FLAG}\s", item)
        words += shlex.split(item) if is_line else [item]
    return words


def without_secrets(words: list[str]) -> list[str]:
    """Return the words as they are, and refuse any that hold a key or a password."""
    flag = None
    for word in words:
        flag = flag_of(word) or flag
        if _SECRET.search(word):
            raise InputError(  # pydantic's own error would quote the value
                f"An engine's args cannot hold the secret in {flag}, as they are written to the card and the manifests",
                "Give the secret to the server when you start it.",
            )
    return words


def with_absolute_paths(words: list[str]) -> list[str]:
    """Return the words with each path from `./`, `../` or `~/` in full, as commands run in other folders."""

    def in_full(match: re.Match[str]) -> str:
        return str(user_path(match[0]).resolve())

    return [re.sub(r'(?:^|(?<=[="]))(?:~|\.\.?)/[^"]*', in_full, word) for word in words]
