"""The block drafters on vLLM: what it computes from their exports, and what `check` says of files that it misreads."""

import json
import shlex
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from drafthead.configs.sections.export import ExportSettings
from drafthead.errors import CheckError, InputError
from drafthead.export.artifact import Artifact
from drafthead.export.check import check_files
from drafthead.export.engines.vllm import block
from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from drafthead.models.drafters.block_config import Visibility
from drafthead.models.target.files import TargetFiles
from support import contracts, tiny, twins
from support.block_formats import nested, saved, speculators, without
from support.random_drafter import IMPORTED_BLOCK_DRAFTERS, MIXED_LAYERS, REDUCED, layered_eagle3, random_drafter
from support.runs import edit_json

WINDOWED = {"visibility": (Visibility(window=6),) * 2}
FROM_ANCHOR = {"sample_from_anchor": True}


@pytest.fixture(scope="module")
def windowed(target, tmp_path_factory):
    """Give a method's drafter with a window, and its export. Tests must change neither."""

    @cache
    def exported(method):
        drafter = random_drafter(method, target, **WINDOWED)
        drafter.network.fc_scales.uniform_(0.5, 2)
        return drafter, export_drafter(drafter, "vllm", tmp_path_factory.mktemp("export"))

    return exported


@pytest.mark.parametrize(("name", "vllms_name"), [("dflash", "dflash"), ("dflash2", "dflash"), ("dspark", "dspark")])
def test_vllms_maths_gives_our_drafts_with_a_window_and_random_norms(windowed, target, name, vllms_name):
    drafter, export = windowed(name)
    twins.assert_engine_agrees(contracts.vllm, export.folder, target, drafter.network, num_documents=2)
    speculation = {"method": vllms_name, "model": str(export.folder), "num_speculative_tokens": 3}
    assert json.loads(shlex.split(export.serve_command)[-1]) == speculation


@pytest.mark.parametrize("name", [*IMPORTED_BLOCK_DRAFTERS, "eagle3"])
def test_so_it_does_with_the_traits_of_other_trainers(target, name, tmp_path):
    if name == "eagle3":
        drafter = layered_eagle3(target, 3)
    else:
        drafter = random_drafter(name, target, **IMPORTED_BLOCK_DRAFTERS[name])
    export_drafter(drafter, "vllm", tmp_path)
    twins.assert_engine_agrees(contracts.vllm, tmp_path, target, drafter.network, num_documents=2)


def test_the_markov_heads_rows_follow_a_token_map_in_any_order(target, tmp_path):
    network = random_drafter("dspark", target, **REDUCED).network
    rows = {name: network.state_dict()[name].flip(0) for name in ("lm_head.weight", "markov_head.markov_w2.weight")}
    saved(network, tmp_path, more_tensors=rows | {"d2t": network.vocabulary.flip(0) - torch.arange(32)})
    read = open_drafter(tmp_path, target.identity.model).network
    assert torch.equal(read.markov_head.markov_w2.weight, network.markov_head.markov_w2.weight)


# The export's proof.


@pytest.mark.parametrize(
    ("name", "part", "message"),
    [
        ("dflash", "layers.1.self_attn.k_norm.weight", "other tokens"),
        ("dflash2", "layers.0.mlp_conv.kernel_projection.weight", "other tokens"),
        ("dflash2", "candidate_selector.successor_codebook", "another candidate_selector.successor_codebook"),
        ("dspark", "markov_head.markov_w1.weight", "another markov_head.markov_w1"),
        ("dspark", "sliding_window", "another window"),
    ],
)
def test_an_export_that_reads_back_differently_is_not_written(windowed, name, part, message, tmp_path, monkeypatch):
    drafter, _ = windowed(name)
    write = block.write_checkpoint

    def with_one_change(folder, keys, tensors):
        if part in keys:
            write(folder, keys | {part: keys[part] + 1}, tensors)
        else:  # only in the last row, which no probe's token reaches
            write(folder, keys, tensors | {part: torch.cat([tensors[part][:-1], -tensors[part][-1:]])})

    monkeypatch.setattr(block, "write_checkpoint", with_one_change)
    with pytest.raises(CheckError, match=message):
        export_drafter(drafter, "vllm", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_older_vllm_gets_no_dflash_whose_root_drafts(target, tmp_path):
    settings = ExportSettings(vllm={"version": "0.34"})
    with pytest.raises(InputError, match=r"other_first_slot.*version=0.36.0"):
        export_drafter(random_drafter("dflash", target, **FROM_ANCHOR), "vllm", tmp_path, settings=settings)


# What vLLM loads without an error, and drafts wrongly with.


def found(folder, version=None, target=None):
    """Return the topics of the findings. A warning's ends in a question mark."""
    findings = check_files(Artifact(folder), "vllm", version, target)
    return {finding.topic + ("" if finding.severity == "error" else "?") for finding in findings}


def changed(**changes):
    return lambda keys: keys | changes


def lost(*names):
    return lambda keys: without(keys, *names)


def nested_change(**changes):
    return lambda keys: keys | nested(keys, **changes)


def as_speculators(layer=lambda keys: keys, **changes):
    return lambda keys: speculators(layer(keys)) | changes


NO_ROPE_BASE = lost("rope_theta", "rope_parameters")
# Someone else's drafter: its method, its traits, its config made from our plain one, and what is found.
FOREIGN = {
    "sound and plain": ("dflash2", WINDOWED, changed(), set()),
    "sound as speculators'": ("dspark", REDUCED, as_speculators(), set()),
    "SpecForge's class": ("dspark", {}, changed(architectures=["DSparkDraftModel"]), set()),
    "a window and no causality": ("dflash", WINDOWED, lost("is_causal"), {"causality?"}),
    "a window for all layers": ("dflash", {}, lambda keys: keys | nested(keys, use_swa=True, swa_window_size=6), set()),
    "a window that is switched off": ("dflash", WINDOWED, lost("use_sliding_window"), {"config"}),
    "full layers served causally": ("dflash", {}, as_speculators(sliding_window_non_causal=False), {"causality"}),
    "mixed layers served causally": (
        "dflash2",
        {"visibility": MIXED_LAYERS},
        as_speculators(),
        {"causality", "window?"},
    ),
    "sliding layers served causally": ("dspark", WINDOWED, as_speculators(), {"causality", "window?"}),
    "a window from the root": ("dflash2", WINDOWED, as_speculators(), {"window?"}),
    "no rotary base": ("dflash", {}, NO_ROPE_BASE, {"rope"}),
    "no rotary base as speculators'": ("dflash", {}, as_speculators(NO_ROPE_BASE), {"rope"}),
    "two rotary bases": ("dspark", {}, changed(rope_theta=10000), {"rope"}),
    "no taps": ("dflash", {}, nested_change(target_layer_ids=None), {"config"}),
    "other taps at the top": ("dflash", {}, changed(eagle_aux_hidden_state_layer_ids=[0, 1, 2]), {"taps"}),
    "two first slots": ("dflash", {}, nested_change(sample_from_anchor=True), {"config"}),
    "a first slot where DSpark's is not read": (
        "dspark",
        {},
        lambda keys: without(keys, "sample_from_anchor") | nested(keys, sample_from_anchor=False),
        {"first slot"},
    ),
    "a first slot by default": (
        "dspark",
        {},
        lambda keys: without(speculators(keys), "sample_from_anchor"),
        {"first slot"},
    ),
    "a scale at the top": (
        "dflash2",
        {},
        lambda keys: keys | nested(keys, output_multiplier=None) | {"output_multiplier": 2},
        {"dropped"},
    ),
    "no size of the selector": ("dflash2", {}, nested_change(selector_top_k=None), {"config"}),
    "a head that is only named": ("dflash", {}, changed(has_own_lm_head=True), {"missing"}),
}


@pytest.mark.parametrize("case", FOREIGN)
def test_check_compares_vllms_reading_with_the_authors(target, case, tmp_path):
    name, traits, edit, topics = FOREIGN[case]
    assert found(saved(random_drafter(name, target, **traits).network, tmp_path, edit)) == topics


@pytest.mark.parametrize(
    ("edit", "topics"),
    [
        (lost("is_causal"), {"causality", "causality?"}),
        (changed(sliding_window=7), {"dropped"}),
        (changed(sample_from_anchor=True), {"first slot"}),
        (nested_change(mask_token_id=5), {"mask token"}),
        (nested_change(selector_top_k=4), {"dropped"}),
        (nested_change(final_logit_softcapping=9), {"dropped"}),
        (changed(architectures=["Qwen3ForCausalLM"]), {"config"}),
        (changed(max_position_embeddings=64), {"positions?"}),
    ],
)
def test_check_notices_an_edit_to_an_export_of_ours(windowed, edit, topics, tmp_path):
    folder = shutil.copytree(windowed("dflash2")[1].folder, tmp_path / "copy")
    (folder / "config.json").write_text(json.dumps(edit(json.loads((folder / "config.json").read_text()))))
    assert found(folder) == topics


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("dflash", "hidden_norm.weight"),
        ("dflash2", "candidate_selector.predecessor_codebook"),
        ("dspark", "markov_head.markov_w2.weight"),
        ("dspark", "lm_head.weight"),
        ("dspark", "d2t"),
    ],
)
def test_check_names_a_missing_tensor(target, name, tensor, tmp_path):
    saved(random_drafter(name, target, **REDUCED if name == "dspark" else {}).network, tmp_path)
    save_file(without(load_file(tmp_path / "model.safetensors"), tensor), tmp_path / "model.safetensors")
    assert found(tmp_path) == {"missing"}


@pytest.mark.parametrize(("version", "topics"), [("0.34.0", {"engine", "first slot"}), ("0.35.0", set())])
def test_a_dflash_whose_root_drafts_is_misread_by_older_versions(target, version, topics, tmp_path):
    assert found(saved(random_drafter("dflash", target, **FROM_ANCHOR).network, tmp_path), version) == topics


def test_check_doubts_a_drafter_that_may_expect_its_targets_scaled_embedding(target, tmp_path):
    tiny.random_model("gemma", rope_parameters=target.config.rope_parameters).config.save_pretrained(tmp_path / "gemma")
    gemma = TargetFiles(str(tmp_path / "gemma"))
    folder = saved(random_drafter("dflash", target).network, tmp_path / "drafter")
    assert found(folder, target=gemma) == {"engine"}  # this vLLM would lend it a module that scales
    edit_json(tmp_path / "gemma/config.json", architectures=["Gemma4ForCausalLM"])  # whose module does not
    gemma = TargetFiles(str(tmp_path / "gemma"))
    assert not found(folder, target=gemma)
    saved(random_drafter("dflash", target).network, folder, nested_change(input_embedding_scale=None))
    assert found(folder, target=gemma) == {"embedding?"}
    saved(random_drafter("dflash", target).network, folder, nested_change(input_embedding_scale=7))
    with pytest.raises(InputError, match="input_embedding_scale 7"):
        found(folder, target=gemma)
