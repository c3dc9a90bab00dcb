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

SUPERVISED = 0.7
PROMPTS = [json.loads(line)["prompt"] for line in (files("drafthead.data") / "prompts/seeds.jsonl").open()]


def open_target(name, device, precision):
    """A model, or for a config.json one of that shape with random weights. That needs no network."""
    if not name.endswith(".json"):
        return load_target(TargetSettings(model=name, dtype=precision), on_cpu=device.type == "cpu")
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=getattr(torch, precision))
    words = Tokenizer(models.WordLevel(unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    size = model.config.get_text_config().vocab_size
    words.train_from_iterator(PROMPTS, trainers.WordLevelTrainer(vocab_size=size, special_tokens=["<end>", "?"]))
    template = "{{ messages[0].content }}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=template)
    return Target(model, tokenizer, name)


def taps_of(target):
    return Eagle3.architecture(DrafterSettings(), target.layer_config)["taps"]


def texts(target, count, length):
    """[count, length]: the shipped seed prompts, end to end."""
    tokens = torch.tensor(target.tokenizer.encode(" ".join(PROMPTS), verbose=False))
    return tokens[torch.arange(count * length) % len(tokens)].view(count, length)


def write_target(folder, target, vocab_size=0):
    """What the trainers read of a target. A larger vocabulary repeats its rows."""
    config, size = copy.deepcopy(target.config), max(vocab_size, len(target.embedding))
    config.update({"vocab_size": size, "tie_word_embeddings": False})
    config.save_pretrained(folder)
    rows = torch.arange(size) % len(target.embedding)
    weights = {"model.embed_tokens": target.embedding[rows], "lm_head": target.teacher.weight[rows]}
    weights["model.norm"] = decoder_of(target.model).norm.weight
    save_file({f"{name}.weight": own.cpu() for name, own in weights.items()}, Path(folder, "model.safetensors"))
    return str(folder)


def features_of(target, tokens):
    """Of each row of `tokens`. The taps are side by side, as the peers store them."""
    found = [target.run(row[None], taps_of(target)) for row in tokens]
    taps = torch.cat([torch.cat(list(own.taps.values()), dim=-1) for own in found])
    return {"tokens": tokens, "taps": taps.cpu(), "final": torch.cat([own.final for own in found]).cpu()}


def write_case(folder, features, length, tokens, vocab_size, draft_vocab_size):
    """`tokens` in documents of `length`. Speed does not depend on the text, so `features` are repeated to fill them."""
    rows = (torch.arange(tokens) % features["tokens"].numel()).view(-1, length)
    tensors = {name: own.flatten(0, 1)[rows] for name, own in features.items()}
    tensors["supervised"] = (torch.arange(length) >= (1 - SUPERVISED) * length).repeat(len(rows), 1)
    documents = list(map(Document, tensors["tokens"], tensors["supervised"]))
    tensors["vocabulary"] = draft_vocabulary(documents, vocab_size, draft_vocab_size)
    folder.mkdir(parents=True)
    save_file(tensors, folder / "features.safetensors")
    return documents
