"""The target's work: writing replies and extracting features, beside what transformers does for the same."""

import math
import operator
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
NUM_DOCUMENTS = 16
SHORTEST = 32
LONGEST = 512


def uneven_prompts(count):
    """Return seed prompts, each as it is and with a request to be brief, as traffic mixes long and short replies."""
    prompts = []
    for seed in PROMPTS[:: len(PROMPTS) // math.ceil(count / 2)]:
        prompts += [seed, seed + BRIEF]
    return prompts[:count]


def generate(target, prompts, max_new_tokens):
    """Return transformers' greedy replies to one batch of prompts. It keeps the hidden states too."""
    stop_tokens = sorted(target.stop_tokens)
    width = max(map(len, prompts))
    input_ids = [[stop_tokens[0]] * (width - len(prompt)) + prompt for prompt in prompts]
    attention_mask = [[False] * (width - len(prompt)) + [True] * len(prompt) for prompt in prompts]
    output = target.model.generate(
        torch.tensor(input_ids, device=target.device),
        attention_mask=torch.tensor(attention_mask, device=target.device),
        output_hidden_states=True,
        return_dict_in_generate=True,
        do_sample=False,
        max_new_tokens=max_new_tokens,
        eos_token_id=stop_tokens,
        pad_token_id=stop_tokens[0],
        repetition_penalty=1.0,
    )
    replies = []
    for row in output.sequences[:, width:].tolist():
        stops = [index for index, token in enumerate(row) if token in stop_tokens]
        replies.append(row[: stops[0] + 1] if stops else row)
    return replies


def regeneration(target, args):
    """Time greedy replies with hidden states. Both sides write at most `BATCH` at once, sorted by their length."""
    chats = [[{"role": "user", "content": prompt}] for prompt in uneven_prompts(args.prompts)]
    prompts = sorted(target.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"], key=len)
    replies = {"drafthead": [], "generate": []}

    def write_with_drafthead():
        generator = LocalGenerator(target, GenerationSettings(), batch_size=BATCH, taps=taps_of(target))
        requests = [Request(prompt, args.new_tokens) for prompt in prompts]
        replies["drafthead"] += [reply.tokens for reply in generator.write(requests)]

    def write_with_generate():
        for start in range(0, len(prompts), BATCH):
            replies["generate"] += generate(target, prompts[start : start + BATCH], args.new_tokens)

    target.run(texts(target, 1, 64))  # a warm-up
    seconds = {"drafthead": timed(write_with_drafthead, target.device)}
    seconds["generate"] = timed(write_with_generate, target.device)
    num_tokens = {name: sum(map(len, replies[name])) for name in replies}
    speed = {name: num_tokens[name] / seconds[name] for name in replies}
    quartiles = statistics.quantiles(map(len, replies["generate"]), method="inclusive")
    print(f"The quartiles of a reply's tokens: {', '.join(f'{quartile:.0f}' for quartile in quartiles)}.\n")
    return [
        {
            "Writer": name,
            "Reply tokens": f"{num_tokens[name]:,}",
            "Replies as generate's": f"{sum(map(operator.eq, replies[name], replies['generate']))} of {len(prompts)}",
            "Tokens/s": f"{speed[name]:,.0f}",
            "Against generate": f"{speed[name] / speed['generate']:.2f}x",
        }
        for name in replies
    ]


@torch.no_grad()
def extraction(target, args):
    """Time the features of documents of mixed lengths, beside transformers' decoder. Only real tokens count."""
    rng = random.Random(0)
    taps = taps_of(target)
    decoder = decoder_of(target.model)
    lengths = [rng.randint(SHORTEST, LONGEST) for _ in range(NUM_DOCUMENTS)]
    rows = texts(target, NUM_DOCUMENTS, LONGEST + 1).to(target.device)
    documents = [row[: length + 1] for row, length in zip(rows, lengths, strict=True)]
    padded = rows[:, : max(lengths)]  # on the right, which needs no mask
    even = rows[:, : sum(lengths) // NUM_DOCUMENTS]
    passes = {
        "drafthead's features": lambda: target.features_of(documents, taps),
        "A padded batch without the head": lambda: decoder(padded, use_cache=False),
        "As many tokens in a batch that needs no padding": lambda: decoder(even, use_cache=False),
        "Each document alone": lambda: [decoder(document[None, :-1], use_cache=False) for document in documents],
    }
    target.features_of(documents[:1], taps)  # a warm-up, in which it finds how to batch
    times = {name: [] for name in passes}
    for _ in range(args.rounds):
        for name, run in passes.items():
            times[name].append(timed(run, target.device))
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    first = medians["drafthead's features"]
    return [
        {"Pass": name, "Tokens/s": f"{sum(lengths) / seconds:,.0f}", "Time": f"{seconds / first:.2f}x"}
        for name, seconds in medians.items()
    ]
