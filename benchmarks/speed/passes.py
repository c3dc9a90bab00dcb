"""The target's work: writing replies and extracting features, beside what transformers does for the same."""

import statistics

import torch
from cases import PROMPTS, taps_of, texts
from worker import timed

from drafthead.configs.schema import GenerationSettings
from drafthead.data.generation import Request, Writer
from drafthead.models.architecture import decoder_of


def regeneration(target, given):
    """Greedy replies to the seed prompts, with hidden states, in one batch on both sides."""
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS[:: len(PROMPTS) // given.prompts]]
    prompts = target.tokenizer.apply_chat_template(chats[: given.prompts], add_generation_prompt=True)["input_ids"]
    stops, replies = sorted(target.stop_tokens), {}

    def ours(limit):
        writer = Writer(target, GenerationSettings(), batch_size=len(prompts), taps=taps_of(target))
        replies["drafthead"] = [reply.tokens for reply in writer.write([Request(own, limit) for own in prompts])]

    def theirs(limit):
        width = max(map(len, prompts))
        padded = torch.tensor([[stops[0]] * (width - len(own)) + own for own in prompts], device=target.device)
        visible = torch.tensor([[i >= width - len(own) for i in range(width)] for own in prompts], device=target.device)
        options = {"output_hidden_states": True, "return_dict_in_generate": True, "do_sample": False}
        options |= {"max_new_tokens": limit, "eos_token_id": stops, "pad_token_id": stops[0], "repetition_penalty": 1.0}
        rows = target.model.generate(padded, attention_mask=visible, **options).sequences[:, width:].tolist()
        ends = [next((i + 1 for i, token in enumerate(row) if token in stops), limit) for row in rows]
        replies["generate"] = [row[:end] for row, end in zip(rows, ends, strict=True)]

    target.run(texts(target, 1, 64))  # a warm-up
    sides = {"drafthead": ours, "generate": theirs}
    seconds = {name: timed(lambda side=side: side(given.new_tokens), target.device) for name, side in sides.items()}
    speed = {name: sum(map(len, replies[name])) / seconds[name] for name in sides}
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
    """Of 8 documents of 256 tokens."""
    tokens, taps = texts(target, 8, 257).to(target.device), taps_of(target)
    sides = {
        "drafthead's features": lambda: target.features_of(tokens, taps),
        "A batched forward pass": lambda: target.model(tokens[:, :-1], use_cache=False),
        "The same without its head": lambda: decoder_of(target.model)(tokens[:, :-1], use_cache=False),
    }
    rounds = [[timed(side, target.device) for side in sides.values()] for _ in range(given.rounds)]
    seconds = list(map(statistics.median, zip(*rounds, strict=True)))
    return [
        {"Pass": name, "Tokens/s": f"{tokens[:, :-1].numel() / own:,.0f}", "Time": f"{own / seconds[0]:.2f}x"}
        for name, own in zip(sides, seconds, strict=True)
    ]
