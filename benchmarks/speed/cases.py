"""The target, and the files from which every trainer reads the same work."""

import copy
import json
from importlib.resources import files
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.configs.sections.target import TargetSettings
from drafthead.models.batch import Document
from drafthead.models.causal_lm import decoder_of
from drafthead.models.drafters.eagle3 import Eagle3
from drafthead.models.target.model import Target, load_target
from drafthead.train.initialize import draft_vocabulary

SUPERVISED = 0.7  # the share of each document that is its reply
PROMPTS = [json.loads(line)["prompt"] for line in (files("drafthead.data") / "prompts/seeds.jsonl").open()]


def open_target(name, device, precision):
    """Load a model. For a config.json, make one of that shape with random weights, which needs no network."""
    if not name.endswith(".json"):
        return load_target(TargetSettings(model=name, dtype=precision), on_cpu=device.type == "cpu")
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=getattr(torch, precision))
    words = Tokenizer(models.WordLevel(unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    vocab_size = model.config.get_text_config().vocab_size
    words.train_from_iterator(PROMPTS, trainers.WordLevelTrainer(vocab_size=vocab_size, special_tokens=["<end>", "?"]))
    template = "{{ messages[0].content }}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=template)
    return Target(model, tokenizer, name)


def taps_of(target):
    """Return the layers that EAGLE-3 reads of this target."""
    return Eagle3.architecture(DrafterSettings(), target.layer_config)["taps"]


def texts(target, count, length):
    """Return tokens [count, length]: the shipped seed prompts, end to end."""
    tokens = torch.tensor(target.tokenizer.encode(" ".join(PROMPTS), verbose=False))
    return tokens[torch.arange(count * length) % len(tokens)].view(count, length)


def write_target(folder, target, vocab_size=0):
    """Write what the trainers read of a target, and return the folder. A larger vocabulary repeats its rows."""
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


def as_peers_store(features):
    """Join the features of several texts, with the taps side by side."""
    taps = torch.cat([torch.cat(list(part.taps.values()), dim=-1) for part in features])
    return {"taps": taps.cpu(), "final": torch.cat([part.final for part in features]).cpu()}


def features_of(target, tokens):
    """Return `tokens` [count, length] together with their features."""
    return {"tokens": tokens, **as_peers_store([target.run(row[None], taps_of(target)) for row in tokens])}


def write_case(folder, features, *, length, num_tokens, vocab_size, draft_vocab_size):
    """Write so many tokens as documents of one length, and return the documents.

    Speed does not depend on the text, so `features` are repeated to fill them.
    """
    rows = (torch.arange(num_tokens) % features["tokens"].numel()).view(-1, length)
    tensors = {name: tensor.flatten(0, 1)[rows] for name, tensor in features.items()}
    tensors["supervised"] = (torch.arange(length) >= (1 - SUPERVISED) * length).repeat(len(rows), 1)
    documents = list(map(Document, tensors["tokens"], tensors["supervised"]))
    tensors["vocabulary"] = draft_vocabulary(documents, vocab_size, draft_vocab_size)
    folder.mkdir(parents=True)
    save_file(tensors, folder / "features.safetensors")
    return documents
