"""The script that writes vLLM's tables, on a made-up release. `make test-vllm-tables` runs it on real ones too."""

import importlib
import os
import shlex
import shutil
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from drafthead.configs.engines.vllm_releases import TABLES, Release
from support.runs import ROOT

SOURCES = shlex.split(os.environ.get("DRAFTHEAD_VLLM_SOURCES", ""))
MODELS = "vllm/model_executor/models"
NATIVE = ["Plain", "Tapped", "Heir", "Unmixed", "Headless", "Renamed", "Odd", "Injected", "Gone"]
TEXT_MODELS = {name: ("zoo", name) for name in NATIVE} | {
    name: ("vllm.models.split", name) for name in ("Same", "Split", "Lazy")
}
MULTIMODAL_MODELS = {name: ("zoo", name) for name in ("Wrapper", "Open", "OpenTapped", "Flat", "Hidden")}
VLLM = {
    "vllm-1.2.3.dist-info/METADATA": "",
    f"{MODELS}/registry.py": f"""
_TEXT_GENERATION_MODELS = {TEXT_MODELS}
_MULTIMODAL_MODELS = {MULTIMODAL_MODELS}
_SPECULATIVE_DECODING_MODELS = {{"MedusaModel": ("medusa", "Medusa")}}
_TRANSFORMERS_SUPPORTED_MODELS = {{"Moved": ("transformers", "TransformersForCausalLM")}}
_TRANSFORMERS_BACKEND_MODELS = {{"TransformersForCausalLM": ("transformers", "TransformersForCausalLM")}}
""",
    f"{MODELS}/interfaces.py": """
class EagleModelMixin: ...
class VocabParallelEmbedding: ...
class SupportsMultiModal:
    def get_language_model(self): ...
class SupportsEagle3:
    def set_aux_hidden_state_layers(self): ...
""",
    f"{MODELS}/transformers/__init__.py": """
from ..interfaces import SupportsEagle3
class TransformersForCausalLM(SupportsEagle3):
    def __init__(self):
        self.lm_head = Head()
    def set_aux_hidden_state_layers(self): ...
""",
    f"{MODELS}/zoo.py": """
from .interfaces import EagleModelMixin, SupportsMultiModal, VocabParallelEmbedding, SupportsEagle3 as Taps
def make_embedding() -> VocabParallelEmbedding: ...
class Doubled(VocabParallelEmbedding): ...
class Decoder:
    def __init__(self):
        if first_rank:
            self.embed_tokens = make_embedding()
class MixedDecoder(Decoder, EagleModelMixin): ...
class RenamedDecoder:
    def __init__(self):
        self.wte = VocabParallelEmbedding()
class OddDecoder:
    def __init__(self):
        self.embed_tokens = Doubled()
class Plain:
    decoder_class = Decoder
    def __init__(self):
        self.model = self.decoder_class()
        self.lm_head = Head()
class Tapped(Plain, Taps):
    decoder_class = MixedDecoder
class Heir(Tapped): ...
class Unmixed(Plain, Taps): ...
class Renamed(Plain):
    decoder_class = RenamedDecoder
class Odd(Plain):
    decoder_class = OddDecoder
class Headless:
    def __init__(self):
        self.model = self._build()
    def _build(self, kind=Decoder):
        return kind()
class Injected:
    def __init__(self, kind):
        self.model = kind()
class Wrapper(Taps):
    def __init__(self):
        self.language_model = cast(Any, init_model(architectures=["Tapped"]))
class Open(SupportsMultiModal):
    def __init__(self):
        self.language_model = init_vllm_registered_model(hf_config=config.text_config)
class OpenTapped(Open, Taps): ...
class Flat(Tapped, SupportsMultiModal): ...
class Hidden(SupportsMultiModal):
    def __init__(self):
        self.llm = Tapped()
""",
    "vllm/models/split/__init__.py": """
if is_cuda():
    from vllm.model_executor.models.zoo import Tapped as Same, Tapped as Split
else:
    from vllm.model_executor.models.zoo import Heir as Same, Plain as Split
def __getattr__(name):
    from vllm.model_executor.models.zoo import Tapped as Lazy
""",
    "vllm/config/speculative.py": """
class SpeculativeConfig:
    num_speculative_tokens_per_batch_size: list = None
    def guess(self):
        return "eagle-" in self.model
""",
    "vllm/config/vllm.py": "class VllmConfig: ...",
}
TRANSFORMERS = {
    "transformers/models/auto/modeling_auto.py": """
MODEL_MAPPING_NAMES = OrderedDict([("a", "A"), ("b_text", "B"), ("b", "Both"), ("c", "C"), ("d", "D")])
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES = OrderedDict([("a", "Plain"), ("b", "Text"), ("c", "X"), ("d", "Y"), ("e", "Z")])
MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES = OrderedDict([("b", "Wrapper"), ("f", "Speech")])
""",
    "transformers/models/all/modeling_all.py": """
class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * self.scale
class Normed(nn.Embedding):
    def forward(self, ids):
        return self.norm(super().forward(ids))
class A:
    def __init__(self):
        self.embed_tokens = nn.Embedding()
class B:
    def __init__(self):
        self.embed_tokens = Scaled()
class Both:
    def __init__(self):
        self.language_model = AutoModel.from_config()
class C:
    def __init__(self):
        self.wte = nn.Embedding()
class D:
    def __init__(self):
        self.embed_tokens = Normed()
""",
}


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("vllm_support")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def tables(script, tmp_path, monkeypatch):
    """Run the script on a source, beside the made-up transformers, and give the tables that it writes."""
    transformers = script.Transformers(write(tmp_path / "site", TRANSFORMERS), "9.9")
    monkeypatch.setattr(script, "installed_transformers", lambda: transformers)

    def written(source):
        monkeypatch.setattr(sys, "argv", ["vllm_support.py", str(source), "--output", str(tmp_path / "tables")])
        script.main()
        return {file.name: tomllib.loads(file.read_text()) for file in (tmp_path / "tables").iterdir()}

    return written


def test_each_architecture_has_what_its_classes_show_and_is_unknown_otherwise(tables, tmp_path):
    release = Release.model_validate(tables(write(tmp_path / "source", VLLM))["1.2.toml"])
    assert release.version == "1.2.3"
    assert release.architectures == {
        **{name: ["taps", "embedding", "head"] for name in ("Tapped", "Heir", "Same", "Lazy", "Wrapper")},
        **{name: ["backend", "taps", "head"] for name in ("Moved", "TransformersForCausalLM")},
        **{name: ["embedding", "head"] for name in ("Plain", "Unmixed")},
        **{name: ["unknown"] for name in ("Gone", "Split")},
        **{name: ["unknown", "no_taps"] for name in ("Odd", "Injected", "Hidden")},
        "Open": ["inner"],
        "OpenTapped": ["inner", "taps"],
        "Flat": ["taps", "head"],
        "Headless": ["embedding"],
        "Renamed": ["head"],
    }


def test_each_model_type_has_its_architecture_and_its_kind_of_embedding(tables, tmp_path):
    model_types = tables(write(tmp_path / "source", VLLM))["transformers.toml"]["model_types"]
    assert {name: tuple(row.values()) for name, row in model_types.items()} == {
        "a": ("Plain", "plain"),
        "b": ("Wrapper", "scaled"),
        "c": ("X", "missing"),
        "d": ("Y", "unknown"),
        "e": ("Z", "unknown"),
    }


def engine_config(method, body):
    return {"vllm/config/vllm.py": f"class VllmConfig:\n def {method}(self):\n  {body}"}


def drafters(*names):
    registry = f"{MODELS}/registry.py"
    return {registry: VLLM[registry].replace('"MedusaModel"', ": (), ".join(map(repr, names)))}


DFLASH_CONFIG = "vllm/v1/worker/gpu/spec_decode/dflash/config.py"
DYNAMIC = "if self.spec.uses_dynamic_speculative_decoding()"


@pytest.mark.parametrize(
    ("files", "changed"),
    [
        ({}, {}),
        (
            {"vllm/v1/worker/gpu/spec_decode/speculator_config.py": "def register_speculative_method(): ..."},
            {"method_plugins": True},
        ),
        (drafters("X"), {"own_medusa": False}),
        (
            {"vllm/config/speculative.py": "class SpeculativeConfig: ..."},
            {"depth_by_batch_size": False, "guesses_method_from_path": False},
        ),
        (engine_config("graphs", f"{DYNAMIC}: self.mode = Mode.PIECEWISE"), {"depth_by_batch_size": False}),
        (engine_config("graphs", f"{DYNAMIC} and not self.use_v2_model_runner: self.mode = Mode.PIECEWISE"), {}),
        (engine_config("_v2_runner_unsupported_features", f"{DYNAMIC}: return [1]"), {"depth_by_batch_size": False}),
        (engine_config("_v1_runner_unsupported_features", f"{DYNAMIC}: return [1]"), {}),
        (engine_config("_limit_max_model_len_to_draft", "..."), {"lowers_length_to_drafts": True}),
        (drafters("MedusaModel", "DFlashDraftModel", "DFlash2DraftModel"), {}),
        (
            drafters("MedusaModel", "DFlashDraftModel", "DFlash2DraftModel", "Qwen3DSparkModel"),
            {"block_drafters": True},
        ),
        ({DFLASH_CONFIG: "class DFlashSpeculatorConfig: ..."}, {}),
        (
            {DFLASH_CONFIG: "class DFlashSpeculatorConfig:\n def sample_from_anchor(): ..."},
            {"dflash_from_anchor": True},
        ),
    ],
)
def test_a_releases_features_follow_its_source(tables, tmp_path, files, changed):
    table = tables(write(tmp_path / "source", VLLM | files))["1.2.toml"]
    features = {"own_medusa": True, "depth_by_batch_size": True, "guesses_method_from_path": True}
    features |= {"method_plugins": False, "lowers_length_to_drafts": False}
    features |= {"block_drafters": False, "dflash_from_anchor": False}
    assert {name: value for name, value in table.items() if isinstance(value, bool)} == features | changed


def test_a_wheel_reads_as_its_folder_does(tables, tmp_path):
    folder = write(tmp_path / "source", VLLM)
    assert tables(shutil.make_archive(tmp_path / "wheel", "zip", folder)) == tables(folder)


@pytest.mark.parametrize("lost", ["vllm-1.2.3.dist-info/METADATA", f"{MODELS}/registry.py", "vllm/config/vllm.py"])
def test_a_source_of_another_layout_writes_nothing(tables, tmp_path, capsys, lost):
    source = write(tmp_path / "source", {name: text for name, text in VLLM.items() if name != lost})
    with pytest.raises(SystemExit):
        tables(source)
    assert "cannot be read as a release of vLLM" in capsys.readouterr().err
    assert not (tmp_path / "tables").exists()


@pytest.mark.outside
@pytest.mark.skipif(not SOURCES, reason="run `make test-vllm-tables`")
def test_the_shipped_tables_are_what_the_script_writes(script):
    transformers = script.installed_transformers()
    shipped = (TABLES / "transformers.toml").read_text()
    if (version := tomllib.loads(shipped)["version"]) != transformers.version:
        pytest.skip(f"the tables were written with transformers {version}")
    assert transformers.table() == shipped
    for source in map(Path, SOURCES):
        release = script.Vllm(source if source.is_dir() else zipfile.Path(source))
        assert release.table(transformers) == (TABLES / release.file_name).read_text()
