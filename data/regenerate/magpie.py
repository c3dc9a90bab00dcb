"""With no dataset, the target writes its own prompts by continuing an open user turn (the Magpie method).

Left alone it begins nearly all of them alike, so each starts from the first words of a shipped seed prompt.
"""

import random
import re
from collections.abc import Sequence

from drafthead.configs.sections.data import DataSettings
from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.conversation import Conversation
from drafthead.data.chat.tokenization import Chat
from drafthead.data.regenerate.local import LocalGenerator, Request
from drafthead.models.target.model import Target
from drafthead.progress import Progress

# Prompts need variety, however the replies will be served.
SAMPLING = GenerationSettings(temperature=0.8, top_k=50)
MAX_TOKENS = 48
OPENING_WORDS = range(2, 8)
SEED_SHARE = 0.25
USABLE_SHARE = 0.8  # about: the others come out unfinished or alike


def write_prompts(
    target: Target, chat: Chat, seeds: Sequence[Conversation], count: int, settings: DataSettings, progress: Progress
) -> list[Conversation]:
    """Up to `count` distinct prompts: some of the seeds, and the target's own."""
    rng = random.Random(settings.seed)
    prompts = {seed.key: seed for seed in rng.sample(seeds, min(len(seeds), int(count * SEED_SHARE) + 1))}
    openings = sorted({" ".join(seed.opening[-1].content.split()[:n]) for seed in seeds for n in OPENING_WORDS})
    with progress.task("Writing prompts", count, len(prompts)) as advance:
        while (missing := count - len(prompts)) > 0:
            before = len(prompts)
            chosen = rng.sample(openings, min(len(openings), settings.batch_size, int(missing / USABLE_SHARE) + 4))
            writer = LocalGenerator(target, SAMPLING, rng.getrandbits(32), settings.batch_size)
            requests = [Request(chat.user_opening(words), MAX_TOKENS) for words in chosen]
            replies = writer.write(requests, lambda done: advance(done * USABLE_SHARE, ""))
            for words, reply in zip(chosen, replies, strict=True):
                # Decoded behind its opening, or some tokenizers would drop the space between the two.
                opening = chat.user_opening(words)
                rest = chat.text(opening + reply.tokens).removeprefix(chat.text(opening))
                if (rest := rest if reply.finished else _whole_sentences(rest)).strip():
                    prompt = Conversation.of_prompt((words + rest).strip())
                    prompts.setdefault(prompt.key, prompt)
            advance(min(len(prompts), count) - before - len(chosen) * USABLE_SHARE, "")
            if len(prompts) == before:
                break
    return list(prompts.values())[:count]


def _whole_sentences(text: str) -> str:
    return match[0] if (match := re.match(r".*[.?!\n]", text, re.DOTALL)) else ""
