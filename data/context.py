"""All that a run's stages start from: the recipe, the target and the selected data, read and checked up front.

Nothing is written here, so a run that is refused leaves its output folder as it was.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path

from drafthead.configs.defaults import with_resolved_defaults
from drafthead.configs.engines.fit import fit_engines
from drafthead.configs.engines.states_server import StatesServer
from drafthead.configs.schema import Recipe
from drafthead.data.chat.rendering import Rendering
from drafthead.data.chat.tokenization import Chat
from drafthead.data.origin import Origin
from drafthead.data.regenerate.author import author_id, author_settings, probe_server
from drafthead.data.regenerate.store import Conditions, ReplyStore, stored_day
from drafthead.data.shards import DataFolder, Settings
from drafthead.data.splits.first_release import without_release_defaults
from drafthead.data.splits.history import History, history_of
from drafthead.data.splits.lengths import TokenCounter
from drafthead.data.splits.selection import Selection, Sources, select_data, with_dotted_keys
from drafthead.data.states_server.remote_target import AnyTarget, RemoteTarget
from drafthead.errors import InputError
from drafthead.files import digest, user_path
from drafthead.models.drafters.checkpoint import TrainedDrafter
from drafthead.models.drafters.config import DrafterConfig
from drafthead.models.drafters.registry import configure
from drafthead.models.target.manager import TargetManager
from drafthead.models.target.model import Target
from drafthead.models.target.widening import require_suitable_settings
from drafthead.run_dir import RunFolder

# Two tokenizers with one vocabulary may still merge or normalise differently.
TOKENIZER_PROBE = " The naïve  fox's 12345 JUMPS,\n\n\tover def f(x): ﬁ 你好"


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """What the data stage and the training stage of one run share."""

    recipe: Recipe  # with its defaults filled in
    target: TargetManager
    remote_target: RemoteTarget | None  # with data.features=server, in the place of the target's layers
    origin: Origin  # of the data that this run makes
    chat: Chat
    day: datetime  # that the chat template prints
    selection: Selection
    settings: Settings  # all that the prepared tokens depend on
    note: str | None  # tells the user of a default that gave way to an engine
    drafter: DrafterConfig  # the shape of what will be trained, or of what it continues
    init_drafter: TrainedDrafter | None  # the drafter that drafter.init names

    def whole_target(self) -> AnyTarget:
        """Return the target with all its layers, whether a server runs them or this rank has to load them."""
        return self.remote_target or self.target.whole()

    @property
    def shared_folder(self) -> Path | None:
        """The recipe's `data.folder`, unless that is the run's own."""
        return _shared_folder(self.recipe)

    @property
    def target_key(self) -> list[object]:
        """What identifies the target in a data folder, whether it is loaded or served."""
        # The caller's own target may differ from its files.
        model = self.origin.target_key if self.target.provided else self.origin.files_key
        return [model, *(self.settings[f"target.{key}"] for key in ("adapter", "dtype", "quantization"))]

    @property
    def reply_conditions(self) -> Conditions:
        """The conditions under which the training replies are written."""
        return Conditions(
            author_id(self.settings), self.recipe.generation, self.recipe.data.seed, self.chat.stop_tokens
        )

    def reply_store(self) -> ReplyStore:
        """Open the store of `data.folder`. It also finds what the run wrote before it had one."""
        return ReplyStore(self.shared_folder or self.target.folder, self.target_key, [self.target.folder])

    def close(self) -> None:
        """Let go of the server's folder, if there is one. The context connects again if it is used again."""
        if self.remote_target:
            self.remote_target.disconnect()


def without_saved_defaults(recipe: Recipe) -> Recipe:
    """Return the recipe without the defaults that an earlier run saved in it."""
    return without_release_defaults(recipe.as_given()).marked({})


def build_context(
    recipe: Recipe, target: Target | None = None, init_drafter: TrainedDrafter | None = None
) -> RunContext:
    """Read and check a run's inputs, and return its context. All ranks must call this.

    `target` is one that the caller has already loaded, and `init_drafter` is what `drafter.init` names. What is
    quick to check comes first: the target's config, then the server and the sources, then the target's weights.

    The recipe is filled in along the way. The engines may change a default, and the data decides lengths and sizes.
    """
    if recipe.drafter.init and init_drafter is None:
        raise InputError("drafter.init has not been opened", "Plan the run with drafthead.train.warm_start.plan_run.")
    if not recipe.data.sources and not recipe.data.regenerate:
        raise InputError("data.regenerate=false needs answers to keep", "Name files in data.sources.")
    _require_usable_shared_folder(recipe)
    users_recipe = without_saved_defaults(recipe)
    is_served = recipe.data.features == "server"
    manager = TargetManager(users_recipe.target, RunFolder(users_recipe.output).data, target, is_served)
    if not (is_served or target):
        require_suitable_settings(recipe.target, manager.files, is_joint=recipe.train.joint is not None)
    target_facts = target.identity if target else manager.files.facts
    start_shape = init_drafter.network.config.shape if init_drafter else None
    fitted_recipe, note = fit_engines(users_recipe, target_facts, start_shape)
    fitted_recipe.check_method()

    folder = DataFolder(manager.folder)
    probe_server(fitted_recipe, folder)
    sources = Sources.read(fitted_recipe, _rendering(fitted_recipe, manager))

    embed_head = manager.embed_head  # this loads the weights, unless an earlier run has cached what is needed of them
    if init_drafter:
        init_drafter.compare(embed_head.identity)
    day = _day(folder, _shared_folder(recipe))
    chat = Chat(embed_head, fitted_recipe.generation, day)
    chat.check()
    origin = _origin(fitted_recipe, manager, Origin.read(folder))
    target_settings = _target_settings(fitted_recipe, manager, origin) | author_settings(fitted_recipe, chat, manager)

    token_counter = TokenCounter(fitted_recipe, embed_head.tokenizer, embed_head.max_positions)
    ancestors = _inherited_history(init_drafter, folder)
    selection = select_data(fitted_recipe, sources, manager.files, token_counter, ancestors, target_settings)
    selection.recipe.check_method()  # again, with the depth that was chosen
    if refusal := selection.refusal():
        raise refusal
    final_recipe = with_resolved_defaults(selection.recipe, users_recipe)

    if init_drafter:
        drafter = init_drafter.network.config
    else:
        drafter = configure(final_recipe.drafter, embed_head.identity, manager.files.config.per_layer_config[0])
    notes = [note]
    num_taught = drafter.loss_vocab_size(final_recipe.drafter)
    if users_recipe.drafter.vocab_size and num_taught != final_recipe.drafter.vocab_size:
        notes.append(f"This drafter is taught all {num_taught:,} tokens, so drafter.vocab_size has no effect.")
    remote_target = None
    if is_served:
        remote_target, cautions = _remote_target(final_recipe, manager, drafter.taps)
        notes += cautions
        if not folder.manifest.exists():  # once data exists, the server may no longer be needed
            remote_target.connect()
    return RunContext(
        recipe=final_recipe,
        target=manager,
        remote_target=remote_target,
        origin=origin,
        chat=chat,
        day=day,
        selection=selection,
        settings=_with_stored_shard_size(selection.settings, folder),
        note=" ".join(filter(None, notes)) or None,
        drafter=drafter,
        init_drafter=init_drafter,
    )


def _rendering(recipe: Recipe, manager: TargetManager) -> Rendering:
    """Return how the run renders its prompts. That takes the target's tokenizer, and none of its weights."""
    arguments = recipe.generation.template_args
    if (target := manager.provided) and not manager.is_served:
        return Rendering(arguments, lambda: target.tokenizer, is_from_recipe=True)
    return Rendering.of_recipe(recipe.target, arguments, manager.files)


def _shared_folder(recipe: Recipe) -> Path | None:
    if recipe.data.folder is None:
        return None
    folder = user_path(recipe.data.folder)
    return None if folder.resolve() == RunFolder(recipe.output).data.resolve() else folder


def _require_usable_shared_folder(recipe: Recipe) -> None:
    """Refuse a `data.folder` that is no folder, or that lies where the run moves or replaces files."""
    folder = _shared_folder(recipe)
    if folder is None:
        return
    nearest = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"data.folder: {nearest} is a file", "Name a folder.")
    for part in RunFolder(recipe.output).parts():
        if folder.resolve().is_relative_to(part.resolve()):
            raise InputError(f"data.folder lies in {part}, which belongs to the run", "Name a folder beside the run.")


def _day(folder: DataFolder, shared_folder: Path | None) -> datetime:
    """Return the day that the chat template is to print: that of the replies which exist, or else today."""
    day = folder.day()
    if day is None and shared_folder:
        day = stored_day(shared_folder) or DataFolder(shared_folder).day()
    return day or datetime.fromisoformat(date.today().isoformat())


def _remote_target(recipe: Recipe, manager: TargetManager, taps: Sequence[int]) -> tuple[RemoteTarget, list[str]]:
    """Return the target on the recipe's server, and what is not known to work. Refuse one that no server can run."""
    files = manager.files
    server = StatesServer.of(recipe, files.facts, files.config_json, taps)
    if refusal := server.refusal():
        raise refusal
    return RemoteTarget(manager.embed_head, files, server.settings, taps), list(server.cautions())


def inherited_history_file(init_drafter: TrainedDrafter, folder: DataFolder) -> Path:
    """Return where a warm start keeps what its start was trained on, so that its split holds when that run is gone."""
    training = init_drafter.record.training
    training_id = training.id if training else None
    return folder.root / f"inherited-{digest(training_id)}.json"


def _inherited_history(init_drafter: TrainedDrafter | None, folder: DataFolder) -> History:
    """Return the prompts that the drafter has been trained on before this run."""
    if init_drafter is None or init_drafter.is_plain_language_model:
        return History()
    path = inherited_history_file(init_drafter, folder)
    return History.read(path) if path.exists() else history_of(init_drafter)


def _origin(recipe: Recipe, manager: TargetManager, stored: Origin) -> Origin:
    """Return what identifies the target: its contents, and not its name. `stored` is that of the run's last start."""
    embed_head = manager.embed_head
    files = manager.files
    tokenizer = [embed_head.identity.tokenizer_fingerprint, embed_head.tokenizer.encode(TOKENIZER_PROBE)]
    files_key = digest([files.fingerprint, files.config_fingerprint, tokenizer])
    loaded_key = digest([embed_head.identity.fingerprint, files.config_fingerprint, tokenizer])
    leaves_cache = recipe.data.features == "live"
    return Origin(
        files_key=files_key,
        target_key=stored.key_for(files_key, None if manager.is_served else loaded_key),
        served_cache=stored.served_cache if leaves_cache else manager.is_served,
    )


def _target_settings(recipe: Recipe, manager: TargetManager, origin: Origin) -> Settings:
    """Return the settings of prepared data that follow from the target."""
    embed_head = manager.embed_head
    return {
        "target.model": origin.target_key,
        "target.adapter": embed_head.adapter.fingerprint if embed_head.adapter else None,
        **with_dotted_keys("target", recipe.target.model_dump(include={"dtype", "quantization"})),
    }


def _with_stored_shard_size(settings: Settings, folder: DataFolder) -> Settings:
    """Return the stored settings if only `data.batch_size` differs, so that a smaller batch costs no reply."""
    stored = folder.settings()
    if stored and stored == settings | {"data.batch_size": stored.get("data.batch_size")}:
        return stored
    return settings
