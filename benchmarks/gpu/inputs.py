"""A target with random weights and conversations of random words, made without a network."""

import json
import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from drafthead.models.files.loading import from_config

REPLY_SHARE = 0.7  # of a conversation's tokens
STOP_TOKEN = "<end>"
UNKNOWN_TOKEN = "?"
FIRST_WORD_ID = 2  # those two tokens come before the words
CHAT_TEMPLATE = "{% for m in messages %}{{ m.content }} {% if m.role == 'assistant' %}<end>{% endif %}{% endfor %}"


def write_target(folder, config_file):
    """Save a random model of this config's shape with a tokenizer, and return the size of its vocabulary."""
    config = AutoConfig.from_pretrained(config_file, eos_token_id=0)
    torch.manual_seed(0)
    with torch.device("cuda"):
        from_config(config, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="4GB")
    vocab_size = config.get_text_config().vocab_size
    _word_tokenizer(vocab_size).save_pretrained(folder)
    return vocab_size


def write_conversations(path, vocab_size, count, mean_length):
    """Save prompts with answers as JSON Lines. Each has between a half and one and a half times the mean length."""
    rng = random.Random(0)

    def random_text(num_words):
        return " ".join(f"w{rng.randrange(FIRST_WORD_ID, vocab_size)}" for _ in range(round(num_words)))

    lengths = [rng.uniform(0.5, 1.5) * mean_length for _ in range(count)]
    lines = []
    for length in lengths:
        prompt = random_text((1 - REPLY_SHARE) * length)
        completion = random_text(REPLY_SHARE * length)
        lines.append(json.dumps({"prompt": prompt, "completion": completion}) + "\n")
    path.write_text("".join(lines))


def _word_tokenizer(vocab_size):
    """Return a tokenizer whose tokens are the words w2, w3 and so on, so that a text has as many tokens as words."""
    vocabulary = {STOP_TOKEN: 0, UNKNOWN_TOKEN: 1}
    vocabulary |= {f"w{token_id}": token_id for token_id in range(FIRST_WORD_ID, vocab_size)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, UNKNOWN_TOKEN))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=STOP_TOKEN, chat_template=CHAT_TEMPLATE)
