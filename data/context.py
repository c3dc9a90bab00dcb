"""Read and check all that the data stage starts from, before anything is written."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drafthead.configs.defaults import resolved
from drafthead.configs.engines import fit_engines
from drafthead.configs.schema import Recipe
from drafthead.data.chat.tokenization import Chat
from drafthead.data.regenerate.author import author_settings, probe_server
from drafthead.data.shards import DataFolder
from drafthead.data.splits.first_release import without_its_defaults
from drafthead.data.splits.history import History, history_of
from drafthead.data.splits.lengths import Ruler
from drafthead.data.splits.selection import Selection, Sources, dotted, select
from drafthead.errors import InputError
from drafthead.files import digest
from drafthead.models.drafters.base import DrafterConfig
from drafthead.models.drafters.checkpoint import TrainedDrafter
from drafthead.models.drafters.registry import configure
from drafthead.models.target.manager import TargetManager
from drafthead.models.target.model import Target
from drafthead.run_dir import RunFolder

# Two tokenizers with one vocabulary may still merge or normalise differently.
TOKENIZER_PROBE = " The naïve  fox's 12345 JUMPS,\n\n\tover def f(x): ﬁ 你好"


@dataclass(frozen=True)
class RunContext:
    recipe: Recipe  # with its defaults filled in
    target: TargetManager
    chat: Chat
    selection: Selection
    settings: dict[str, Any]  # all that the prepared tokens depend on
    note: str | None  # of a default that gave way to an engine
    drafter: DrafterConfig  # the shape of what will be trained, or of what it continues
    start: TrainedDrafter | None  # that of drafter.init


def as_given(recipe: Recipe) -> Recipe:
    """Return the recipe without the defaults that an earlier run saved in it."""
    return without_its_defaults(recipe.as_given()).marked({})


def plan_data(recipe: Recipe, target: Target | None = None, start: TrainedDrafter | None = None) -> RunContext:
    """What is quick to check comes first: the target's config, then the files, then the target's weights."""
    if recipe.drafter.init and start is None:
        raise InputError("drafter.init has not been opened", "Plan the run with drafthead.train.warm_start.plan_run.")
    if not recipe.data.sources and not recipe.data.regenerate:
        raise InputError("data.regenerate=false needs answers to keep", "Name files in data.sources.")
    given = as_given(recipe)
    manager = TargetManager(given.target, RunFolder(given.output).data, target)
    shape = start.network.config.shape if start else None
    recipe, note = fit_engines(given, (target.identity if target else manager.files.facts), shape)
    recipe.check_method()
    folder = DataFolder(manager.folder)
    probe_server(recipe, folder)
    sources, ends = Sources.read(recipe), manager.ends
    if start:
        start.compare(ends.identity)
    chat = Chat(ends, recipe.generation, folder.day())
    chat.check()
    text = [ends.identity.tokenizer_fingerprint, ends.tokenizer.encode(TOKENIZER_PROBE)]
    of_target = {
        "target.model": digest([ends.identity.fingerprint, manager.files.config_fingerprint, text]),
        "target.adapter": ends.adapter and ends.adapter.fingerprint,
        **dotted("target", recipe.target.model_dump(include={"dtype", "quantization"})),
        **author_settings(recipe, chat, manager),
    }
    ruler = Ruler(recipe, ends.tokenizer, ends.max_positions)
    selection = select(recipe, sources, manager.files, ruler, _ancestors(start, folder), of_target)
    selection.recipe.check_method()  # again, with the depth that was chosen
    if refusal := selection.refusal():
        raise refusal
    recipe, settings = resolved(selection.recipe, given), selection.settings
    # Shards keep the size that they were begun with, so that a smaller batch costs no reply.
    if (stored := folder.settings()) and stored == settings | {"data.batch_size": stored.get("data.batch_size")}:
        settings = stored
    layer = manager.files.config.per_layer_config[0]
    drafter = start.network.config if start else configure(recipe.drafter, ends.identity, layer)
    return RunContext(recipe, manager, chat, selection, settings, note, drafter, start)


def inherited_file(start: TrainedDrafter, folder: DataFolder) -> Path:
    """A run keeps its start's history, so that its split holds when the start's run is gone."""
    training = start.record.training
    return folder.root / f"inherited-{digest(training and training.id)}.json"


def _ancestors(start: TrainedDrafter | None, folder: DataFolder) -> History:
    if start is None or start.is_plain_language_model:
        return History()
    kept = inherited_file(start, folder)
    return History.read(kept) if kept.exists() else history_of(start)
