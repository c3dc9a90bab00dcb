"""Check the URL of an OpenAI-compatible server, and find its API key.

A server's `side` is `baseline` or `candidate` for the two of `bench`, and `server` for the recipe's `data.server`.
"""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from drafthead.errors import InputError

# A shorter key is a placeholder, whose letters could stand in any reply.
_SHORTEST_REAL_KEY = 6
_VISIBLE_ASCII = re.compile("[!-~]*")
_API_ROUTE = re.compile(r"(/v1((/chat)?/completions)?)?/*$")


@dataclass(frozen=True)
class ServerAddress:
    """Where a server is, and the key that it is sent."""

    root: str  # the URL without /v1
    key: str = field(default="", repr=False)

    def redact(self, text: str) -> str:
        """Return the text with `[key]` in the place of the API key."""
        if len(self.key) < _SHORTEST_REAL_KEY:
            return text
        return text.replace(self.key, "[key]")


def server_address(side: str, url: str) -> ServerAddress:
    """Return a server's address, with the key from that side's environment variable.

    No other variable is read: a key that was set for another service must not reach this URL.
    """
    root = server_root(side, url)
    variable = key_variable(side)
    key = os.environ.get(variable, "").strip()
    if not _VISIBLE_ASCII.fullmatch(key):
        raise InputError(f"{variable} contains whitespace or non-ASCII characters", "Set it to the key alone.")
    return ServerAddress(root, key)


def server_root(side: str, url: str) -> str:
    """Return a server's URL without its `/v1` route, or refuse it. No message quotes the URL, which may be secret."""
    setting = "data.server" if side == "server" else f"--{side}"
    if re.search("[@?#]", url):
        cure = f"Leave it out; put a key in {key_variable(side)}."
        raise InputError(f"The URL of {setting} holds a user name or a query", cure)
    if not _is_http_url(url):
        raise InputError(f"The URL of {setting} is not valid", "Write it as in http://127.0.0.1:8000.")
    return _API_ROUTE.sub("", url, count=1)


def key_variable(side: str) -> str:
    """Return the name of the environment variable that holds a server's API key."""
    return f"DRAFTHEAD_{side.upper()}_API_KEY"


def _is_http_url(url: str) -> bool:
    if " " in url or not url.isprintable():
        return False
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:  # a port that is not a number, or a bad IPv6 address
        return False
