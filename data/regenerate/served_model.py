"""Choose which of a server's models to ask, and find out whether it is the target.

Its tokens decide that, not its name: it answers a few questions greedily, and the loaded target reads the replies.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import torch
from torch import Tensor

from drafthead.configs.schema import Recipe
from drafthead.configs.sections.data import ServerSettings
from drafthead.configs.sections.target import TargetSettings
from drafthead.data.chat.conversation import Message
from drafthead.data.chat.tokenization import Chat
from drafthead.data.regenerate.journal import TARGET_AUTHOR
from drafthead.data.regenerate.openai_client import Endpoint, ListedModel
from drafthead.data.regenerate.server import Server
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
# Rounding may choose any token whose logit is within this many standard deviations of the best one.
NEAR_TIE = 0.15
# The share of the target's own tokens that may lie further from its best one.
MAX_MISMATCH = 0.03
# A target that is quantized only to fit here may stray as far from its served self as a related model does.
MAX_MISMATCH_IF_QUANTIZED = 0.12
MAX_MISMATCH_IF_QUANTIZED_AND_NAMED = 0.3
MAX_MODELS_TRIED = 4  # if none has the target's name
MAX_MODELS_SHOWN = 10


@dataclass(frozen=True)
class ServedModel:
    """A server's model, with the verdict on whether it is the target."""

    listed: ListedModel
    is_target: bool
    mismatch: float  # the share of its greedy tokens that the target would not have written

    @property
    def author_id(self) -> str:
        """The id that a run's data knows it by. The target has one id under all its names."""
        if self.is_target:
            return TARGET_AUTHOR
        return digest([self.listed.name, _basename(self.listed.root)])

    @property
    def stored_author(self) -> str:
        """The id under which its replies are stored. Many runs share those, and many folders have one last name."""
        return TARGET_AUTHOR if self.is_target else digest([self.listed.name, self.listed.root])

    @property
    def public_name(self) -> str:
        """Its name without any folders, which may be private."""
        name = self.listed.name
        is_path = re.match(r"[/~.]|\w:\\|.*/.*/", name)
        return _basename(name) if is_path else name

    @property
    def evidence(self) -> str:
        """A clause that gives the user the reason for the verdict."""
        return f"the target would not have written {self.mismatch:.0%} of its greedy tokens"


def identify_model(
    recipe: Recipe, server: ServerSettings, chat: Chat, load_target: Callable[[], Target]
) -> ServedModel:
    """Return the model to ask: the target, or else the one other model that the recipe can mean.

    That is one that it names, one with the target's name, or the server's only model, which may be a quantized copy.
    The target is loaded only once the server has answered.
    """
    with Endpoint(server) as endpoint:
        models = endpoint.list_models()
    if server.model:
        candidates = [model for model in models if model.name == server.model] or [ListedModel(server.model)]
    else:
        candidates = _models_named_like(recipe.target, models)
    accepts_other_model = bool(candidates) or len(models) == 1
    if not candidates and len(models) <= MAX_MODELS_TRIED:
        candidates = models

    target = load_target()
    other_models = []
    errors = []
    for model in candidates:
        try:
            served = _compare_with_target(model, target, recipe=recipe, server=server, chat=chat)
        except InputError as error:  # it may be an embedding model, or have another tokenizer
            errors.append(error)
            continue
        if served.is_target:
            return served
        other_models.append(served)

    if other_models and accepts_other_model:
        return other_models[0]
    if errors and not other_models:
        raise errors[0]
    names = ", ".join(f"`{model.name}`" for model in models[:MAX_MODELS_SHOWN])
    raise endpoint.error(
        f"does not seem to serve the target, {recipe.target.model}: it lists {names}",
        "Serve the target there, or fix the URL. To ask one of these all the same, name it in data.server.model.",
    )


def mismatch_rate(target: Target, documents: Sequence[Document]) -> float:
    """Return the share of the replies' first tokens that are neither the target's choice nor nearly tied with it."""
    is_mismatch = []
    for document in documents:
        rows = document.supervised[1:].nonzero()[:TOKENS_COMPARED, 0]  # those that predict a token of the reply
        tokens = document.tokens[: int(rows[-1]) + 2]
        hidden_states = target.features(tokens, ()).final[rows]
        is_mismatch.append(mismatches(target.teacher.logits(hidden_states).cpu(), tokens[rows + 1]))
    return float(torch.cat(is_mismatch).float().mean())


def mismatches(logits: Tensor, written: Tensor) -> Tensor:
    """Return for each written token whether it is neither the best of its logits nor nearly tied with that."""
    written_logits = logits.gather(-1, written[:, None])[:, 0]
    return logits.amax(-1) - written_logits > NEAR_TIE * logits.std(-1)


def max_mismatch_rate(settings: TargetSettings, has_targets_name: bool = True) -> float:
    """Return the largest `mismatch_rate` at which a model still counts as the target."""
    if not settings.quantization:
        return MAX_MISMATCH
    return MAX_MISMATCH_IF_QUANTIZED_AND_NAMED if has_targets_name else MAX_MISMATCH_IF_QUANTIZED


def immediate_stop(target: Target, prompt: list[int]) -> int | None:
    """Return the stop token with which the target would answer this prompt, or None if it has something to say."""
    if not target.stop_tokens:
        return None
    last_hidden_state = target.run(torch.tensor([prompt])).final[0, -1:]
    logits = target.teacher.logits(last_hidden_state)[0].cpu()
    stop_token = max(sorted(target.stop_tokens), key=lambda token: float(logits[token]))
    is_nearly_best = logits.max() - logits[stop_token] <= NEAR_TIE * logits.std()
    return stop_token if is_nearly_best else None


def _compare_with_target(
    model: ListedModel, target: Target, *, recipe: Recipe, server: ServerSettings, chat: Chat
) -> ServedModel:
    """Have the model answer greedily, whatever the recipe's sampling, and let the target read the replies."""
    requests = [chat.request([Message("user", text)], "", TOKENS_COMPARED, target.max_positions) for text in QUESTIONS]
    greedy = recipe.generation.changed(temperature=0.0, top_p=1.0, top_k=0)
    with Server(server.changed(model=model.name), greedy, recipe.data.seed, chat) as trial_server:
        replies = trial_server.trial_replies(requests)
    documents = []
    for request, reply in zip(requests, replies, strict=True):
        if reply.tokens:
            documents.append(Document.of_reply(request.prompt, reply.tokens))
    mismatch = mismatch_rate(target, documents)
    has_targets_name = bool(_models_named_like(recipe.target, [model]))
    is_target = mismatch <= max_mismatch_rate(recipe.target, has_targets_name)
    return ServedModel(model, is_target=is_target, mismatch=mismatch)


def _models_named_like(target: TargetSettings, models: Sequence[ListedModel]) -> list[ListedModel]:
    """Return the models with the name or the folder of the target or its adapter, the likeliest first."""
    ranked = []
    if target.adapter:
        ranked += _models_at(target.adapter, models)
        # An adapter is often served under a name of its own.
        ranked += [model for model in models if model.is_adapter][:MAX_MODELS_TRIED]
    ranked += _models_at(target.model, models)
    return list(dict.fromkeys(ranked))


def _models_at(location: str, models: Sequence[ListedModel]) -> list[ListedModel]:
    """Return the models with this folder or hub id as their name or root, and then those with its last part."""
    exact = [model for model in models if location in (model.name, model.root)]
    similar = [
        model for model in models if _same_basename(location, model.name) or _same_basename(location, model.root)
    ]
    return exact + similar


def _same_basename(location: str, name: str) -> bool:
    return bool(name) and _basename(location).lower() == _basename(name).lower()


def _basename(name: str) -> str:
    return PurePosixPath(name.replace("\\", "/")).name
