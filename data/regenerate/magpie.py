"""With no dataset, the target writes its own prompts by continuing an open user turn (the Magpie method).

Left alone it begins nearly all of them alike, so each starts from the first words of a shipped seed prompt.
"""

import random
import re
from collections.abc import Iterator, Sequence
from itertools import count as count_from

from drafthead.configs.sections.data import DataSettings
from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.conversation import Conversation
from drafthead.data.chat.tokenization import Chat
from drafthead.data.regenerate.journal import LOADED, TARGET_AUTHOR
from drafthead.data.regenerate.journaled import JournaledGenerator
from drafthead.data.regenerate.local import LocalGenerator, Reply, Request
from drafthead.data.regenerate.server import ServerGenerator
from drafthead.data.regenerate.store import Conditions, ReplyStore
from drafthead.data.states_server.remote_target import AnyTarget, generator_of
from drafthead.progress import Progress

# Prompts need variety, however the replies will be served.
SAMPLING = GenerationSettings(temperature=0.8, top_k=50)
MAX_PROMPT_TOKENS = 48
OPENING_WORD_COUNTS = range(2, 8)
SEED_EVERY = 4  # one prompt in so many is a seed prompt as it is, while those last
USABLE_SHARE = 0.8  # of the attempts, roughly, give a prompt. The others come out unfinished or alike
SPARE_ATTEMPTS = 4  # so that the last batch rarely falls short


def write_prompts(
    target: AnyTarget,
    chat: Chat,
    seeds: Sequence[Conversation],
    *,
    count: int,
    settings: DataSettings,
    store: ReplyStore,
    progress: Progress,
) -> list[Conversation]:
    """Return up to `count` distinct prompts: some of the seeds, and the target's own.

    A larger `count` gives the same prompts and then more, and finds in the `store` all that was written before.
    """
    unused_seeds = random.Random(settings.seed).sample(seeds, len(seeds))
    prompts: dict[int, Conversation] = {}
    with progress.task("Writing prompts", count) as advance:

        def add(prompt: Conversation) -> None:
            if len(prompts) < count and prompt.key not in prompts:
                prompts[prompt.key] = prompt
                advance(1, "")

        def add_due_seeds() -> None:
            while unused_seeds and len(prompts) % SEED_EVERY == 0 and len(prompts) < count:
                add(unused_seeds.pop())

        add_due_seeds()
        for openings, seed in _rounds(seeds, settings.seed):
            generator = _journaling_generator(target, store, seed, settings.batch_size)
            num_before = len(prompts)
            while openings and len(prompts) < count:
                num_attempts = min(settings.batch_size, int((count - len(prompts)) / USABLE_SHARE) + SPARE_ATTEMPTS)
                for prompt in _attempts(generator, chat, openings[:num_attempts]):
                    add(prompt)
                    add_due_seeds()
                del openings[:num_attempts]
            if len(prompts) in (count, num_before):
                break
        for seed_prompt in unused_seeds:  # if the target has nothing more to ask
            add(seed_prompt)
    return list(prompts.values())


def _rounds(seeds: Sequence[Conversation], seed: int) -> Iterator[tuple[list[str], int]]:
    """Yield without end all openings in a new order, with the seed of the replies that continue them."""
    openings = _openings(seeds)
    for number in count_from():
        rng = random.Random(f"{seed} {number}")
        yield rng.sample(openings, len(openings)), rng.getrandbits(32)


def _attempts(
    generator: JournaledGenerator | ServerGenerator, chat: Chat, openings: Sequence[str]
) -> Iterator[Conversation]:
    """Have the target continue these openings, and yield in their order those that it made a prompt of."""
    requests = [Request(chat.user_opening(opening), MAX_PROMPT_TOKENS) for opening in openings]
    for opening, request, reply in zip(openings, requests, generator.write(requests), strict=True):
        continuation = _continuation(request, reply, chat)
        if continuation.strip():
            yield Conversation.of_prompt((opening + continuation).strip())


def _journaling_generator(
    target: AnyTarget, store: ReplyStore, seed: int, batch_size: int
) -> JournaledGenerator | ServerGenerator:
    generator = generator_of(target, SAMPLING, seed=seed, batch_size=batch_size)
    if isinstance(generator, LocalGenerator):
        conditions = Conditions(TARGET_AUTHOR, SAMPLING, seed, target.stop_tokens)
        return JournaledGenerator(generator, store.journal(conditions, LOADED))
    return generator.generator(store, TARGET_AUTHOR)


def _openings(seeds: Sequence[Conversation]) -> list[str]:
    """Return the distinct runs of first words of the seed prompts."""
    openings: set[str] = set()
    for seed in seeds:
        words = seed.opening[-1].content.split()
        openings.update(" ".join(words[:num_words]) for num_words in OPENING_WORD_COUNTS)
    return sorted(openings)


def _continuation(request: Request, reply: Reply, chat: Chat) -> str:
    """Return the text that the target added to an opening. If it was cut short, return only its whole sentences."""
    # It is decoded behind its opening, or some tokenizers would drop the space between the two.
    text = chat.display_text(request.prompt + reply.tokens).removeprefix(chat.display_text(request.prompt))
    if reply.finished:
        return text
    whole_sentences = re.match(r".*[.?!\n]", text, re.DOTALL)
    return whole_sentences[0] if whole_sentences else ""
