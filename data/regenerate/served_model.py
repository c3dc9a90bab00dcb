"""Which of a server's models to ask, and whether it is the target. Its tokens decide that, not its name."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import torch

from drafthead.configs.schema import Recipe
from drafthead.configs.sections.data import ServerSettings
from drafthead.configs.sections.target import TargetSettings
from drafthead.data.chat.conversation import Message
from drafthead.data.chat.tokenization import Chat
from drafthead.data.regenerate.journal import TARGET
from drafthead.data.regenerate.server import Listed, Server
from drafthead.errors import InputError
from drafthead.files import digest
from drafthead.models.batch import Document
from drafthead.models.target.model import Target

# They are open-ended, so that two models disagree early. No user's text goes to a model that may be the wrong one.
QUESTIONS = (
    "Tell a story about a lighthouse.",
    "Why do cats purr?",
    "Write a Python function that merges two lists.",
    "Suggest a name for a bakery, and say why.",
    "Is 391 a prime number?",
    "Describe a city that you would like to see.",
    "Give me advice on learning the violin.",
    "What caused the fall of Rome?",
)
TOKENS_COMPARED = 48  # of each reply
NEAR_TIE = 0.15  # of the standard deviation of a position's logits. Rounding may choose any token so near the best.
MOST_MISSED = 0.03  # the share of the target's own tokens that may lie further off
# A target that is quantized only to fit here may stray as far from its served self as a related model does.
MOST_MISSED_IF_QUANTIZED, MOST_MISSED_IF_QUANTIZED_AND_NAMED = 0.12, 0.3
MOST_TRIED = 4  # models, if none has the target's name


@dataclass(frozen=True)
class ServedModel:
    listed: Listed
    is_target: bool
    missed: float  # the share of its greedy tokens that the target would not have written

    @property
    def key(self) -> str:
        """What its replies are stored under. The target has one key under all its names."""
        return TARGET if self.is_target else digest([self.listed.name, _last_part(self.listed.root)])

    @property
    def public_name(self) -> str:
        """Its name without any folders, which may be private."""
        name = self.listed.name
        return _last_part(name) if re.match(r"[/~.]|\w:\\|.*/.*/", name) else name

    @property
    def evidence(self) -> str:
        return f"the target would not have written {self.missed:.0%} of its greedy tokens"


def identify(recipe: Recipe, server: ServerSettings, chat: Chat, load: Callable[[], Target]) -> ServedModel:
    """Return the model to ask: the target, or else one that the recipe can only mean.

    That is one that it names, one with the target's name, or the server's only model, which may be a quantised copy.
    The target is loaded only once the server has answered.
    """
    with Server(server, recipe.generation, recipe.data.seed, chat=None) as contact:
        models = contact.models
    if server.model:
        named = [model for model in models if model.name == server.model] or [Listed(server.model)]
    else:
        named = _named_as(recipe.target, models)
    candidates = named or (models if len(models) <= MOST_TRIED else [])
    tried, errors, target = [], [], load()
    for model in candidates:
        try:
            tried.append(_try(recipe, server, model, chat, target))
        except InputError as error:  # it may be an embedding model, or have another tokenizer
            errors.append(error)
        if tried and tried[-1].is_target:
            return tried[-1]
    if tried and (named or len(models) == 1):
        return tried[0]
    if errors and not tried:
        raise errors[0]
    names = ", ".join(f"`{model.name}`" for model in models[:10])
    raise contact.error(
        f"is not seen to serve the target, {recipe.target.model}: it lists {names}",
        "Serve the target there, or mend the URL. To ask one of these all the same, name it in data.server.model.",
    )


def missed_share(target: Target, documents: Sequence[Document]) -> float:
    """Return the share of the replies' first tokens that are neither the target's choice nor nearly tied with it."""
    missed = []
    for document in documents:
        rows = document.supervised[1:].nonzero()[:TOKENS_COMPARED, 0]
        tokens = document.tokens[: int(rows[-1]) + 2]
        logits = target.teacher.logits(target.features(tokens, ()).final[rows]).cpu()
        behind_best = logits.amax(-1) - logits.gather(-1, tokens[rows + 1, None])[:, 0]
        missed.append(behind_best > NEAR_TIE * logits.std(-1))
    return float(torch.cat(missed).float().mean())


def immediate_stop(target: Target, prompt: list[int]) -> int | None:
    """Return the stop token that the target would answer this prompt with, if it has nothing to say."""
    logits = target.teacher.logits(target.run(torch.tensor([prompt])).final[0, -1:])[0].cpu()
    stop = max(sorted(target.stop_tokens), key=lambda token: float(logits[token]), default=None)
    return stop if stop is not None and logits.max() - logits[stop] <= NEAR_TIE * logits.std() else None


def most_missed(settings: TargetSettings, is_named: bool = True) -> float:
    """Return the largest `missed_share` of a model that is the target, with or without the target's name."""
    if not settings.quantization:
        return MOST_MISSED
    return MOST_MISSED_IF_QUANTIZED_AND_NAMED if is_named else MOST_MISSED_IF_QUANTIZED


def _try(recipe: Recipe, server: ServerSettings, model: Listed, chat: Chat, target: Target) -> ServedModel:
    """Have the model answer greedily, whatever the recipe's sampling, and let the target read the replies."""
    requests = [chat.request([Message("user", text)], "", TOKENS_COMPARED, target.max_positions) for text in QUESTIONS]
    greedy = recipe.generation.changed(temperature=0.0, top_p=1.0, top_k=0)
    with Server(server.changed(model=model.name), greedy, recipe.data.seed, chat) as trial:
        replies = trial.try_out(requests)
    pairs = zip(requests, replies, strict=True)
    missed = missed_share(target, [Document.of_reply(ask.prompt, reply.tokens) for ask, reply in pairs if reply.tokens])
    is_named = bool(_named_as(recipe.target, [model]))
    return ServedModel(model, missed <= most_missed(recipe.target, is_named), missed)


def _named_as(target: TargetSettings, models: Sequence[Listed]) -> list[Listed]:
    """Return the models with the name or the folder of the target or its adapter, the likeliest first."""
    ranked = []
    for place in filter(None, (target.adapter, target.model)):
        ranked += [model for model in models if place in (model.name, model.root)]
        ranked += [model for model in models if _are_alike(place, model.name) or _are_alike(place, model.root)]
        if target.adapter:  # it is often served under a name of its own
            ranked += [model for model in models if model.is_adapter][:MOST_TRIED]
    return list(dict.fromkeys(ranked))


def _are_alike(place: str, name: str) -> bool:
    return bool(name) and _last_part(place).lower() == _last_part(name).lower()


def _last_part(name: str) -> str:
    return PurePosixPath(name.replace("\\", "/")).name
