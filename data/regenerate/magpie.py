"""The target writes prompts and passages by continuing an open user turn (the Magpie method).

Left alone it begins nearly all of them alike, so each starts from the first words of a shipped text.
"""

import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from drafthead.configs.sections.data import DataSettings
from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.tokenization import Chat
from drafthead.data.regenerate.journal import LOADED, TARGET_AUTHOR
from drafthead.data.regenerate.journaled import JournaledGenerator
from drafthead.data.regenerate.local import LocalGenerator, Reply, Request
from drafthead.data.regenerate.server import ServerGenerator
from drafthead.data.regenerate.store import Conditions, ReplyStore
from drafthead.data.states_server.remote_target import AnyTarget, generator_of

# These texts need variety, however the replies will be served.
SAMPLING = GenerationSettings(temperature=0.8, top_k=50)
MAX_PROMPT_TOKENS = 48
MAX_PASSAGE_TOKENS = 160
MIN_PASSAGE_WORDS = 30
OPENING_WORD_COUNTS = range(2, 8)
PASSAGE_REQUEST = "Summarise this long article.\n\n"  # stands before a passage, so that the target writes one
_SENTENCE_END = re.compile(r"(?<=[a-z][.?!]) (?=[A-Z])")


@dataclass(frozen=True)
class Magpie:
    """Writes texts as they are asked for. Which come, and in what order, depends on the seed and not on the batches."""

    target: AnyTarget
    chat: Chat
    settings: DataSettings
    store: ReplyStore  # which keeps all that is written, so that a larger run writes only the rest

    def prompts(self, examples: Iterable[str], num_wanted: Callable[[], int]) -> Iterator[str]:
        """Yield distinct prompts that begin like the examples. `num_wanted` says how many to attempt next."""
        return self._texts("", _openings(examples), MAX_PROMPT_TOKENS, num_wanted)

    def passages(self, examples: Sequence[str]) -> Iterator[str]:
        """Yield distinct passages that begin like a sentence of the examples."""
        sentences = [sentence for example in examples for sentence in _SENTENCE_END.split(example)]
        texts = self._texts(PASSAGE_REQUEST, _openings(sentences), MAX_PASSAGE_TOKENS, lambda: len(examples))
        # A short text takes the next one in, so that nothing is written in vain.
        passage = ""
        for text in texts:
            passage = f"{passage} {text}".strip()
            if len(passage.split()) >= MIN_PASSAGE_WORDS:
                yield passage
                passage = ""

    def _texts(
        self, before: str, openings: Sequence[str], max_tokens: int, num_wanted: Callable[[], int]
    ) -> Iterator[str]:
        """Continue all openings in one round after another, until a whole round brings nothing new."""
        seen: set[str] = set()
        for round_index in count():
            rng = random.Random(f"{self.settings.seed} {round_index}")
            waiting = rng.sample(openings, len(openings))
            generator = self._generator(seed=rng.getrandbits(32))
            num_before = len(seen)
            while waiting:
                batch = waiting[: min(self.settings.batch_size, num_wanted())]
                del waiting[: len(batch)]
                for text in self._attempts(generator, before, batch, max_tokens):
                    if text not in seen:
                        seen.add(text)
                        yield text
            if len(seen) == num_before:
                return

    def _attempts(
        self, generator: JournaledGenerator | ServerGenerator, before: str, openings: Sequence[str], max_tokens: int
    ) -> Iterator[str]:
        """Have the target continue these openings, and yield in their order those that it made a text of."""
        prompts = [self.chat.user_opening(before + opening) for opening in openings]
        requests = [
            Request(prompt, max(1, min(max_tokens, self.settings.max_length - len(prompt)))) for prompt in prompts
        ]
        for opening, request, reply in zip(openings, requests, generator.write(requests), strict=True):
            continuation = _continuation(request, reply, self.chat)
            if continuation.strip():
                yield (opening + continuation).strip()

    def _generator(self, seed: int) -> JournaledGenerator | ServerGenerator:
        generator = generator_of(self.target, SAMPLING, seed=seed, batch_size=self.settings.batch_size)
        if isinstance(generator, LocalGenerator):
            conditions = Conditions(TARGET_AUTHOR, SAMPLING, seed, self.target.stop_tokens)
            return JournaledGenerator(generator, self.store.journal(conditions, LOADED))
        return generator.generator(self.store, TARGET_AUTHOR)


def _openings(texts: Iterable[str]) -> list[str]:
    """Return the distinct runs of first words of these texts."""
    openings: set[str] = set()
    for text in texts:
        words = text.split()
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
