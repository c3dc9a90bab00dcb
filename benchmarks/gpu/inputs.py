"""A target with random weights and conversations of random words, made without a network."""

import json
import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from drafthead.models.files.loading import from_config

SUPERVISED = 0.7
STOP, UNKNOWN = "<end>", "?"


def write_target(folder, config_file):
    """Save a model of this shape, whose tokens are the words w2, w3 and so on. Return the size of its vocabulary."""
    config = AutoConfig.from_pretrained(config_file, eos_token_id=0)
    torch.manual_seed(0)
    with torch.device("cuda"):
        from_config(config, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="4GB")
    size = config.get_text_config().vocab_size
    words = Tokenizer(models.WordLevel({STOP: 0, UNKNOWN: 1} | {f"w{i}": i for i in range(2, size)}, UNKNOWN))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}{{ m.content }} {% if m.role == 'assistant' %}<end>{% endif %}{% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=STOP, chat_template=template).save_pretrained(folder)
    return size


def write_conversations(path, vocab_size, count, mean_length):
    """Save prompts with answers, of between a half and one and a half of the mean length."""
    rng = random.Random(0)

    def text(length):
        return " ".join(f"w{rng.randrange(2, vocab_size)}" for _ in range(round(length)))

    lengths = [rng.uniform(0.5, 1.5) * mean_length for _ in range(count)]
    records = [{"prompt": text((1 - SUPERVISED) * own), "completion": text(SUPERVISED * own)} for own in lengths]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
