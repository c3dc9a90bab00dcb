"""The arguments and flags that several commands take."""

from dataclasses import dataclass
from difflib import get_close_matches
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from drafthead.configs.engines.registry import ENGINE_SPECS, engine_spec
from drafthead.configs.loader import shipped_recipes, with_flags
from drafthead.configs.recipe_yaml import parse_override, redacted
from drafthead.configs.sections.base import MAX_DEPTH, MAX_NODES
from drafthead.configs.sections.eval import Drafts
from drafthead.configs.sections.target import GenerationSettings
from drafthead.configs.sections.train import WandbChoice
from drafthead.errors import InputError

DRAFTER_HELP = "A run folder, an export, a W&B artifact, or anyone's checkpoint or small language model."
FLAG_SIMILARITY = 0.75  # from which an unknown name is taken for a misspelt flag, and not for a recipe key


def _registered_engine(name: str | None) -> str | None:
    return None if name is None else engine_spec(name).name


class CommandWithEngine(TyperCommand):
    """A command whose help lists the engines that are registered when it runs, and not when this file is imported."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for parameter in self.params:
            if isinstance(parameter, TyperOption) and parameter.name == "engine":
                parameter.help = f"The engine that will serve the drafter: {', '.join(ENGINE_SPECS)}."


class RecipeCommand(TyperCommand):
    """A command that takes an override as `--key=value` too, which is how a sweep's agent passes one."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse the arguments, with each `--key=value` as a `key=value` that follows all others."""
        own_flags = [flag for option in self.get_params(ctx) for flag in (*option.opts, *option.secondary_opts)]
        overrides = [argument for argument in args if _is_override(argument, own_flags)]
        others = [argument for argument in args if argument not in overrides]
        return super().parse_args(ctx, [*others, *(override.removeprefix("--") for override in overrides)])


def _is_override(argument: str, own_flags: list[str]) -> bool:
    """Return whether an argument is meant as `--key=value`. A misspelt flag is not, so that the parser explains it."""
    name, equals_sign, _ = argument.partition("=")
    if not name.startswith("--"):
        return False
    if "." not in name:
        return bool(equals_sign) and not get_close_matches(name, own_flags, cutoff=FLAG_SIMILARITY)
    if not equals_sign:
        raise InputError(f"`{redacted(name)}` has no value", "Write it as one word, as in --train.epochs=2.")
    return True


# Recipes.
RecipeName = Annotated[
    str, typer.Argument(metavar="RECIPE", help=f"A YAML file, or one of: {', '.join(shipped_recipes())}.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[key=value]...", help="Changes to the recipe, such as train.epochs=2 or --train.epochs=2."),
]
Force = Annotated[
    bool, typer.Option("--force", help="Replace a drafter in the output folder that was trained with other settings.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object on stdout.")]
Wandb = Annotated[
    WandbChoice | None,
    typer.Option(
        help="Whether to log the figures to W&B. Default: the `tracking.wandb` of the run or recipe, or auto."
    ),
]

# Drafters.
DrafterPath = Annotated[str, typer.Argument(metavar="DRAFTER", help=DRAFTER_HELP)]
EngineName = Annotated[str, typer.Option(metavar="ENGINE", callback=_registered_engine)]
OptionalEngineName = Annotated[str | None, typer.Option(metavar="ENGINE", callback=_registered_engine)]
TargetName = Annotated[str | None, typer.Option(help="The target model. Default: the one that the drafter records.")]
StatesServerUrl = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        help="A server that gives the target's hidden states, so that no layer is loaded here. It may also be a "
        "mapping of the keys of data.server.",
    ),
]

# Drafting and sampling.
Depth = Annotated[
    int | None, typer.Option(min=1, max=MAX_DEPTH, help="The tokens to draft in each round. Default: as trained.")
]
Temperature = Annotated[float | None, typer.Option(min=0, help="The target's temperature. Default: the recipe's.")]
TopK = Annotated[int | None, typer.Option(min=0, help="The target's top-k; 0 turns it off.")]
TopP = Annotated[float | None, typer.Option(help="The target's top-p; 1 turns it off.")]
DraftRule = Annotated[
    Drafts | None, typer.Option(help="Whether the drafter takes its likeliest token or samples, above temperature 0.")
]
TreeNodes = Annotated[
    int | None, typer.Option(min=1, max=MAX_NODES, help="Draft the best tree of this many tokens, instead of a chain.")
]
TreePrompts = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="The prompts to search the tree on. Default: the run's validation prompts."),
]


def name_or_mapping(flag: str, text: str | None) -> object:
    """Return the value of a flag that takes a name, or a mapping in YAML as a recipe does."""
    if text and text.lstrip().startswith("{"):
        return parse_override(f"{flag}={text}")[1]
    return text


def passed(**flags: object) -> dict[str, object]:
    """Return those of these flags that the user passed. The others are None."""
    return {name: value for name, value in flags.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class DraftingFlags:
    """The flags of `eval` and `generate` that say what is drafted and how the target samples. None means not passed."""

    depth: int | None = None
    tree: int | None = None
    tree_prompts: str | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    drafts: Drafts | None = None

    def __post_init__(self) -> None:
        with_flags(GenerationSettings(), self.generation_changes)  # refuses a bad value before torch loads

    @property
    def generation_changes(self) -> dict[str, object]:
        """The flags that override keys of the recipe's `generation` section."""
        return passed(temperature=self.temperature, top_k=self.top_k, top_p=self.top_p)

    @property
    def eval_changes(self) -> dict[str, object]:
        """The flags that override keys of the recipe's `eval` section."""
        return passed(drafts=self.drafts)
