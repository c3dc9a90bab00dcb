import json
import shutil
from collections import namedtuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from support import foreign, tiny
from support.foreign import TAPS
from support.methods import distinct_exports
from support.runs import contents, edit_json

MLP = "layers.0.mlp.up_proj.weight"
HEADS = "medusa_heads.pt"
Checked = namedtuple("Checked", ["errors", "warnings", "probe"])  # the first two are sets of topics


def tensor(name, change):
    """Return a corruption of one tensor. `change` maps the old one to the new one; None stands for no tensor."""

    def corrupt(folder):
        is_pickle = (folder / HEADS).exists()
        file = folder / (HEADS if is_pickle else "model.safetensors")
        load = torch.load if is_pickle else load_file
        save = torch.save if is_pickle else save_file
        tensors = {key: value.clone() for key, value in load(file).items()}
        changed = change(tensors.pop(name, None))
        if changed is not None:
            tensors[name] = changed.contiguous()
        save(tensors, file)

    return corrupt


def without(name):
    return tensor(name, lambda _: None)


def keys(file="config.json", **changes):
    return lambda folder: edit_json(folder / file, **changes)


def tree(paths):
    return lambda folder: (folder / "medusa_tree.json").write_text(json.dumps(paths))


def with_byte_order_mark(folder):
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-8-sig")


def both(*corruptions):
    return lambda folder: [corrupt(folder) for corrupt in corruptions]


# These are told from the files alone, as in someone else's drafter.
CORRUPTIONS = {
    "no head": ("eagle3", "vllm", without("lm_head.weight"), "missing"),
    "no final norm": ("eagle3", "vllm", without("norm.weight"), "missing"),
    "no token map": ("eagle3", "vllm", without("d2t"), "missing"),
    "ids for offsets": (
        "eagle3",
        "vllm",
        both(tensor("d2t", lambda x: x + torch.arange(32)), without("t2d")),
        "token map",
    ),
    "map of zeros": ("eagle3", "vllm", both(tensor("d2t", torch.zeros_like), without("t2d")), "token map"),
    "map past the end": ("eagle3", "vllm", tensor("d2t", lambda x: x + 384), "token map"),
    "map off by one": ("eagle3", "vllm", tensor("d2t", lambda x: x + 1), "token map"),
    "map in half precision": ("eagle3", "vllm", tensor("d2t", torch.Tensor.bfloat16), "token map"),
    "transposed": ("eagle3", "vllm", tensor("fc.weight", torch.t), "shape"),
    "NaN": ("eagle3", "vllm", tensor(MLP, lambda x: x.index_fill(0, torch.tensor(5), torch.nan)), "non-finite"),
    "norm with its switch off": ("eagle3", "vllm", tensor("input_norm.weight", lambda _: torch.ones(144)), "extra"),
    "switch without its norm": ("eagle3", "vllm", keys(fc_norm=True), "missing"),
    "taps past the target": ("eagle3", "vllm", keys(**{TAPS: [2, 4, 9]}), "taps"),
    "taps out of order": ("eagle3", "vllm", keys(**{TAPS: [5, 4, 2]}), "config"),
    "two taps": ("eagle3", "vllm", keys(**{TAPS: [2, 4]}), "config"),
    "short position limit": ("eagle3", "nxdi", keys(max_position_embeddings=64), "positions"),
    "RoPE at odds with itself": ("eagle3", "vllm", keys(rope_theta=10000), "rope"),
    "byte-order mark": ("eagle3", "vllm", with_byte_order_mark, "config"),
    "a word for RoPE": ("eagle3", "vllm", keys(rope_scaling="x"), "config"),
    "negative epsilon": ("eagle3", "vllm", keys(rms_norm_eps=-1), "config"),
    "partial RoPE": ("eagle3", "vllm", keys(partial_rotary_factor=0.5), "config"),
    "taps switched off": ("eagle3", "vllm", keys(eagle_config={"use_aux_hidden_state": False}), "config"),
    "nested switch": ("eagle3", "vllm", keys(eagle_config={"norm_before_fc": True}), "missing"),
    "nested taps": ("eagle3", "vllm", keys(**{TAPS: ...}, eagle_config={TAPS: [2, 4, 5]}), "config"),
    "another family's config": ("eagle", "vllm", keys(model_type="mixtral"), "config"),
    "integers": ("eagle3", "vllm", tensor("fc.weight", torch.Tensor.char), "values"),
    "head of zeros": ("medusa", "nxdi", tensor("medusa_head_1.1.weight", torch.zeros_like), "values"),
    "another mode's flag": ("eagle", "nxdi", keys("neuron_config.json", is_eagle3=True), "settings"),
    "Medusa in a batch": ("medusa", "nxdi", keys("neuron_config.json", batch_size=8), "settings"),
    "no width": ("eagle3", "vllm", keys(hidden_size=...), "config"),
    "a word for a size": ("eagle3", "vllm", keys(intermediate_size="many"), "config"),
    "unknown architecture": ("eagle", "vllm", keys(architectures=["Qwen2ForCausalLM"]), "config"),
    "fc bias": ("eagle", "vllm", tensor("fc.bias", lambda _: torch.ones(48)), "extra"),
    "bias key": ("eagle", "vllm", keys(bias=True), "missing"),
    "own head": ("eagle", "vllm", tensor("lm_head.weight", lambda _: torch.ones(384, 48)), "extra"),
    "bias flag off": ("medusa", "vllm", keys(medusa_fc_bias=...), "extra"),
    "no bias": ("medusa", "vllm", without("blocks.1.layers.0.bias"), "missing"),
    "no last head": ("medusa", "vllm", without("lm_heads.2.weight"), "missing"),
    "more heads than stored": ("medusa", "vllm", keys(num_heads=4), "missing"),
    "no embedding": ("eagle", "nxdi", without("embed_tokens.weight"), "missing"),
    "tied": ("eagle", "nxdi", keys(tie_word_embeddings=True), "dropped"),
    "window": ("eagle", "nxdi", keys(sliding_window=8), "dropped"),
    "transformers 5 RoPE": ("eagle", "nxdi", keys(rope_theta=..., rope_parameters={"rope_theta": 500}), "rope"),
    "token map on NxDI": ("eagle3", "nxdi", tensor("d2t", lambda _: torch.ones(384).long()), "extra"),
    "other taps on NxDI": ("eagle3", "nxdi", keys(**{TAPS: [1, 4, 5]}), "taps"),
    "norm switch on NxDI": ("eagle3", "nxdi", keys(norm_before_residual=True), "dropped"),
    "no input norm flag": ("eagle3", "nxdi", keys("neuron_config.json", enable_eagle_draft_input_norm=...), "settings"),
    "degree that does not divide": ("eagle3", "nxdi", keys("neuron_config.json", tp_degree=32), "engine"),
    "no NxDI bias": ("medusa", "nxdi", without("medusa_head_1.0.linear.bias"), "missing"),
    "orphan path": ("medusa", "nxdi", tree([[0], [0, 0], [1, 0, 0]]), "tree"),
    "shallow tree": ("medusa", "nxdi", tree([[0], [0, 0]]), "tree"),
}
# These leave a drafter that could be sound, so they need the record of what was exported.
CHANGES = {
    "other taps": ("eagle3", "vllm", keys(**{TAPS: [1, 4, 5]}), "taps"),
    "other RoPE": ("eagle3", "vllm", keys(rope_theta=..., rope_parameters=...), "rope"),
    "other switch": ("eagle3", "vllm", keys(norm_output=True), "dropped"),
    "shuffled head": ("medusa", "vllm", tensor("lm_heads.0.weight", lambda x: x.roll(7, 0)), "changed"),
    "square transposed": ("eagle", "vllm", tensor("layers.0.self_attn.o_proj.weight", torch.t), "changed"),
    "drafts for length": ("eagle", "nxdi", keys("neuron_config.json", speculation_length=3), "settings"),
}


@pytest.fixture
def copy(deep_run, tmp_path_factory):
    # Not in `tmp_path`, whose name may hold a method's.
    return lambda method, engine: shutil.copytree(
        deep_run(method) / "export" / engine, tmp_path_factory.mktemp("a") / "b"
    )


@pytest.fixture
def check(cli):
    def call(folder, engine, *options):
        result = cli("check", folder, "--engine", engine, *options, "--json")
        report = json.loads(result.out)
        findings = report["findings"]
        assert all(finding["problem"] for finding in findings)
        assert all(finding["cure"] for finding in findings)
        errors = {finding["topic"] for finding in findings if finding["severity"] == "error"}
        warnings = {finding["topic"] for finding in findings if finding["severity"] == "warning"}
        assert (result.code, report["passed"]) == (int(bool(errors)), not errors)
        return Checked(errors, warnings, report["probe"])

    return call


@distinct_exports
def test_every_export_of_ours_passes(cli, check, deep_run, deep_folder, method, engine):
    errors, _, probe = check(deep_run(method) / "export" / engine, engine, "--target", deep_folder)
    assert not errors
    assert probe["acceptance_length"] > 1.3
    result = cli("check", deep_run(method), "--engine", engine)
    assert result.code == 0
    assert "passes" in result.out
    assert ("plugin" in result.out and "experimental" in result.out) == ((method, engine) == ("medusa", "vllm"))


@pytest.mark.parametrize("name", [*CORRUPTIONS, *CHANGES])
def test_a_corruption_is_named(check, copy, deep_folder, name):
    method, engine, corrupt, topic = (CORRUPTIONS | CHANGES)[name]
    folder = copy(method, engine)
    corrupt(folder)
    assert topic in check(folder, engine).errors
    if name in CORRUPTIONS:
        (folder / "drafthead.json").unlink()
        assert topic in check(folder, engine, "--target", deep_folder).errors


def test_another_engines_export_is_named_as_that_before_its_faults(cli, deep_run):
    report = json.loads(cli("check", deep_run("eagle3") / "export/vllm", "--engine", "nxdi", "--json").out)
    assert report["findings"][0]["problem"].startswith("This export was made for vllm")
    assert "drafthead export --engine nxdi" in report["findings"][0]["cure"]


@distinct_exports
def test_a_sound_export_passes_without_its_record_too_and_fails_for_the_other_engine(check, copy, method, engine):
    folder = copy(method, engine)
    (folder / "drafthead.json").unlink()
    assert not check(folder, engine).errors
    other = {"vllm": "nxdi", "nxdi": "vllm"}[engine]
    # vLLM does read NxDI's EAGLE-3: as one with the full vocabulary and its own embedding.
    suits_both = (method, engine) == ("eagle3", "nxdi") or method == "draft_model"
    assert bool(check(folder, other).errors) != suits_both


def test_a_cast_to_half_precision_is_no_change(check, copy):
    folder = copy("eagle", "vllm")
    tensor(MLP, torch.Tensor.half)(folder)
    assert not check(folder, "vllm").errors


def test_an_engine_version_without_the_method(cli, check, copy):
    medusa = copy("medusa", "vllm")
    assert check(medusa, "vllm", "--engine-version", "0.33.0").errors == {"engine"}
    assert check(copy("eagle3", "nxdi"), "nxdi", "--engine-version", "1").errors == {"engine"}
    assert cli("check", medusa, "--engine", "vllm", "--engine-version", "latest").code == 2


def test_vllms_own_medusa_takes_neither_reduced_heads_nor_the_original_layout(
    check, copy, deep_run, deep_target, deep_folder, tmp_path
):
    reduced = copy("medusa", "vllm")
    keys(truncated_vocab_size=32)(reduced)
    assert "config" in check(reduced, "vllm", "--engine-version", "0.32").errors
    theirs = foreign.original_medusa(deep_run("medusa"), deep_target.model, tmp_path / "theirs")
    options = ["--target", deep_folder, "--no-probe"]
    assert check(theirs, "vllm", *options, "--engine-version", "0.32").errors == {"extra", "config", "shape", "target"}
    assert "config" in check(theirs, "vllm", *options).errors


def test_an_unknown_version_or_target_passes_with_a_warning(cli, check, copy, deep_folder, tmp_path):
    folder = copy("eagle3", "vllm")
    assert check(folder, "vllm", "--engine-version", "0.32.1")[:2] == (set(), set())
    assert "vLLM 9.0.0 is unverified" in cli("check", folder, "--engine", "vllm", "--engine-version", "9.0").out
    shutil.copy(deep_folder / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", architectures=["NewForCausalLM"])
    assert check(folder, "vllm", "--target", tmp_path)[:2] == (set(), {"engine"})


def test_an_export_is_checked_for_its_own_version_or_else_for_the_newest(check, copy):
    folder = copy("draft_model", "vllm")
    folder = folder.rename(folder.with_name("eagle3"))  # which only older versions take for the method
    manifest = json.loads((folder / "drafthead.json").read_text())
    assert manifest["settings"]["vllm"]["version"] == "0.36.0"
    for section, warnings in [({"version": "0.32.0"}, {"path"}), ({}, set())]:
        edit_json(folder / "drafthead.json", settings=manifest["settings"] | {"vllm": section})
        assert check(folder, "vllm").warnings == warnings


def test_a_short_position_limit_is_an_error_unless_vllm_can_raise_it(check, copy):
    folder = copy("eagle3", "vllm")
    edit_json(folder / "config.json", max_position_embeddings=64)
    assert check(folder, "vllm")[:2] == (set(), {"positions"})
    assert check(folder, "vllm", "--engine-version", "0.20").errors == {"positions"}
    yarn = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 2.0}
    edit_json(folder / "config.json", rope_parameters=yarn, rope_theta=...)
    assert "positions" in check(folder, "vllm").errors


@pytest.mark.parametrize(
    ("naming", "errors"),
    [
        (lambda taps: {"target_layer_ids": [tap - 1 for tap in taps]}, False),
        (lambda taps: {"eagle_config": {"layer_ids": taps}}, False),
        (lambda taps: {"dflash_config": {"target_layer_ids": [tap - 1 for tap in taps]}}, False),
        (lambda taps: {"eagle_config": {TAPS: taps}}, True),
    ],
)
def test_taps_are_read_from_the_keys_of_vllms_new_model_runner(check, copy, naming, errors):
    folder = copy("eagle3", "vllm")
    taps = [1, 3, 6]  # not those that vLLM would guess
    manifest = json.loads((folder / "drafthead.json").read_text())
    edit_json(folder / "drafthead.json", drafter=manifest["drafter"] | {"taps": taps})
    edit_json(folder / "config.json", **{TAPS: ...}, **naming(taps))
    assert ("taps" in check(folder, "vllm").errors) == errors


def test_vllm_takes_no_token_map_beside_a_whole_head(check, copy):
    folder = copy("eagle3", "nxdi")  # whose head has the whole vocabulary
    (folder / "drafthead.json").unlink()
    tensor("d2t", lambda _: torch.zeros(384).long())(folder)
    assert check(folder, "vllm").errors == {"extra"}


def test_an_eagle3_cannot_borrow_a_head_that_vllms_class_lacks(cli, copy):
    folder = copy("eagle3", "vllm")
    both(without("lm_head.weight"), without("d2t"), keys(draft_vocab_size=384))(folder)
    assert "none to lend" not in cli("check", folder, "--engine", "vllm").out
    record = json.loads((folder / "drafthead.json").read_text())["record"]
    record["target"]["architecture"] = "Cohere2MoeForCausalLM"
    edit_json(folder / "drafthead.json", record=record)
    assert "none to lend" in cli("check", folder, "--engine", "vllm").out


def test_another_target_or_tokenizer(check, copy, deep_folder, target_folder, tmp_path):
    folder = copy("eagle3", "vllm")
    assert "target" in check(folder, "vllm", "--target", target_folder).errors
    unrelated = tiny.save(tiny.random_model(seed=5, num_hidden_layers=8), tmp_path / "unrelated")
    assert check(folder, "vllm", "--target", unrelated).errors == {"target"}
    retokenized = shutil.copytree(deep_folder, tmp_path / "retokenized")
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<|new|>"])
    tokenizer.save_pretrained(retokenized)
    assert check(folder, "vllm", "--target", retokenized).errors == {"tokenizer"}


def test_the_targets_config_is_enough(check, copy, deep_folder, tmp_path):
    shutil.copy(deep_folder / "config.json", tmp_path)
    assert check(copy("eagle3", "vllm"), "vllm", "--target", tmp_path) == (set(), set(), None)


@pytest.mark.slow
def test_the_probe_tells_broken_from_weak(check, copy, whole_run, deep_run, deep_folder):
    options = ["--target", deep_folder, "--prompts", deep_run("eagle3") / "data/held_out.jsonl"]
    folder = copy("eagle3", "vllm")
    (folder / "drafthead.json").unlink()
    assert check(folder, "vllm", *options)[:2] == (set(), set())
    tensor("lm_head.weight", torch.neg)(folder)
    assert not check(folder, "vllm", *options, "--no-probe").errors
    assert check(folder, "vllm", *options).errors == {"probe"}
    weak = whole_run(f"target.model={deep_folder}", "drafter.method=medusa", "train.max_steps=1")
    errors, warnings, _ = check(weak, "vllm", *options)
    assert not errors
    assert "probe" in warnings


@pytest.mark.parametrize(
    ("writer", "topics"),
    [
        (foreign.speculators, set()),
        (foreign.original_eagle3, set()),
        (foreign.original_eagle, {"extra", "engine"}),
        (foreign.specforge, set()),
    ],
)
def test_what_vllm_makes_of_published_layouts(check, deep_run, deep_target, deep_folder, writer, topics, tmp_path):
    theirs = writer(deep_run(foreign.WRITERS[writer]), deep_target.model, tmp_path / "theirs")
    assert check(theirs, "vllm", "--target", deep_folder, "--no-probe").errors == topics


@pytest.mark.parametrize(
    ("method", "engine", "file"),
    [("eagle", "vllm", name) for name in ("model.safetensors", "config.json", "drafthead.json")]
    + [("medusa", "nxdi", name) for name in (HEADS, "medusa_tree.json", "neuron_config.json")],
    indirect=["method"],
)
def test_a_truncated_file_gets_exit_2(cli, copy, method, engine, file):
    path = copy(method, engine) / file
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    result = cli("check", path.parent, "--engine", engine)
    assert result.code == 2
    assert f"{file} is damaged" in result.err
    assert len(result.err.splitlines()) == 1


def test_a_folder_that_is_no_drafter_gets_exit_2(cli, check, deep_run, deep_folder, tmp_path):
    for path in (tmp_path, tmp_path / "nothing", deep_folder / "config.json"):
        assert cli("check", path, "--engine", "vllm").code == 2
    assert check(deep_run("eagle") / "drafter", "vllm").errors == {"format"}


@pytest.mark.parametrize("last", ["README.md", "out"])
def test_an_existing_output_is_never_half_overwritten(deep_run, tmp_path, monkeypatch, last):
    export_drafter(open_drafter(deep_run("eagle")), "vllm", tmp_path / "out")
    before = contents(tmp_path)
    replace = type(tmp_path).replace

    def failing(path, destination):
        if destination.name == last:
            raise OSError(28, "No space left on device")
        return replace(path, destination)

    monkeypatch.setattr(type(tmp_path), "replace", failing)
    with pytest.raises(OSError, match="No space"):
        export_drafter(open_drafter(deep_run("medusa")), "nxdi", tmp_path / "out")
    assert contents(tmp_path) == before
