"""Time the target's passes, writing replies and extracting features, beside transformers doing the same work."""

import math
import random
import statistics

import torch
from cases import PROMPTS, sample_tokens, taps_of
from worker import timed

from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.regenerate.local import LocalGenerator, Request
from drafthead.models.causal_lm import decoder_of

BATCH_SIZE = 128  # the default of data.batch_size
BE_BRIEF = " Answer in one or two sentences."
# These describe the documents whose features are extracted.
NUM_DOCUMENTS = 16
MIN_LENGTH = 32
MAX_LENGTH = 512


def uneven_prompts(count):
    """Return seed prompts, each as it is and with a request to be brief, as traffic mixes long and short replies."""
    num_seeds = math.ceil(count / 2)
    stride = len(PROMPTS) // num_seeds
    prompts = []
    for seed in PROMPTS[::stride]:
        prompts += [seed, seed + BE_BRIEF]
    return prompts[:count]


def generate(target, prompts, max_new_tokens):
    """Return transformers' greedy replies to one batch of prompts. It keeps the hidden states, as drafthead does."""
    stop_tokens = sorted(target.stop_tokens)
    pad_token = stop_tokens[0]
    width = max(map(len, prompts))
    input_ids = []
    attention_mask = []
    for prompt in prompts:
        num_padding = width - len(prompt)
        input_ids.append([pad_token] * num_padding + prompt)
        attention_mask.append([False] * num_padding + [True] * len(prompt))
    output = target.model.generate(
        torch.tensor(input_ids, device=target.device),
        attention_mask=torch.tensor(attention_mask, device=target.device),
        output_hidden_states=True,
        return_dict_in_generate=True,
        do_sample=False,
        max_new_tokens=max_new_tokens,
        eos_token_id=stop_tokens,
        pad_token_id=pad_token,
        repetition_penalty=1.0,
    )
    replies = []
    for row in output.sequences[:, width:].tolist():
        stops = [index for index, token in enumerate(row) if token in stop_tokens]
        replies.append(row[: stops[0] + 1] if stops else row)
    return replies


def measure_regeneration(target, args):
    """Time greedy replies with their hidden states, and return a table row for drafthead and one for `generate`.

    Both get the prompts sorted by length, and write at most `BATCH_SIZE` replies at once.
    """
    chats = [[{"role": "user", "content": prompt}] for prompt in uneven_prompts(args.prompts)]
    encoded = target.tokenizer.apply_chat_template(chats, add_generation_prompt=True)
    prompts = sorted(encoded["input_ids"], key=len)
    replies = {"drafthead": [], "generate": []}

    def write_with_drafthead():
        generator = LocalGenerator(target, GenerationSettings(), batch_size=BATCH_SIZE, taps=taps_of(target))
        requests = [Request(prompt, args.new_tokens) for prompt in prompts]
        replies["drafthead"] += [reply.tokens for reply in generator.write(requests)]

    def write_with_generate():
        for start in range(0, len(prompts), BATCH_SIZE):
            replies["generate"] += generate(target, prompts[start : start + BATCH_SIZE], args.new_tokens)

    target.run(sample_tokens(target, count=1, length=64))  # a warm-up
    seconds = {
        "drafthead": timed(write_with_drafthead, target.device),
        "generate": timed(write_with_generate, target.device),
    }

    quartiles = statistics.quantiles(map(len, replies["generate"]), method="inclusive")
    listed_quartiles = ", ".join(f"{quartile:.0f}" for quartile in quartiles)
    print(f"The quartiles of a reply's tokens: {listed_quartiles}.\n")

    num_tokens = {writer: sum(map(len, replies[writer])) for writer in replies}
    tokens_per_second = {writer: num_tokens[writer] / seconds[writer] for writer in replies}
    rows = []
    for writer in replies:
        pairs = zip(replies[writer], replies["generate"], strict=True)
        num_equal = sum(reply == reference for reply, reference in pairs)
        row = {
            "Writer": writer,
            "Reply tokens": f"{num_tokens[writer]:,}",
            "Replies as generate's": f"{num_equal} of {len(prompts)}",
            "Tokens/s": f"{tokens_per_second[writer]:,.0f}",
            "Against generate": f"{tokens_per_second[writer] / tokens_per_second['generate']:.2f}x",
        }
        rows.append(row)
    return rows


@torch.no_grad()
def measure_extraction(target, args):
    """Time the features of documents of mixed lengths, beside three ways to run transformers' decoder on them.

    It returns a table row for each pass. Padding does not count as tokens.
    """
    rng = random.Random(0)
    taps = taps_of(target)
    decoder = decoder_of(target.model)
    lengths = [rng.randint(MIN_LENGTH, MAX_LENGTH) for _ in range(NUM_DOCUMENTS)]
    # A document's last token gets no features, so each document has one token more than is run.
    tokens = sample_tokens(target, NUM_DOCUMENTS, MAX_LENGTH + 1).to(target.device)
    documents = [row[: length + 1] for row, length in zip(tokens, lengths, strict=True)]
    padded_batch = tokens[:, : max(lengths)]  # padding on the right needs no mask
    even_batch = tokens[:, : sum(lengths) // NUM_DOCUMENTS]
    passes = {
        "drafthead's features": lambda: target.features_of(documents, taps),
        "A padded batch without the head": lambda: decoder(padded_batch, use_cache=False),
        "As many tokens in a batch that needs no padding": lambda: decoder(even_batch, use_cache=False),
        "Each document alone": lambda: [decoder(document[None, :-1], use_cache=False) for document in documents],
    }

    target.features_of(documents[:1], taps)  # a warm-up, in which the target chooses how to batch
    timings = {name: [] for name in passes}
    for _ in range(args.rounds):
        for name, run in passes.items():
            timings[name].append(timed(run, target.device))

    medians = {name: statistics.median(seconds) for name, seconds in timings.items()}
    drafthead_seconds = medians["drafthead's features"]
    return [
        {"Pass": name, "Tokens/s": f"{sum(lengths) / seconds:,.0f}", "Time": f"{seconds / drafthead_seconds:.2f}x"}
        for name, seconds in medians.items()
    ]
