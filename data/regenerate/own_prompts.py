"""The prompts of a run that has no source: shipped seeds, filled templates, and those that the target writes."""

import random
from collections.abc import Iterator, Sequence
from itertools import cycle

from drafthead.data.chat.conversation import Conversation
from drafthead.data.chat.template import TemplateRefusal
from drafthead.data.regenerate.magpie import Magpie
from drafthead.data.regenerate.prompt_templates import PromptTemplates, shipped_passages
from drafthead.progress import Progress

# Where the prompts come from, in turn. If a source has none that is new and fits, the target writes one.
TURNS = ("seed", "template", "template", "target", "template", "template", "template", "target")
ATTEMPTS_PER_PROMPT = 0.4  # about so many of the target's attempts go into each prompt of the whole mix
SPARE_ATTEMPTS = 4  # so that the last batch rarely falls short


def write_prompts(magpie: Magpie, seeds: Sequence[Conversation], count: int, progress: Progress) -> list[Conversation]:
    """Return up to `count` distinct conversations. A larger `count` gives the same ones and then more."""
    prompts: dict[int, Conversation] = {}
    seed = magpie.settings.seed
    unused_seeds = iter(random.Random(seed).sample(seeds, len(seeds)))
    templates = PromptTemplates(seed, magpie.passages(shipped_passages()))
    written = magpie.prompts(
        examples=[conversation.opening[-1].content for conversation in seeds],
        num_wanted=lambda: int((count - len(prompts)) * ATTEMPTS_PER_PROMPT) + SPARE_ATTEMPTS,
    )

    def candidates(turn: str) -> Iterator[Conversation]:
        if turn == "seed" and (unused := next(unused_seeds, None)):
            yield unused
        elif turn != "target" and _fits(filled := templates.conversation(), magpie):
            yield filled
        yield from map(Conversation.of_prompt, written)
        yield from unused_seeds  # if the target has nothing more to ask

    with progress.task("Writing prompts", count) as advance:
        turns = cycle(TURNS)
        num_empty_turns = 0
        while len(prompts) < count and num_empty_turns < len(TURNS):
            prompt = next((prompt for prompt in candidates(next(turns)) if prompt.key not in prompts), None)
            if prompt is None:
                num_empty_turns += 1
            else:
                num_empty_turns = 0
                prompts[prompt.key] = prompt
                advance(1, "")
    return list(prompts.values())


def example_prompts(seeds: Sequence[Conversation]) -> list[Conversation]:
    """Return conversations as long as those of `write_prompts`, without a target. Seeds stand for what it writes."""
    templates = PromptTemplates(seed=0, new_passages=iter(()))
    num_templates = TURNS.count("template")
    num_filled = len(seeds) * num_templates // (len(TURNS) - num_templates)
    return [*seeds, *(templates.conversation() for _ in range(num_filled))]


def _fits(conversation: Conversation, magpie: Magpie) -> bool:
    """Return whether the chat template takes the conversation, and a sample has room for it and its replies."""
    settings = magpie.settings
    # Some templates refuse an empty answer.
    history = [message._replace(content=message.content or "Yes.") for message in conversation.messages[:-1]]
    try:
        request = magpie.chat.request(history, "", settings.max_new_tokens, settings.max_length)
    except TemplateRefusal:
        return False
    earlier_replies = (len(conversation.answer_indices) - 1) * settings.max_new_tokens
    last_reply = min(settings.max_new_tokens, settings.max_length // 2)  # a short sample is not all reply
    return len(request.prompt) + earlier_replies + last_reply <= settings.max_length
