"""Who writes the replies, and from which rendering of the prompts."""

import math
from contextlib import suppress
from itertools import islice

from drafthead.configs.loader import is_saved_recipe, read_recipe
from drafthead.configs.schema import Recipe
from drafthead.configs.sections.data import ServerSettings
from drafthead.data.chat.tokenization import Chat
from drafthead.data.regenerate.journal import TARGET
from drafthead.data.regenerate.served_model import identify, missed_share, most_missed
from drafthead.data.regenerate.server import Server
from drafthead.data.shards import DataFolder, Settings
from drafthead.errors import InputError
from drafthead.files import digest
from drafthead.models import ranks
from drafthead.models.batch import Document
from drafthead.models.target.manager import TargetManager
from drafthead.run_dir import RunFolder

# Only data that another model than the target wrote has an AUTHOR, which is that model's name. KEY then tells it apart.
KEY, AUTHOR = "data.server.model", "data.author"
STORED_REPLIES_READ, FEWEST_OWN = 32, 1 / 8


def probe_server(recipe: Recipe, folder: DataFolder) -> None:
    """Fail early if the recipe's server does not answer. Once data exists, the server may be needed no more."""
    if recipe.data.server and recipe.data.regenerate and not folder.manifest.exists():
        with Server(recipe.data.server, recipe.generation, recipe.data.seed, chat=None):
            pass


def author_settings(recipe: Recipe, chat: Chat, manager: TargetManager) -> Settings:
    """Return the settings of prepared data that say who wrote its replies, and from which template.

    The target is one author, whether it writes here or at any address and under any name.
    """
    author = ranks.by_first(lambda: _author(recipe, chat, manager))
    return author | {"target.chat_template": digest([chat.template, chat.tool_template, sorted(chat.stop_tokens)])}


def author_key(settings: Settings) -> str:
    """Return the key of the model that is to write the data with these settings."""
    return str(settings[KEY]) if AUTHOR in settings else TARGET


def _author(recipe: Recipe, chat: Chat, manager: TargetManager) -> Settings:
    folder = DataFolder(manager.folder)
    stored = folder.settings() or {}
    server, last_server = recipe.data.server, _last_server(recipe)
    by_target = {KEY: None if AUTHOR in stored else stored.get(KEY)}
    if not recipe.data.regenerate:
        return by_target
    has_targets_replies = bool(stored.get("data.regenerate")) and AUTHOR not in stored
    is_same_server = _where(server) == _where(last_server)
    if has_targets_replies and last_server and (unchecked := _unchecked_replies(folder)):
        if server and is_same_server:  # it may serve a quantised copy on purpose, so they stay until it has the target
            gives_way = _answers(recipe, server) and _are_foreign(unchecked, recipe, manager)
            gives_way = gives_way and _serves_target(recipe, server, chat, manager)
        else:
            gives_way = _are_foreign(unchecked, recipe, manager)
        if gives_way:
            by_target, has_targets_replies = {KEY: TARGET}, False
    if server is None:
        return by_target
    # The target's replies stay unless another model is asked for. If any is missing, writing checks the server.
    if has_targets_replies and server.model in (None, last_server and last_server.model):
        return by_target
    try:
        served = identify(recipe, server, chat, manager.whole)
    except InputError:
        if AUTHOR in stored and is_same_server:  # it may have been shut down, as its work is done
            return {KEY: stored[KEY], AUTHOR: stored[AUTHOR]}
        raise
    return by_target if served.is_target else {KEY: served.key, AUTHOR: served.public_name}


def _answers(recipe: Recipe, server: ServerSettings) -> bool:
    with suppress(InputError), Server(server, recipe.generation, recipe.data.seed, chat=None):
        return True
    return False


def _serves_target(recipe: Recipe, server: ServerSettings, chat: Chat, manager: TargetManager) -> bool:
    try:
        return identify(recipe, server, chat, manager.whole).is_target
    except InputError:
        return False


def _last_server(recipe: Recipe) -> ServerSettings | None:
    saved = RunFolder(recipe.output).recipe
    return read_recipe(saved).data.server if is_saved_recipe(saved) else None


def _where(server: ServerSettings | None) -> tuple[str, str | None] | None:
    return (server.url, server.model) if server else None


def _unchecked_replies(folder: DataFolder) -> list[Document]:
    """Return some of the replies that were stored with no check of their author. Only greedy ones can tell it."""
    unchecked = next((shard for shard in folder.shards("train") if shard.counts().written_tokens is None), None)
    if unchecked is None or (folder.settings() or {}).get("generation.temperature"):
        return []
    return [_last_reply(document) for document in unchecked.documents()[:STORED_REPLIES_READ]]


def _last_reply(document: Document) -> Document:
    """Return the document with only its last reply supervised. The earlier ones may be logged tool calls."""
    start = max((~document.supervised).nonzero().flatten().tolist(), default=0) + 1
    return Document.of_reply(document.tokens[:start].tolist(), document.tokens[start:].tolist())


def _are_foreign(replies: list[Document], recipe: Recipe, manager: TargetManager) -> bool:
    """Return whether hardly any reply is the target's. Even among its own, most may be logged tool calls."""
    own = (reply for reply in replies if missed_share(manager.whole(), [reply]) <= most_missed(recipe.target))
    enough = math.ceil(FEWEST_OWN * len(replies))
    return len(list(islice(own, enough))) < enough
