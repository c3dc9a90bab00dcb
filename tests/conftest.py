"""The fixtures that all tests share: tiny models, a recipe for them, drafters, and whole runs."""

import copy
import gc
import os
import sys
import tempfile
from functools import cache, lru_cache
from types import SimpleNamespace

# Set before any library reads them. Exactness is tested on the CPU, in float32.
os.environ.update(
    ACCELERATE_USE_CPU="true",
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    TRANSFORMERS_VERBOSITY="error",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="disabled",
    # Not the user's own. The name keeps the folder until the tests end.
    XDG_STATE_HOME=(_state_home := tempfile.TemporaryDirectory(prefix="drafthead-state-")).name,
)

import pytest
import yaml
from filelock import FileLock
from hypothesis import settings

from drafthead.cli.main import main
from drafthead.cli.pipeline import run
from drafthead.configs.loader import load_recipe
from drafthead.configs.methods import METHODS
from drafthead.configs.sections.target import TargetSettings
from drafthead.export.opening import open_drafter
from drafthead.models.target.model import load_target
from support import tiny, toy_method, twins
from support.methods import DISTINCT_METHODS, NXDI_METHODS
from support.mock_wandb import mock_wandb
from support.quick_drafter import quick_drafter

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@lru_cache(maxsize=1)  # so it does nothing until more is imported
def freeze_imports(num_modules):
    """Hide what exists from the garbage collector. A run calls that between its stages, and it would search it all."""
    gc.collect()
    gc.freeze()


def pytest_runtest_logstart():
    freeze_imports(len(sys.modules))


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """The folder that holds each worker's own."""
    worker_folder = tmp_path_factory.getbasetemp()
    return worker_folder.parent if "PYTEST_XDIST_WORKER" in os.environ else worker_folder


@pytest.fixture(scope="session")
def model_folder(shared_folder, tmp_path_factory):
    """Give the folder of the model of this name, which only the first worker to ask for it makes."""

    def folder(name, make):
        with FileLock(shared_folder / f"{name}.lock"):
            if not (shared_folder / name).exists():
                tiny.save(make(), tmp_path_factory.mktemp("model")).rename(shared_folder / name)
        return shared_folder / name

    return folder


@pytest.fixture(scope="session")
def target_folder(model_folder):
    return model_folder("target", tiny.learnt_model)


@pytest.fixture(scope="session")
def target(target_folder):
    return load_target(TargetSettings(model=str(target_folder)))


@pytest.fixture(scope="session")
def recipe_file(target_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe")
    source = tiny.write_jsonl(folder / "prompts.jsonl", [{"prompt": text} for text in tiny.prompts(120, seed=2)])
    recipe = {
        "target": {"model": str(target_folder)},
        "data": {"sources": [str(source)], "max_samples": 24, "max_new_tokens": 20, "validation_samples": 6},
        "drafter": {"vocab_size": 32},
        "train": {"epochs": 2, "batch_tokens": 128, "precision": "float32", "save_every": 3, "log_every": 1},
        "eval": {"max_new_tokens": 20, "accelerator": "H100"},  # a roofline, as timings vary
        "export": {"vllm": {"depth": 3}, "nxdi": {"depth": 3}},
        "tracking": {"wandb": "off"},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


@pytest.fixture(scope="session")
def small_folder(model_folder):
    return model_folder("small", tiny.small_model)


@pytest.fixture(scope="session")
def completed(small_folder):
    """Give a function that adds a start to the overrides of a draft model. One of their own comes later, and wins."""

    def complete(overrides):
        if "drafter.method=draft_model" in overrides:
            return [f"drafter.init={small_folder}", *overrides]
        return list(overrides)

    return complete


@pytest.fixture
def recipe(recipe_file, completed, tmp_path):
    """Make the tiny recipe with overrides. Its output is `tmp_path/run` unless one of them says otherwise."""
    return lambda *overrides: load_recipe(recipe_file, [f"output={tmp_path / 'run'}", *completed(overrides)])


@pytest.fixture(params=DISTINCT_METHODS)
def method(request):
    """Each distinct method. The marks in `support/methods.py` give a test all methods, or fewer."""
    return request.param


@pytest.fixture(scope="session")
def whole_run(recipe_file, completed, tmp_path_factory):
    """Give the folder of a whole run with these overrides, made once. Tests must not change it."""

    @cache
    def folder(*overrides):
        output = tmp_path_factory.mktemp("run")
        longer = ["data.max_samples=80", "train.epochs=4", "train.learning_rate=0.01", "train.save_every=20"]
        run(load_recipe(recipe_file, [*longer, *completed(overrides), f"output={output}"]))
        return output

    return folder


@pytest.fixture
def finished_run(whole_run, method):
    return whole_run(f"drafter.method={method}")


@pytest.fixture(scope="session")
def deep_folder(model_folder):
    """A target with enough layers for the published taps, which NxDI insists on, and a head of its own."""
    return model_folder("deep", lambda: tiny.learnt_model(num_hidden_layers=8, tie_word_embeddings=False))


@pytest.fixture(scope="session")
def deep_target(deep_folder):
    return load_target(TargetSettings(model=str(deep_folder)))


@pytest.fixture(scope="session")
def deep_run(whole_run, deep_folder):
    """Give a method's run on that target, exported for vLLM, and for NxDI if that serves it."""
    nxdi = ["export.engines=[vllm, nxdi]", "export.nxdi.max_model_len=128"]
    nxdi.append("export.nxdi.generation=2")  # the one that has the most methods

    def folder(method):
        engines = nxdi if method in NXDI_METHODS else []
        return whole_run(f"drafter.method={method}", f"target.model={deep_folder}", *engines)

    return folder


@pytest.fixture
def trained(finished_run, target):
    drafter = open_drafter(finished_run)
    drafter.attach(target)
    return drafter


@pytest.fixture
def drafter(trained):
    """The network of a method's whole run. A test that needs no run takes `any_drafter`."""
    return trained.network


@pytest.fixture(scope="session")
def quick_drafter_of(target, small_folder):
    """Give a method's briefly trained network, made once. Tests must not change it."""
    documents = twins.documents(target, 24, seed=3)

    @cache
    def drafter(method):
        return quick_drafter(method, target, small_folder, lambda network: twins.batch_of(target, network, documents))

    return drafter


@pytest.fixture(params=[*sorted(METHODS), toy_method.NAME])
def any_drafter(request, quick_drafter_of):
    """A briefly trained network of each method, the toy one included. It needs no data stage, evaluation or export."""
    with toy_method.toy_method():
        yield copy.deepcopy(quick_drafter_of(request.param))


@pytest.fixture
def no_login(tmp_path, monkeypatch):
    """Leave W&B as it is for a new user, in a new working folder. It reads its settings anew when it is next used."""
    import wandb

    for name in [name for name in os.environ if name.startswith("WANDB_") and name != "WANDB_ERROR_REPORTING"]:
        monkeypatch.delenv(name)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")  # a mistake here must not leave the machine
    monkeypatch.setattr(wandb, "run", None)  # a disabled run stays there after its `with` block
    monkeypatch.chdir(tmp_path)
    wandb.teardown()
    yield
    wandb.teardown()


@pytest.fixture
def wandb_server(no_login, monkeypatch):
    """Give a mock of W&B's server, to which the real client is logged in."""
    with mock_wandb(monkeypatch) as server:
        yield server
        sys.modules["wandb"].teardown()  # while the server still answers


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run a command in this process."""

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["drafthead", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=exit_info.value.code, out=out, err=err)

    return call


@pytest.fixture(autouse=True)
def undrawn_plots(request, monkeypatch):
    """Draw an evaluation's plots only in the tests of reports and of the pipeline, as that is slow."""
    if request.path.parent.name != "report" and not request.path.name.startswith("test_pipeline"):
        monkeypatch.setattr("drafthead.eval.report.html.plot", lambda *_, **__: "")
