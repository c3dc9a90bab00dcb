"""Open the target, and write the cases: the files from which every trainer reads the same documents and features.

A trainer's process reads them with `worker.Case`.
"""

import copy
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.configs.sections.target import TargetSettings
from drafthead.data.reader import SEED_PROMPTS
from drafthead.models.batch import Document
from drafthead.models.causal_lm import decoder_of
from drafthead.models.drafters.eagle3 import Eagle3
from drafthead.models.drafters.eagle_config import layer_like
from drafthead.models.drafters.registry import configure
from drafthead.models.target.model import Target, load_target
from drafthead.train.initialize import draft_vocabulary

REPLY_SHARE = 0.7  # of each document's tokens
PROMPTS = [json.loads(line)["prompt"] for line in SEED_PROMPTS.open()]


def open_target(name, device, precision):
    """Load a model. For a config.json, make one of that shape with random weights, which needs no network."""
    if not name.endswith(".json"):
        return load_target(TargetSettings(model=name, dtype=precision), on_cpu=device.type == "cpu")
    config = AutoConfig.from_pretrained(name)
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, precision))
    return Target(model, _word_tokenizer(model.config.get_text_config().vocab_size), name)


def _word_tokenizer(vocab_size):
    """Return a tokenizer whose tokens are the words of the seed prompts."""
    tokenizer = Tokenizer(models.WordLevel(unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    trainer = trainers.WordLevelTrainer(vocab_size=vocab_size, special_tokens=["<end>", "?"])
    tokenizer.train_from_iterator(PROMPTS, trainer)
    template = "{{ messages[0].content }}"
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=template)


def drafter_config(target, method, **keys):
    """Return the config of the drafter that these keys of a recipe's `drafter` section give on this target.

    An EAGLE-3 gets the target's own layer, as in the other trainers, so that all train the same weights.
    """
    config = configure(DrafterSettings(method=method, **keys), target.identity, target.layer_config)
    return config.model_copy(update={"layer": layer_like(target.layer_config)}) if method == "eagle3" else config


def taps_of(target):
    """Return the layers of this target whose hidden states EAGLE-3 reads."""
    return Eagle3.architecture(DrafterSettings(), target.layer_config)["taps"]


def block_shape(config):
    """Return what a peer must know to build the block drafter that has this config."""
    shape = config.model_dump(include={"method", "taps", "anchors", "mask_token_id", "markov_rank"})
    return shape | {"layers": config.layers, "block_size": config.block_size}


def sample_tokens(target, count, length):
    """Return tokens [count, length], filled with the shipped seed prompts end to end, and repeated if need be."""
    tokens = torch.tensor(target.tokenizer.encode(" ".join(PROMPTS), verbose=False))
    positions = torch.arange(count * length) % len(tokens)
    return tokens[positions].view(count, length)


def write_target(folder, target, vocab_size=0):
    """Write the target's config, embedding, last norm and head, which is all that the trainers read of it.

    For a `vocab_size` above the target's, the rows of the embedding and the head are repeated. It returns the folder.
    """
    vocab_size = max(vocab_size, len(target.embedding))
    config = copy.deepcopy(target.config)
    config.update({"vocab_size": vocab_size, "tie_word_embeddings": False})
    config.save_pretrained(folder)
    rows = torch.arange(vocab_size) % len(target.embedding)
    weights = {
        "model.embed_tokens.weight": target.embedding[rows].cpu(),
        "lm_head.weight": target.teacher.weight[rows].cpu(),
        "model.norm.weight": decoder_of(target.model).norm.weight.cpu(),
    }
    save_file(weights, Path(folder, "model.safetensors"))
    return str(folder)


def join_features(features, taps):
    """Concatenate the features of several texts in the peers' layout, where a token's taps lie side by side."""
    taps_by_text = [torch.cat([part.taps[tap] for tap in taps], dim=-1) for part in features]
    final_by_text = [part.final for part in features]
    return {"taps": torch.cat(taps_by_text).cpu(), "final": torch.cat(final_by_text).cpu()}


def with_features(target, tokens, taps):
    """Run the target on `tokens` [count, length], and return them with their features: `tokens`, `taps` and `final`."""
    features = [target.run(row[None], taps) for row in tokens]
    return {"tokens": tokens, **join_features(features, taps)}


def write_case(folder, sample, *, length, num_tokens, vocab_size, draft_vocab_size):
    """Write a case of `num_tokens` tokens in documents of one length, and return the documents.

    `sample` comes from `with_features`. Speed does not depend on the text, so it is repeated to fill the documents.
    """
    positions = torch.arange(num_tokens) % sample["tokens"].numel()
    positions = positions.view(-1, length)  # [documents, length]
    tensors = {name: tensor.flatten(0, 1)[positions] for name, tensor in sample.items()}
    is_reply = torch.arange(length) >= (1 - REPLY_SHARE) * length
    tensors["supervised"] = is_reply.repeat(len(positions), 1)
    documents = list(map(Document, tensors["tokens"], tensors["supervised"]))
    tensors["vocabulary"] = draft_vocabulary(documents, vocab_size, draft_vocab_size)
    folder.mkdir(parents=True)
    save_file(tensors, folder / "features.safetensors")
    return documents
