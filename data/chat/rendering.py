"""Describe how prompts will be rendered, so that the reader can tell which fields of a row would change one."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from jinja2 import Environment, TemplateError, meta

from drafthead.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from drafthead.configs.sections.target import TargetSettings
    from drafthead.models.drafters.checkpoint import TrainedDrafter
    from drafthead.models.target.files import TargetFiles

# A tag that transformers adds to Jinja. It only marks the answers.
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")


class TemplateTraits(NamedTuple):
    """What a target's chat templates take from a request."""

    sources: Mapping[str, str]  # the Jinja text by name, which a base model has none of
    variables: frozenset[str] = frozenset()
    prints_names: bool = False  # of those who speak, apart from tools


@dataclass(frozen=True)
class Rendering:
    """The template arguments of a set of prompts, and the template that they go to.

    `load_tokenizer` is called only once the template matters. If it gives none, the template is not known.
    """

    arguments: Mapping[str, Any] = field(default_factory=dict)
    load_tokenizer: "Callable[[], PreTrainedTokenizerBase | None] | None" = None
    is_from_recipe: bool = False  # so that the user can change the arguments

    @staticmethod
    def of_recipe(
        target: "TargetSettings", arguments: Mapping[str, Any], files: "TargetFiles | None" = None
    ) -> "Rendering":
        """Return the rendering that a recipe asks for. `files` are the target's, if they are open already."""

        def load() -> "PreTrainedTokenizerBase | None":
            from drafthead.models.target.files import TargetFiles, has_tokenizer
            from drafthead.models.target.model import load_tokenizer_and_adapter

            opened = files or TargetFiles(target.model, target.revision, target.trust_remote_code)
            return load_tokenizer_and_adapter(target, opened)[0] if has_tokenizer(opened.repository) else None

        return Rendering(arguments, load, is_from_recipe=True)

    @staticmethod
    def of_drafter(drafter: "TrainedDrafter", model: str | None = None) -> "Rendering":
        """Return the rendering that a drafter was trained with, for its own target or for `model` in its place."""

        def load() -> "PreTrainedTokenizerBase":
            from drafthead.models.target.files import load_tokenizer

            tokenizer = load_tokenizer(drafter.record.target_files(model).repository)
            if drafter.adapter:
                drafter.adapter.configure_tokenizer(tokenizer)
            tokenizer.chat_template = drafter.record.chat_template or tokenizer.chat_template
            return tokenizer

        return Rendering(drafter.record.generation.template_args, load)

    @cached_property
    def template(self) -> TemplateTraits | None:
        """The traits of the template, or None if it is not known."""
        tokenizer = None
        with suppress(InputError):  # a command that needs the target explains this when it loads that
            tokenizer = self.load_tokenizer() if self.load_tokenizer else None
        if tokenizer is None:
            return None
        from drafthead.data.chat.template import PROBE_TOOLS, Template

        named = tokenizer.chat_template or {}
        sources = named if isinstance(named, dict) else {"default": named}
        variables: set[str] = set()
        prints_names = False
        for name, tools in (("default", ""), ("tool_use", PROBE_TOOLS)):  # no other is ever rendered
            if name in sources:
                variables |= _variables_of(sources[name])
                prints_names |= Template(tokenizer, sources[name], self.arguments, tools).prints_names()
        return TemplateTraits(sources, frozenset(variables), prints_names)

    @property
    def key(self) -> list[object]:
        """All of this that the reading of a row depends on."""
        return [dict(self.arguments), dict(self.template.sources) if self.template else None]


class BareRendering(Rendering):
    """A rendering that takes nothing from a row but its texts and tools, as the first release did."""

    @cached_property
    def template(self) -> TemplateTraits:
        """The traits of a template without variables."""
        return TemplateTraits({})


def _variables_of(source: str) -> set[str]:
    """Return the variables that a template reads. If Jinja cannot tell, any of its words may be one."""
    environment = Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        return meta.find_undeclared_variables(environment.parse(_GENERATION_TAG.sub("", source)))
    except (TemplateError, RecursionError):
        return set(re.findall(r"\w+", source))
