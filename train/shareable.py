"""What may leave the run folder for a tracker: settings and labels without users' text, paths or addresses."""

import re
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any

from drafthead.configs.schema import Recipe
from drafthead.data.reader.paths import source_name
from drafthead.export.deploy.launch import is_switch
from drafthead.export.provenance.local_paths import public_name, without_paths
from drafthead.files import user_path

WITHHELD = "[withheld]"
MODEL_KEYS = {"target.model", "target.adapter", "drafter.init", "data.server.model", "data.author"}
FILE_KEYS = {"output", "target.chat_template", "eval.prompts", "export.vllm.image", "export.nxdi.image"}
PRIVATE_KEYS = {"data.server.url"}
_WORD = re.compile(r"[\w.+-]{1,64}", re.ASCII)  # a choice, a revision or a fingerprint, and never a sentence or a path

# No rule of form tells a category from a person's or a customer's name, so a label may have only these words.
TASK_WORDS = frozenset(
    """
    account advice agent agentic algebra all alpaca analysis and answer answering api arithmetic assistant billing
    biology brainstorm brainstorming business call calling calls chat chemistry classification classify closed code
    coding common commonsense completion context conversation creative customer data debug debugging default dialog
    dialogue document documents easy editing education email explanation extract extraction faq few finance following
    function general generation geometry gsm8k hard health help history humaneval humanities information instruction
    json knowledge language law legal logic long marketing math maths mbpp medical medium misc mmlu multi multilingual
    news open orders other paraphrase physics planning problem problems programming python qa query question questions
    rag reasoning refund refunds retrieval returns review rewrite rewriting role roleplay safety sales science search
    seeking sentiment shipping short shot single sql stem story summaries summarisation summarise summarization
    summarize summary support tech technical test tests text ticket tickets to tool tools translate translation triage
    troubleshooting turn use web word words writing
    """.split()  # noqa: SIM905, as a list would take a line for each word
)
MOST_TASK_WORDS = 3


def task_labels(tasks: Iterable[str]) -> dict[str, str]:
    """Return a label for each task: its name if that is made of usual words, and else a number."""
    numbers = count(1)
    return {task: task if _is_category(task) else f"task {next(numbers)}" for task in tasks}


def shareable_recipe(recipe: Recipe) -> dict[str, Any]:
    """Return every setting, with its default resolved."""
    values: dict[str, Any] = _shareable(recipe.with_method_defaults().model_dump(), "")
    for shared, source in zip(values["data"]["sources"], recipe.data.sources, strict=True):
        shared["path"] = source_name(source)
    return values


def shareable_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a drafter's `config.json`, with which it still opens, but without its chat template."""
    shared: dict[str, Any] = without_paths(config) | {"chat_template": None}
    arguments = shared["generation"]["template_args"]
    shared["generation"]["template_args"] = {name: own for name, own in arguments.items() if is_switch(own)}
    shared["training"]["settings"] = _shareable(config["training"]["settings"], "")
    return shared


def _is_category(task: str) -> bool:
    words = re.split("[ _/-]", task.lower())
    return len(words) <= MOST_TASK_WORDS and TASK_WORDS.issuperset(words)


def _shareable(value: Any, key: str) -> Any:
    """Text passes only as a single word, so that a new recipe key is private until it is listed here."""
    if key == "generation.template_args":
        return {name: own if is_switch(own) else WITHHELD for name, own in value.items() if _WORD.fullmatch(name)}
    if isinstance(value, dict):
        return {name: _shareable(own, f"{key}.{name}" if key else name) for name, own in value.items()}
    if isinstance(value, list | tuple):
        return [_shareable(own, key) for own in value]
    if not isinstance(value, str):
        return value
    if key in FILE_KEYS or (key in MODEL_KEYS and user_path(value).exists()):
        return Path(value).name
    if key in MODEL_KEYS:
        return public_name(value)
    return value if key not in PRIVATE_KEYS and _WORD.fullmatch(value) else WITHHELD
