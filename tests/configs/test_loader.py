import pytest
import yaml

from drafthead.configs.loader import load_recipe, recipe_keys, save_recipe, shipped_recipes
from drafthead.configs.recipe_yaml import MAX_BYTES
from drafthead.configs.sections.data import SourceSettings
from drafthead.errors import InputError


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipes_load_by_name_and_survive_saving(name, tmp_path):
    recipe = load_recipe(name).sized_for(576, 49152)
    save_recipe(recipe, tmp_path / "saved.yaml")
    assert load_recipe(tmp_path / "saved.yaml") == recipe


def test_overrides_are_yaml_and_leave_their_neighbours():
    overrides = ["data.sources=[a.json,../b c.jsonl]", "train.learning_rate=1e-3", "tracking.wandb=off"]
    recipe = load_recipe("quickstart", [*overrides, "generation.template_args.enable_thinking=false", "output=2024"])
    assert [source.path for source in recipe.data.sources] == ["a.json", "../b c.jsonl"]
    assert (recipe.train.learning_rate, recipe.tracking.wandb, recipe.output) == (0.001, "off", "2024")
    assert recipe.generation.template_args == {"enable_thinking": False}
    assert recipe.data.max_samples == load_recipe("quickstart").data.max_samples
    assert load_recipe("quickstart", ["data.sources=a.json"]).data.sources == [SourceSettings(path="a.json")]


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


def test_an_alias_is_text_or_a_number_according_to_the_key_that_it_stands_under(tmp_path):
    text = "target: {model: m, revision: &version 1.10}\ngeneration: {template_args: {version: *version}}\n"
    (tmp_path / "r.yaml").write_text(text)
    recipe = load_recipe(tmp_path / "r.yaml")
    assert recipe.target.revision == "1.10"
    assert recipe.generation.template_args == {"version": 1.1}


def test_a_dotted_key_under_defaults_is_refused_with_a_message(tmp_path):
    (tmp_path / "r.yaml").write_text("target: {model: m}\ndefaults.epochs: 2\n")
    with pytest.raises(InputError, match="`defaults` is not as drafthead wrote it"):
        load_recipe(tmp_path / "r.yaml")


def test_defaults_follow_the_target_and_given_values_stay(tmp_path):
    (tmp_path / "r.yaml").write_text("target:\xa0{model: m}\ntrain:\n")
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
        ("drafter.method=eagel", ["`drafter.method`", "'dflash' or 'draft_model'"]),
        ("drafter.depth=0", ["`drafter.depth`", "greater than or equal to 1"]),
        ("drafter.depth=true", ["`drafter.depth`", "number"]),
        ("train.clip=nan", ["`train.clip`", "finite"]),
        ("export.engines=[tgi]", ["`export.engines`", "'vllm'"]),
        ("train=3", ["`train`", "train.epochs"]),
        ("train.epochs.x=1", ["command line: `train.epochs`"]),
        ("output=", ["`output`"]),
        ("train.epochs", ["key=value"]),
        ("data.sources=[a", ["not valid YAML"]),
        ("data.sources=[{path: a, wieght: 2}]", ["`data.sources.wieght`", "`data.sources.weight`"]),
        ("data.sources=[{path: a, subset: b}]", ["`data.sources.config`"]),
        ("data.sources=[{limit: 2}]", ["no `path`"]),
        pytest.param("output=" + "[" * 5000, ["nested more than 32"], id="deep value"),
        pytest.param("generation.template_args" + ".a" * 5000 + "=1", ["nested more than 32"], id="deep key"),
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
        ("target: {model: m}\ndata:\n  sources:\n  - a\n  - path: b\n    limit: 0\n", "line 6: `data.sources.limit`"),
        ("target: {model: m}\ndata:\n  sources:\n  - path: a\n    path: b\n", "line 5: .* is given twice"),
        pytest.param("#" * (MAX_BYTES + 1), "larger than 250,000 bytes", id="long"),
        pytest.param("output: " + "[" * 40 + "]" * 40, "nested more than 32", id="deep"),
        pytest.param("output: &a [*a]", "aliases", id="loop"),
        pytest.param(
            "a0: &a0 {k: x}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n},' * 9}]}}\n" for n in range(12)),
            "aliases",
            id="bomb",
        ),
    ],
)
def test_a_bad_file_gets_its_line(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "r.yaml")


def test_a_source_is_saved_as_briefly_as_it_can_be_given(tmp_path):
    recipe = load_recipe("quickstart", ["data.sources=[{path: a}, {path: b, weight: 2, columns: {prompt: Q}}]"])
    save_recipe(recipe, tmp_path / "saved.yaml")
    saved = yaml.safe_load((tmp_path / "saved.yaml").read_text())
    assert saved["data"]["sources"] == ["a", {"path": "b", "weight": 2, "columns": {"prompt": "Q"}}]
    assert load_recipe(tmp_path / "saved.yaml") == recipe
    assert {"data.sources.path", "data.sources.streaming"} < set(recipe_keys())


@pytest.mark.parametrize(
    "override",
    [
        "data.sources=https://me:SECRET@example.invalid/a.jsonl",
        "data.sources=me:SECRET@example.invalid/a.jsonl",
        "data.sources=example.invalid/a.jsonl?token=SECRET",
        "data.sources=[https://example.invalid/a.jsonl?token=SECRET]",
        "data.sources=[[https://me:SECRET@example.invalid]]",
        "data.sources=[{path: owner/name, token: SECRET}]",
        "https://me:SECRET@example.invalid/a.jsonl",
    ],
)
def test_a_secret_is_refused_and_not_repeated(override):
    with pytest.raises(InputError) as error:
        load_recipe("quickstart", [override])
    assert "SECRET" not in str(error.value)


def test_a_key_joins_a_section_that_was_given_in_short():
    overrides = [
        "data.server=http://127.0.0.1:1",
        "data.server.concurrency=8",
        "data.sources=[a]",
        "data.sources.limit=2",
    ]
    data = load_recipe("quickstart", overrides).data
    assert (data.server.url, data.server.concurrency) == ("http://127.0.0.1:1", 8)
    assert [(source.path, source.limit) for source in data.sources] == [("a", 2)]


@pytest.mark.parametrize(
    "override", ["target.model=https://me:{}@host/a/b", "target.chat_template=t?token={}", "target.token: {}"]
)
def test_a_token_is_not_echoed(override):
    with pytest.raises(InputError) as refusal:
        load_recipe("quickstart", [override.format("hf_" + "s3cret" * 6)])
    assert "s3cret" not in str(refusal.value)
