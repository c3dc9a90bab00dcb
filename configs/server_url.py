"""Where a server is, and its key."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from drafthead.errors import InputError


@dataclass(frozen=True)
class Address:
    root: str  # without /v1
    key: str = field(default="", repr=False)

    def hidden(self, text: str) -> str:
        """A key of a few letters is a placeholder, and would be found in any reply."""
        return text.replace(self.key, "[key]") if len(self.key) > 5 else text


def address_of(side: str, url: str) -> Address:
    """Return a server's address. `side` is one of bench's two, or `server` for the recipe's.

    Only that side's own variable is read: a key that was set for another service must not reach this URL.
    """
    root = root_of(side, url)
    variable = key_variable(side)
    key = os.environ.get(variable, "").strip()
    if not re.fullmatch("[!-~]*", key):
        raise InputError(f"{variable} holds a space or a character that no header can", "Set it to the key alone.")
    return Address(root, key)


def root_of(side: str, url: str) -> str:
    """No message quotes the URL, which may hold a secret."""
    subject = f"The URL of {'data.' if side == 'server' else '--'}{side}"
    if re.search("[@?#]", url):
        raise InputError(f"{subject} holds a user name or a query", f"Leave it out; put a key in {key_variable(side)}.")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        valid = False
    if not valid or " " in url:
        raise InputError(f"{subject} is not valid", "Write it as in http://127.0.0.1:8000.")
    return re.sub(r"(/v1((/chat)?/completions)?)?/*$", "", url, count=1)


def key_variable(side: str) -> str:
    return f"DRAFTHEAD_{side.upper()}_API_KEY"
