"""Follow a page of the manual as a reader would, with tiny models and made-up prompts under the names that it uses."""

import json
import re
import shlex
import shutil
from contextlib import ExitStack, chdir
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile, pairwise
from pathlib import Path

import pytest
import typer
import yaml
from accelerate.commands.launch import launch_command_parser
from markdown_it import MarkdownIt

from drafthead.cli.main import app
from drafthead.configs.loader import load_recipe, override_export, shipped_recipes
from drafthead.configs.schema import Recipe
from drafthead.configs.sections.export import ExportSettings
from drafthead.eval.bench.guardrails import read_guardrails
from support import foreign, tiny
from support.bench_sides import stepping_side
from support.mock_hub import mock_hub
from support.mock_server import MockServer
from support.mock_writer import MockWriter
from support.runs import ROOT

COMMANDS = typer.main.get_command(app).commands
MEASURED = {"results", "benchmarks"}  # their commands are those behind figures, and need the real models
FROM_NOTHING = {"install", "walkthrough", "python", "experiments"}  # the other pages take a finished run for granted
# The file that a page's JSON block is a line of.
RECORDS = {"walkthrough": "prompts.jsonl", "data": "histories.jsonl", "sources": "histories.jsonl"}
TARGETS = ["MODEL", "TARGET", "HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3-8B", "Qwen/Qwen3-32B"]
SMALL_MODELS = ["Qwen/Qwen3-0.6B", "Qwen/Qwen3-1.7B"]
SMALLER_RECIPE = {
    "data": {
        "max_samples": 16,
        "validation_samples": 4,
        "held_out_samples": 4,
        "max_new_tokens": 12,
        "max_unusable": 0,
    },
    "train": {"max_steps": 2, "batch_tokens": 128, "precision": "float32"},
    "eval": {"max_new_tokens": 12, "limit": 4, "accelerator": "H100"},
    "tracking": {"wandb": "off"},
}
SMALLER_FLAGS = {
    "bench": {"--limit": "4", "--concurrency": "2", "--repeats": "3", "--max-repeats": "3"},
    "eval": {"--limit": "4", "--max-new-tokens": "12", "--accelerator": "H100"},
}


@dataclass
class Page:
    path: Path

    @cached_property
    def tokens(self):
        return MarkdownIt().enable("table").parse(self.path.read_text(encoding="utf-8"))

    def inline(self, *kinds):
        return [child for token in self.tokens for child in token.children or () if child.type in kinds]

    @property
    def blocks(self):
        """Each block's language and text. An indented block has no language."""
        return [(token.info, token.content) for token in self.tokens if token.type in ("fence", "code_block")]

    @property
    def spans(self):
        return [child.content for child in self.inline("code_inline")]

    @property
    def links(self):
        return [child.attrs.get("href") or child.attrs["src"] for child in self.inline("link_open", "image")]

    @property
    def anchors(self):
        titles = [title.content for before, title in pairwise(self.tokens) if before.type == "heading_open"]
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def commands_in(script):
    """The words of each command, without the variables that are set before it, or a `...` that stands for more."""
    lines = [shlex.split(line, comments=True) for line in script.replace("\\\n", " ").splitlines()]
    lines = [[word for word in words if word != "..."] for words in lines if words]
    return [list(dropwhile(re.compile(r"[A-Z_]+=").match, words)) for words in lines]


def flags_of(name):
    return {flag for option in COMMANDS[name].params for flag in (*option.opts, *option.secondary_opts) if "--" in flag}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


def flags_in_synopsis(text):
    """Return the flags that the synopsis shows for each command."""
    synopsis, drafting = text.split("\nDRAFTING:")
    usages = re.split(r"^drafthead ", synopsis.replace("[DRAFTING]", drafting), flags=re.MULTILINE)[1:]
    return {usage.split()[0]: flags_in(usage) for usage in usages}


def parse(words):
    """Hold a command to the options, recipe keys and files that it names, without running it."""
    match words:
        case ["drafthead", "--version" | "--help"] | [".", ".venv/bin/activate"]:
            pass
        case ["drafthead", name, *arguments]:
            given = COMMANDS[name].make_context(name, arguments).params
            if name == "export":
                override_export(ExportSettings(), given["overrides"] or ())
            elif "overrides" in given:
                load_recipe(
                    given["name"] if given["name"] in shipped_recipes() else "quickstart", given["overrides"] or ()
                )
        case ["accelerate", "launch", *arguments]:
            given = launch_command_parser().parse_args(arguments)
            assert given.module
            assert (ROOT / (given.config_file or ".")).exists()
            parse([*given.training_script.split("."), *given.training_script_args])
        case ["make", *arguments]:
            makefile = (ROOT / "Makefile").read_text()
            targets = [argument for argument in arguments if "=" not in argument]
            settings = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
            assert targets
            for target in targets:
                assert re.search(rf"^{target}:", makefile, re.MULTILINE), f"no make target {target}"
            for name, value in settings.items():
                assert f"$({name})" in makefile
                if "quickstart" in targets:
                    parse(*commands_in(f"drafthead run quickstart {value}"))
        case ["python" | ".venv/bin/python", script, *arguments]:
            source = (ROOT / script).read_text()
            assert [flag for flag in flags_in(" ".join(arguments)) if f'"{flag}"' not in source] == []
            load_recipe("quickstart", [word for word in arguments if re.match(r"\w+\.[\w.]+=", word)])
        case ["sbatch", script, *_]:
            assert (ROOT / script).exists()
        case _:
            pytest.fail(f"no rule for `{shlex.join(words)}`")


class Reader:
    """Follows a page's code blocks in order. Each language has a method of its name."""

    def __init__(self, page, request):
        self.page = page
        self.name = page.path.stem
        self.fixture = request.getfixturevalue
        self.servers = ExitStack()
        self.urls = {}

    def read(self):
        """Follow the page in a new folder, where tiny models have the names of the real ones."""
        self.fixture("monkeypatch").setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        models = dict.fromkeys(TARGETS, self.fixture("deep_folder"))
        models |= dict.fromkeys(SMALL_MODELS, self.fixture("small_folder"))
        with chdir(self.fixture("tmp_path")), self.servers:
            for name, folder in models.items():
                Path(name).parent.mkdir(exist_ok=True)
                Path(name).symlink_to(folder)
            self.run_blocks()

    def run_blocks(self):
        for _, text in self.page.blocks:  # a page may show a file after the command that takes it
            if name := file_name(text):
                Path(name).write_text(text)
        if self.name == "experiments":  # only its recipe names this file
            self.provide("prompts.jsonl")
        for language, text in self.page.blocks:
            assert language in ("sh", "python", "yaml", "json", "text"), f"no rule for this block:\n{text}"
            getattr(self, language)(text)

    def sh(self, text):
        for words in commands_in(text):
            if words[0] == "pip":
                assert self.name in ("install", "walkthrough")
                assert words[1] in ("install", "wheel")  # tests/test_install.py runs those
            elif words[:2] == ["vllm", "serve"]:
                self.vllm(*words[2:])
            elif words[:2] == ["sglang", "serve"]:
                self.sglang(*words[2:])
            else:
                parse(words)
                if words[0] == "drafthead" and self.name not in MEASURED:
                    self.drafthead(*words[1:])

    def python(self, text):
        self.provide(text)
        exec(text, {})

    def yaml(self, text):
        if file_name(text) == "guardrails.yaml":
            read_guardrails(Path("guardrails.yaml"))
        else:
            Recipe.model_validate({"target": {"model": "MODEL"}} | yaml.safe_load(text))

    def json(self, text):
        self.provide(RECORDS[self.name])
        with Path(RECORDS[self.name]).open("a") as source:
            source.write(text)

    def text(self, text):
        """Plain text is a diagram, or else the synopsis, in which each command has the options that it shows."""
        if self.name == "architecture" and "──►" in text:
            return
        assert self.name == "commands", f"no rule for this block:\n{text}"
        for name, flags in flags_in_synopsis(text).items():
            assert flags <= flags_of(name), name

    def vllm(self, model, *options):
        """No engine runs here, so the page's command is held to the one that the export itself gives."""
        given = dict(zip(options[::2], options[1::2], strict=True))
        assert model in TARGETS
        assert set(given) <= {"--port", "--speculative-config"}
        if config := json.loads(given.get("--speculative-config", "null")):
            self.provide(config["model"])
            card = (Path(config["model"]) / "README.md").read_text()
            real = json.loads(re.search(r"--speculative-config '(.*?)'", card)[1])
            assert (set(config), config["method"]) == (set(real), real["method"])

    def sglang(self, *options):
        """The page's command must have the flags of the export that the page has just made."""
        command = re.search(r"^sglang serve .*", Path("served/README.md").read_text(), re.MULTILINE)[0]
        assert [word for word in options if word.startswith("--")] == re.findall(r"--[\w-]+", command)

    def drafthead(self, name, *arguments):
        self.provide(" ".join(arguments))
        arguments = [re.sub(r"\w+://\S+", lambda url: self.server(url[0], name), word) for word in arguments]
        if name in ("run", "data", "train", "plan", "forecast"):
            is_longer = self.name == "experiments" and any(word.startswith("train.epochs=") for word in arguments)
            arguments += [f"{section}={json.dumps(values)}" for section, values in SMALLER_RECIPE.items()]
            arguments += ["train.max_steps=3"] if is_longer else []
        if name == "forecast":  # it refuses fewer validation prompts than 40 leave
            self.make("prompts.jsonl", Path("more.jsonl"), count=80)
            arguments += ["data.sources=more.jsonl", "data.validation_samples=16", "train.max_steps=4", "output=other"]
        arguments += [word for pair in SMALLER_FLAGS.get(name, {}).items() if pair[0] not in arguments for word in pair]
        if "--push-to-hub" in arguments:
            self.servers.enter_context(mock_hub(self.fixture("monkeypatch"), self.fixture("tmp_path") / "hub-cache"))
        done = self.fixture("cli")(name, *arguments)
        # Timing decides the one gate, and the tiny drafter's skill the other.
        judged = re.search(r"^No-go|^Inconclusive|below --min-acceptance", done.out + done.err, re.MULTILINE)
        assert done.code == int(bool(judged)), (name, *arguments, done.out, done.err)

    def server(self, url, command):
        """A mock's address: the page's own is never called."""
        if url not in self.urls:
            mock = MockServer() if command == "bench" else MockWriter(tiny.tokenizer(), models={"Qwen/Qwen3-8B": None})
            self.urls[url] = self.servers.enter_context(mock).url
        return self.urls[url]

    def provide(self, text):
        """Make what a reader would have under each name in this text."""
        for name in re.findall(r"[\w./-]+", text):
            if not (path := Path(name)).exists():
                self.make(name, path)

    def make(self, name, path, count=40):
        if name in ("RECIPE", "mine.yaml"):
            path.write_text(yaml.safe_dump(SMALLER_RECIPE | {"target": {"model": "MODEL"}, "output": "runs/made"}))
            self.provide("prompts.jsonl")
        elif name in ("prompts.jsonl", "traffic.jsonl", "questions.jsonl"):
            count = 4 if name == "questions.jsonl" else count
            tiny.write_jsonl(path, [{"prompt": text} for text in tiny.prompts(count, seed=name)])
        elif name == "histories.jsonl":
            tiny.write_jsonl(path, [{"history": [{"user": text, "bot": " ban"}]} for text in tiny.prompts(40, seed=5)])
        elif self.name not in FROM_NOTHING and name in ("runs/mine", "runs/old", "runs/new"):
            shutil.copytree(self.finished_run(), path)
        elif name in ("ARTIFACT", "DIR"):
            shutil.copytree(self.finished_run() / "export/vllm", path)
        elif name == "ab" and self.name == "evaluation":
            stepping_side({1: 0.010}).save(path / "baseline.json")
            stepping_side({1: 0.016}, tokens_per_chunk=2, depth=3).save(path / "candidate.json")
        elif name == "THEIRS":
            foreign.specforge(self.finished_run(), None, path)

    def finished_run(self):
        return self.fixture("deep_run")("eagle3")


def file_name(text):
    return (found := re.match(r"# (\S+\.yaml)\n", text)) and found[1]
