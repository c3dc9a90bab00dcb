"""The arguments and flags that several commands take."""

from typing import Annotated

import typer

from drafthead.configs.loader import shipped
from drafthead.configs.sections.base import MAX_DEPTH, MAX_NODES
from drafthead.configs.sections.eval import Drafts
from drafthead.configs.sections.export import Engine

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help=f"A YAML file, or one of: {', '.join(shipped())}.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[key=value]...", help="As in train.epochs=2.")]
Force = Annotated[bool, typer.Option("--force", help="Replace what other settings trained in the output folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
DRAFTER = "A run folder, an export, or anyone's checkpoint or small LM."
DrafterPath = Annotated[str, typer.Argument(metavar="DRAFTER", help=DRAFTER)]
EngineName = Annotated[Engine, typer.Option(help="The engine that will serve it.")]
TargetName = Annotated[str | None, typer.Option(help="The target model, if not the recorded one.")]
Depth = Annotated[int | None, typer.Option(min=1, max=MAX_DEPTH, help="Drafts per round. Default: as trained.")]
Temperature = Annotated[float | None, typer.Option(min=0, help="The target's temperature. Default: the recipe's.")]
TopK = Annotated[int | None, typer.Option(min=0, help="The target's top-k; 0 is off.")]
TopP = Annotated[float | None, typer.Option(help="The target's top-p; 1 is off.")]
DraftRule = Annotated[Drafts | None, typer.Option(help="How the drafter proposes above temperature 0.")]
TreeNodes = Annotated[int | None, typer.Option(min=1, max=MAX_NODES, help="Draft the best tree of this many tokens.")]
TreePrompts = Annotated[str | None, typer.Option(metavar="FILE", help="To search on. Default: the validation prompts.")]


def given(**flags: object) -> dict[str, object]:
    return {name: value for name, value in flags.items() if value is not None}
