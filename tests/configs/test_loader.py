import pytest

from drafthead.configs.loader import SHIPPED, load_recipe, save_recipe
from drafthead.errors import InputError


@pytest.mark.parametrize("name", [path.stem for path in SHIPPED.glob("*.yaml")])
def test_shipped_recipes_load_by_name_and_survive_saving(name, tmp_path):
    recipe = load_recipe(name).sized_for(576, 49152)
    save_recipe(recipe, tmp_path / "saved.yaml")
    assert load_recipe(tmp_path / "saved.yaml") == recipe


def test_overrides_are_yaml_and_leave_their_neighbours():
    overrides = ["data.sources=[a.json,../b c.jsonl]", "train.learning_rate=1e-3", "tracking.wandb=off"]
    recipe = load_recipe("quickstart", [*overrides, "generation.template_args.enable_thinking=false", "output=2024"])
    assert recipe.data.sources == ["a.json", "../b c.jsonl"]
    assert (recipe.train.learning_rate, recipe.tracking.wandb, recipe.output) == (0.001, "off", "2024")
    assert recipe.generation.template_args == {"enable_thinking": False}
    assert recipe.data.max_samples == load_recipe("quickstart").data.max_samples
    assert load_recipe("quickstart", ["data.sources=a.json"]).data.sources == ["a.json"]


@pytest.mark.parametrize("name", ["007", "1.10", "2026-01-31", "1_0"])
def test_a_name_that_looks_like_a_number_stays_as_typed(name, tmp_path):
    (tmp_path / "r.yaml").write_text(f"target: {{model: m}}\ntarget.revision: {name}\ntrain.clip: 0.50\n")
    recipe = load_recipe(tmp_path / "r.yaml", [f"output={name}"])
    assert (recipe.output, recipe.target.revision, recipe.target.model, recipe.train.clip) == (name, name, "m", 0.5)


def test_a_template_argument_that_looks_like_a_number_is_one(tmp_path):
    recipe = load_recipe("quickstart", ["generation.template_args={a: 0.50, b: [1_0, '0.50']}", "output=0.50"])
    assert recipe.generation.template_args == {"a": 0.5, "b": [10, "0.50"]}
    save_recipe(recipe, tmp_path / "saved.yaml")
    assert load_recipe(tmp_path / "saved.yaml") == recipe


def test_defaults_follow_the_target_and_given_values_stay(tmp_path):
    (tmp_path / "r.yaml").write_text("target: {model: m}\ntrain:\n")
    small, large = (load_recipe(tmp_path / "r.yaml").sized_for(width, 20000) for width in (576, 4096))
    assert small.train.learning_rate > large.train.learning_rate == 4e-4
    assert small.drafter.vocab_size < large.drafter.vocab_size == 20000
    assert load_recipe(tmp_path / "r.yaml", ["train.batch_tokens=7"]).sized_for(4096, 9).train.batch_tokens == 7


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.epoch=2", ["`train.epoch`", "`train.epochs`"]),
        ("trian.epochs=2", ["`train.epochs`"]),
        ("epochs=2", ["`train.epochs`"]),
        ("data.depth=2", ["`drafter.depth`"]),
        ("train.lr=1", ["`train.learning_rate`"]),
        ("drafter.method=eagel", ["`drafter.method`", "'medusa' or 'draft_model'"]),
        ("drafter.depth=0", ["`drafter.depth`", "greater than or equal to 1"]),
        ("drafter.depth=true", ["`drafter.depth`", "number"]),
        ("train.clip=nan", ["`train.clip`", "finite"]),
        ("export.engines=[tgi]", ["`export.engines`", "'vllm'"]),
        ("train=3", ["`train`", "train.epochs"]),
        ("train.epochs.x=1", ["command line: `train.epochs`"]),
        ("output=", ["`output`"]),
        ("train.epochs", ["key=value"]),
        ("data.sources=[a", ["not valid YAML"]),
    ],
)
def test_a_bad_override_gets_its_key_and_its_cure(override, words):
    with pytest.raises(InputError) as error:
        load_recipe("quickstart", [override])
    assert all(word in str(error.value) for word in words), error.value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("target:\n  modle: m\n", r"r.yaml, line 2: .*`target.model`"),
        ("target: {model: m}\n\ntrain:\n  epochs: many\n", r"r.yaml, line 4: `train.epochs`"),
        ("target: {model: m}\ntarget: {model: n}\n", r"r.yaml, line 2: `target` is given twice"),
        ("target:\n\tmodel: m\n", r"r.yaml, line 2"),
        ("train: {epochs: 1}\n", r"`target.model` is missing"),
        ("", "no recipe keys"),
    ],
)
def test_a_bad_file_gets_its_line(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "r.yaml")
