"""The template is found from a recipe or a drafter, without the target's weights."""

from types import SimpleNamespace

from drafthead.configs.sections.target import GenerationSettings, TargetSettings
from drafthead.data.chat.rendering import Rendering
from drafthead.data.context import build_context
from drafthead.models.target.files import TargetFiles
from support import tiny
from support.templates import SIMPLE

THINKING = "{% set documents = 1 %}{{ enable_thinking }}" + SIMPLE


def test_a_recipe_and_a_drafter_may_replace_the_targets_template(small_folder, tmp_path):
    model = str(small_folder)
    assert "enable_thinking" not in Rendering.of_recipe(TargetSettings(model=model), {}).template.variables
    (tmp_path / "t.jinja").write_text(THINKING)
    of_recipe = Rendering.of_recipe(TargetSettings(model=model, chat_template=str(tmp_path / "t.jinja")), {})
    assert of_recipe.template.variables == {"enable_thinking", "messages", "add_generation_prompt"}
    record = SimpleNamespace(
        generation=GenerationSettings(), chat_template=THINKING, target_files=lambda _: TargetFiles(model)
    )
    assert Rendering.of_drafter(SimpleNamespace(record=record, adapter=None)).template == of_recipe.template


def test_the_template_of_a_target_that_is_not_here_is_unknown(tmp_path):
    assert Rendering.of_recipe(TargetSettings(model=str(tmp_path / "gone")), {}).template is None


def test_a_run_reads_rows_whose_fields_its_template_ignores(recipe, tmp_path, caplog):
    rows = [{"prompt": text, "reasoning_effort": "medium"} for text in tiny.prompts(20, seed=1)]
    context = build_context(recipe(f"data.sources=[{tiny.write_jsonl(tmp_path / 'rows.jsonl', rows)}]"))
    assert not context.selection.parsed.unreadable.counts
    assert "reasoning_effort" not in caplog.text
