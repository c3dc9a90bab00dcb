"""What may leave the run folder for a tracker: settings and labels without users' text, paths or addresses."""

import re
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any

from drafthead.configs.accelerators import ACCELERATORS, OwnAccelerator
from drafthead.configs.schema import Recipe
from drafthead.configs.stored_keys import AUTHOR_NAME_KEY
from drafthead.data.reader.paths import source_name
from drafthead.export.deploy.launch import is_shareable_argument
from drafthead.export.provenance.local_paths import public_name, without_paths
from drafthead.export.wandb_reference import is_reference
from drafthead.files import user_path
from drafthead.models.costs.speedup import Speedup

WITHHELD = "[withheld]"
# These hold a hub id, which is shared, or a folder, of which only the last name is.
MODEL_KEYS = {"target.model", "target.adapter", "drafter.init", "data.server.model", AUTHOR_NAME_KEY}
# These hold a path, of which only the last name is shared. So does each engine's container image.
PATH_KEYS = {"output", "data.folder", "target.chat_template", "eval.prompts"}
IMAGE_KEY = re.compile(r"export\.\w+\.image")
PRIVATE_KEY = re.compile(r"data\.server\.url|export\.\w+\.(args|served_name)")
# A choice, a revision or a fingerprint is such a word. A sentence or a path never is.
SINGLE_WORD = re.compile(r"[\w.+-]{1,64}", re.ASCII)

# No pattern tells a category from a person's or a customer's name, so a task's label may have only these words.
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
MAX_TASK_WORDS = 3


def task_labels(tasks: Iterable[str]) -> dict[str, str]:
    """Return a label for each task: its name if that is made of `TASK_WORDS`, and otherwise a number."""
    numbers = count(1)
    return {task: task if _is_category(task) else f"task {next(numbers)}" for task in tasks}


def shareable_recipe(recipe: Recipe) -> dict[str, Any]:
    """Return a recipe's settings with their defaults resolved, and with what is private withheld.

    A key that has no value even then, such as `train.joint` if it is off, is left out.
    """
    settings: dict[str, Any] = _shareable(recipe.with_method_defaults().model_dump(exclude_none=True))
    for shared_source, source in zip(settings["data"]["sources"], recipe.data.sources, strict=True):
        shared_source["path"] = source_name(source)
    return settings


def shareable_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a drafter's `config.json` without paths, text or chat template. The drafter still opens with it."""
    shared: dict[str, Any] = without_paths(config) | {"chat_template": None}
    shared["traffic"] = shared.get("traffic", {}) | {"call_sample": None}  # it is the template's text
    template_args = shared["generation"]["template_args"]
    shared["generation"]["template_args"] = {
        name: value for name, value in template_args.items() if is_shareable_argument(value)
    }
    shared["training"]["settings"] = _shareable(config["training"]["settings"])
    return shared


def shareable_hardware(speedup: Speedup) -> str:
    """Return a speed-up's hardware in words, without the name that a user gave to a chip that is not listed."""
    accelerator = speedup.accelerator
    if speedup.calibrated or not isinstance(accelerator, OwnAccelerator) or accelerator.name in ACCELERATORS:
        return speedup.hardware_label
    devices = speedup.device.removesuffix(accelerator.name) + WITHHELD
    return speedup.model_copy(update={"device": devices}).hardware_label


def _is_category(task: str) -> bool:
    words = re.split("[ _/-]", task.lower())
    return len(words) <= MAX_TASK_WORDS and TASK_WORDS.issuperset(words)


def _shareable(value: Any, key: str = "") -> Any:
    """Return what may be shared of the setting with this dotted key, which may be a whole section."""
    if key == "generation.template_args":
        return _shareable_template_args(value)
    if isinstance(value, dict):
        prefix = f"{key}." if key else ""
        return {name: _shareable(item, prefix + name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_shareable(item, key) for item in value]
    if isinstance(value, str):
        return _shareable_text(value, key)
    return value


def _shareable_text(text: str, key: str) -> str:
    """Let text pass only as a single word, so that a new recipe key is private until this module lists it."""
    if key in PATH_KEYS or IMAGE_KEY.fullmatch(key):
        return Path(text).name
    if key.endswith(".accelerator.name"):
        return text if text in ACCELERATORS else WITHHELD
    if key == "drafter.init" and is_reference(text):
        return text
    if key in MODEL_KEYS:
        return Path(text).name if user_path(text).exists() else public_name(text)
    if PRIVATE_KEY.fullmatch(key) or not SINGLE_WORD.fullmatch(text):
        return WITHHELD
    return text


def _shareable_template_args(template_args: dict[str, Any]) -> dict[str, Any]:
    shared = {}
    for name, value in template_args.items():
        if SINGLE_WORD.fullmatch(name):
            shared[name] = value if is_shareable_argument(value) else WITHHELD
    return shared
