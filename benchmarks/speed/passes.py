"""The target's work: writing replies and extracting features, beside what transformers does for the same."""

import math
import random
import statistics

import torch
from cases import PROMPTS, taps_of, texts
from worker import timed

from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.regenerate.local import LocalGenerator, Request
from drafthead.models.causal_lm import decoder_of

BATCH = 128  # the default of data.batch_size
BRIEF = " Answer in one or two sentences."
DOCUMENTS, SHORTEST, LONGEST = 16, 32, 512


def uneven_prompts(count):
    """Seed prompts, each as it is and with a request to be brief, as traffic mixes long and short replies."""
    seeds = PROMPTS[:: len(PROMPTS) // math.ceil(count / 2)]
    return [seed + ending for seed in seeds for ending in ("", BRIEF)][:count]


def regeneration(target, given):
    """Greedy replies with hidden states. Both sides write at most `BATCH` at once, and sort the prompts by length."""
    chats = [[{"role": "user", "content": prompt}] for prompt in uneven_prompts(given.prompts)]
    prompts = sorted(target.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"], key=len)
    stops, replies = sorted(target.stop_tokens), {}

    def ours(limit):
        writer = LocalGenerator(target, GenerationSettings(), batch_size=BATCH, taps=taps_of(target))
        replies["drafthead"] = [reply.tokens for reply in writer.write([Request(own, limit) for own in prompts])]

    def generate(batch, limit):
        width = max(map(len, batch))
        padded = torch.tensor([[stops[0]] * (width - len(own)) + own for own in batch], device=target.device)
        visible = torch.tensor([[i >= width - len(own) for i in range(width)] for own in batch], device=target.device)
        options = {"output_hidden_states": True, "return_dict_in_generate": True, "do_sample": False}
        options |= {"max_new_tokens": limit, "eos_token_id": stops, "pad_token_id": stops[0], "repetition_penalty": 1.0}
        rows = target.model.generate(padded, attention_mask=visible, **options).sequences[:, width:].tolist()
        ends = [next((i + 1 for i, token in enumerate(row) if token in stops), limit) for row in rows]
        return [row[:end] for row, end in zip(rows, ends, strict=True)]

    def theirs(limit):
        batches = (prompts[start : start + BATCH] for start in range(0, len(prompts), BATCH))
        replies["generate"] = [reply for batch in batches for reply in generate(batch, limit)]

    target.run(texts(target, 1, 64))  # a warm-up
    sides = {"drafthead": ours, "generate": theirs}
    seconds = {name: timed(lambda side=side: side(given.new_tokens), target.device) for name, side in sides.items()}
    speed = {name: sum(map(len, replies[name])) / seconds[name] for name in sides}
    quartiles = statistics.quantiles(map(len, replies["generate"]), method="inclusive")
    print(f"The quartiles of a reply's tokens: {', '.join(f'{own:.0f}' for own in quartiles)}.\n")
    return [
        {
            "Writer": name,
            "Reply tokens": f"{sum(map(len, replies[name])):,}",
            "Replies as generate's": f"{sum(map(list.__eq__, replies[name], replies['generate']))} of {len(prompts)}",
            "Tokens/s": f"{speed[name]:,.0f}",
            "Against generate": f"{speed[name] / speed['generate']:.2f}x",
        }
        for name in sides
    ]


@torch.no_grad()
def extraction(target, given):
    """Documents of mixed lengths, beside transformers' decoder without its head. Only real tokens count."""
    rng, taps, decoder = random.Random(0), taps_of(target), decoder_of(target.model)
    lengths = [rng.randint(SHORTEST, LONGEST) for _ in range(DOCUMENTS)]
    rows = texts(target, DOCUMENTS, LONGEST + 1).to(target.device)
    documents = [row[: length + 1] for row, length in zip(rows, lengths, strict=True)]
    padded, even = rows[:, : max(lengths)], rows[:, : sum(lengths) // DOCUMENTS]  # on the right, which needs no mask
    sides = {
        "drafthead's features": lambda: target.features_of(documents, taps),
        "A padded batch without the head": lambda: decoder(padded, use_cache=False),
        "As many tokens in a batch that needs no padding": lambda: decoder(even, use_cache=False),
        "Each document alone": lambda: [decoder(document[None, :-1], use_cache=False) for document in documents],
    }
    target.features_of(documents[:1], taps)  # a warm-up, in which it finds how to batch
    rounds = [[timed(side, target.device) for side in sides.values()] for _ in range(given.rounds)]
    seconds = list(map(statistics.median, zip(*rounds, strict=True)))
    return [
        {"Pass": name, "Tokens/s": f"{sum(lengths) / own:,.0f}", "Time": f"{own / seconds[0]:.2f}x"}
        for name, own in zip(sides, seconds, strict=True)
    ]
