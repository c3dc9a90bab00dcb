"""Take the replies that the first release kept only in its shards into the store, so that other data can use them."""

from drafthead.configs.loader import is_saved_recipe, read_recipe
from drafthead.data.context import RunContext
from drafthead.data.regenerate.journal import SERVED, journal_line
from drafthead.data.shards import DataFolder, Settings, replies_in
from drafthead.files import digest, staged
from drafthead.run_dir import RunFolder


def adopt_replies(context: RunContext, folder: DataFolder) -> None:
    """Copy the folder's training replies into the run's store, if the loaded target wrote them as it would now."""
    stored = folder.settings()
    is_in_use = stored == context.settings and folder.root == context.target.folder and not context.shared_folder
    if stored is None or is_in_use or not _has_same_replies(stored, context):
        return
    shards = [shard for shard in folder.shards("train") if shard.counts().written_tokens is None]
    recipe = RunFolder(folder.root.parent).recipe
    if not shards or not is_saved_recipe(recipe) or read_recipe(recipe).data.server:  # no server's model was checked
        return
    store = context.reply_store()
    # Some may be logged tool calls, so acceptance is not measured on them.
    path = store.folder_of(context.reply_conditions, SERVED) / f"adopted-{digest([stored, len(shards)])}.jsonl"
    with store.claims.holding(path.name):
        if path.exists():
            return
        with staged(path) as partial, partial.open("w", encoding="utf-8") as file:
            for shard in shards:
                for prompt, reply in replies_in(shard, context.chat.stop_tokens):
                    file.write(journal_line(prompt, reply, limit=len(reply.tokens)))


def _has_same_replies(stored: Settings, context: RunContext) -> bool:
    keys = [key for key in context.settings if key.startswith(("target.", "generation.", "data.server"))]
    keys += ["data.regenerate", "data.seed"] if context.recipe.generation.temperature else ["data.regenerate"]
    return context.recipe.data.regenerate and all(stored.get(key) == context.settings[key] for key in keys)
