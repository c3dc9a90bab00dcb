"""Block drafters in other trainers' formats. tests/peers holds the same against those trainers' own code."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.errors import InputError
from drafthead.export.artifact import Artifact
from drafthead.export.check import check_files
from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from drafthead.models.drafters.block_config import Visibility
from drafthead.train.warm_start import continued_drafter
from support import twins
from support.block_formats import (
    deepspec,
    nested,
    older_speculators,
    plain,
    saved,
    sliding_by_one_key,
    specforge,
    speculators,
    without,
    z_lab,
)
from support.random_drafter import random_drafter

TEXT = list(range(260, 285))
MIXED = (Visibility(window=6, causal=True), Visibility())
WINDOWED = (Visibility(window=6),) * 2
REDUCED = {"borrows_head": False, "draft_vocab_size": 32}
COPIES = {"borrows_head": False, "switches": ("own_embedding", "own_head")}


def imported(folder, target):
    drafter = open_drafter(folder, target.identity.model)
    drafter.attach(target)
    return drafter.network


@pytest.mark.parametrize(
    ("method", "changes", "edit"),
    [
        ("dflash", {"visibility": MIXED}, z_lab),
        ("dflash", {"visibility": WINDOWED}, sliding_by_one_key),
        ("dflash", {"sample_from_anchor": True, **COPIES}, deepspec),
        ("dflash", {"visibility": MIXED, **REDUCED}, speculators),
        ("dflash2", {"visibility": WINDOWED, "input_embedding_scale": 3.0, "final_logit_softcapping": 2.0}, plain),
        ("dflash2", {"visibility": WINDOWED, "selector_top_k": 5}, speculators),
        ("dspark", {"enable_confidence_head": False, **COPIES}, deepspec),
        ("dspark", {"confidence_head_with_markov": False}, specforge),
        ("dspark", REDUCED, speculators),
        ("dspark", {"sample_from_anchor": False}, older_speculators),
        ("dspark", {}, older_speculators),
    ],
)
def test_each_format_is_read_as_its_author_meant(target, tmp_path, method, changes, edit):
    theirs = random_drafter(method, target, **changes).network
    ours = imported(saved(theirs, tmp_path, edit), target)
    assert ours.config == theirs.config
    assert_close(twins.chain_logits(ours, target, TEXT, 5), twins.chain_logits(theirs, target, TEXT, 5))


@pytest.mark.parametrize(
    ("method", "edit", "message"),
    [
        ("dflash", lambda keys: keys | {"architectures": ["DominoDraftModel"]}, "DominoDraftModel"),
        ("dflash", lambda keys: keys | {"architectures": ["Qwen3ForCausalLM"]}, "class Qwen3ForCausalLM"),
        ("dflash", lambda keys: keys | nested(keys, projector_type="domino"), "projector_type domino"),
        ("dflash", lambda keys: keys | nested(keys, shift_label=True), "shift_label"),
        ("dflash", lambda keys: keys | nested(keys, input_embedding_scale=7), "input_embedding_scale"),
        ("dflash", lambda keys: keys | nested(keys, target_layer_ids=None), "does not name its taps"),
        ("dflash", lambda keys: without(keys, "rope_theta", "rope_parameters"), "no rope_theta"),
        ("dflash", lambda keys: speculators(without(keys, "rope_theta", "rope_parameters")), "no rope_theta"),
        ("dflash", lambda keys: keys | {"mask_token_id": 1}, "mask_token_id is 1 at the top"),
        ("dflash", lambda keys: keys | {"is_causal": "false"}, "without quotes"),
        ("dflash", lambda keys: keys | {"num_hidden_layers": "2"}, "num_hidden_layers is '2'.*without quotes"),
        ("dflash", lambda keys: keys | nested(keys, target_layer_ids=["0", "1"]), "target_layer_ids is .'0'"),
        ("dflash", lambda keys: speculators(keys) | {"block_size": "4"}, "block_size is '4'"),
        ("dflash", lambda keys: keys | {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("dflash", lambda keys: speculators(keys) | {"speculators_model_type": "xpress"}, "xpress drafter"),
        ("dflash", lambda keys: speculators(keys) | {"message_dim": 8}, "message_dim"),
        ("dspark", lambda keys: specforge(keys) | nested(keys, attention_mode="mla"), "attention_mode mla"),
        ("dspark", lambda keys: speculators(keys) | {"markov_head_type": "rnn"}, "markov_head_type rnn"),
        ("dspark", lambda keys: keys | {"architectures": ["DFlashDraftModel"]}, "no place for .*markov"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(target, tmp_path, method, edit, message):
    folder = saved(random_drafter(method, target).network, tmp_path, edit)
    with pytest.raises(InputError, match=message):
        imported(folder, target)


@pytest.mark.parametrize(("edit", "words"), [(z_lab, "no is_causal"), (speculators, "window that ends at the root")])
def test_a_doubt_reaches_the_export_and_the_check_for_any_engine(target, tmp_path, edit, words):
    folder = saved(random_drafter("dflash", target, visibility=WINDOWED).network, tmp_path / "theirs", edit)
    export = export_drafter(open_drafter(folder, target.identity.model), "vllm", tmp_path / "out")
    assert words in " ".join(export.cautions)
    assert any(words in finding.problem for finding in check_files(Artifact(folder), "sglang"))


def test_a_trained_head_over_the_whole_vocabulary_is_not_taken_for_a_copy(target, tmp_path):
    drafter = random_drafter("dspark", target, borrows_head=False)
    read = open_drafter(export_drafter(drafter, "vllm", tmp_path).folder).network
    continued = read.without_copy("own_head")  # as a warm start does
    assert continued.config.reduced_head
    assert torch.equal(continued.head(0), drafter.network.head(0))


def test_a_trained_mask_embedding_takes_the_place_of_the_targets_row(target, tmp_path):
    theirs = random_drafter("dflash", target).network
    token = theirs.config.mask_token_id
    row = torch.randn(theirs.config.hidden_size)
    folder = saved(theirs, tmp_path)
    torch.save({"embedding": row, "mask_token_id": token}, folder / "mask_embedding.pt")
    theirs.tie_to_target(target.embedding.index_put([torch.tensor(token)], row), target.teacher.weight)
    ours = imported(folder, target)
    assert_close(twins.chain_logits(ours, target, TEXT, 5), twins.chain_logits(theirs, target, TEXT, 5))

    fine_tune = SimpleNamespace(embedding=target.embedding + 1e-3 * torch.randn_like(target.embedding))
    for present in (target, fine_tune):
        continued = continued_drafter(ours, DrafterSettings(method="dflash", depth=3), None, present)
        assert torch.equal(continued.own_embedding, present.embedding.index_put([torch.tensor(token)], row))
    copy = random_drafter("dflash", target, switches=("own_embedding",)).network
    assert not continued_drafter(copy, DrafterSettings(method="dflash", depth=3), None, fine_tune).config.switches

    for stored, message in [({"embedding": row, "mask_token_id": token + 1}, "is for token"), (row.repeat(3), "48")]:
        torch.save(stored, folder / "mask_embedding.pt")
        with pytest.raises(InputError, match=message):
            imported(folder, target)
