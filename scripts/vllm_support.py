"""Write the tables of what vLLM serves, from the source of its releases and of the installed transformers.

    make vllm-tables VLLM_SOURCES="vllm-0.36.0-*.whl"

Each argument is a wheel, or a folder into which one was unpacked or installed. Nothing in it is imported or run. What
the source does not show plainly is written as unknown. `configs/engines/vllm_releases.py` reads the tables.
"""

import argparse
import ast
import importlib.metadata
import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from source_classes import Folder, Package, SourceClass, assigned_value

TABLES = Path(__file__).parents[1] / "configs/engines/vllm_tables"
HEADER = "# Written by scripts/vllm_support.py. Do not edit it."

REGISTRY = "vllm.model_executor.models.registry"
MODEL_TABLES = (
    "_TEXT_GENERATION_MODELS",
    "_MULTIMODAL_MODELS",
    "_TRANSFORMERS_SUPPORTED_MODELS",
    "_TRANSFORMERS_BACKEND_MODELS",
)
BACKEND_CLASSES = ("TransformersForCausalLM", "TransformersMoEForCausalLM")  # those for text alone
BACKEND_MODULE = "vllm.model_executor.models.transformers"
EMBEDDING_NAMES = ("embed_tokens", "embedding")  # where vLLM's EAGLE looks in the target's `model`
SET_TAPS = "set_aux_hidden_state_layers"
BY_BATCH_SIZE = "num_speculative_tokens_per_batch_size"
BLOCK_DRAFTERS = {"DFlashDraftModel", "DFlash2DraftModel", "Qwen3DSparkModel"}

Entry = tuple[str, str]  # a module and a class
T = TypeVar("T")


class UnreadableSource(Exception):
    """The source is not laid out as this script expects."""


def agreed(answers: Iterable[T]) -> T | None:
    """Return the answer that all give, or None if they differ or there is none."""
    distinct = set(answers)
    return distinct.pop() if len(distinct) == 1 else None


def constant(package: Package, module: str, name: str) -> ast.expr:
    """Return the expression that a module assigns to a name."""
    for node in package.tree(module).body:
        if value := assigned_value(node, name):
            return value
    raise UnreadableSource(f"{module} has no {name}")


class Transformers:
    """transformers' models, which drafthead trains on and vLLM's Transformers backend runs."""

    def __init__(self, root: Path, version: str) -> None:
        self.package = Package(root)
        self.version = version
        self._decoders = self._mapping("MODEL_MAPPING_NAMES")
        self._modules = {
            name: ".".join(file.relative_to(root).with_suffix("").parts)
            for file in sorted(root.glob("transformers/models/*/modeling_*.py"))
            for name in re.findall(r"^class (\w+)", file.read_text(encoding="utf-8"), re.MULTILINE)
        }
        # A checkpoint with a vision tower names the whole model, even if only its text model is loaded.
        wrappers = self._mapping("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES")
        causal_models = self._mapping("MODEL_FOR_CAUSAL_LM_MAPPING_NAMES")
        self.architectures = {family: wrappers.get(family, name) for family, name in causal_models.items()}

    def table(self) -> str:
        """Return the table of each model type's usual architecture, and of its embedding module."""
        lines = [HEADER, f'version = "{self.version}"', "", "[model_types]"]
        for family, architecture in sorted(self.architectures.items()):
            lines.append(f'{family} = {{ architecture = "{architecture}", embedding = "{self._embedding(family)}" }}')
        return "\n".join(lines) + "\n"

    def _embedding(self, family: str) -> str:
        name = self._decoders.get(family, "")
        decoders = self.package.classes(self._modules[name], name) if name in self._modules else []
        if not decoders:
            return "unknown"
        (decoder,) = decoders
        if self.package.has_attribute(decoder, "language_model"):  # the backend looks inside it
            return self._embedding(f"{family}_text")
        for attribute in EMBEDDING_NAMES:
            if self.package.has_attribute(decoder, attribute):
                return self._embedding_kind(decoder, attribute)
        return "unknown" if self.package.has_attribute(decoder, "text_model") else "missing"

    def _embedding_kind(self, decoder: SourceClass, attribute: str) -> str:
        expressions = self.package.attribute_expressions(decoder, attribute)
        makers = {ast.unparse(expression.func) for expression in expressions if isinstance(expression, ast.Call)}
        if makers == {"nn.Embedding"}:
            return "plain"
        modules = self.package.attribute_classes(decoder, attribute)
        return "scaled" if modules and all(map(self._multiplies, modules)) else "unknown"

    def _multiplies(self, module: SourceClass) -> bool:
        definer = self.package.definer(module, "forward")
        forward = definer and definer.method("forward")
        return forward is not None and any(isinstance(node, ast.Mult) for node in ast.walk(forward))

    def _mapping(self, name: str) -> dict[str, str]:
        pairs = {}
        for node in ast.walk(constant(self.package, "transformers.models.auto.modeling_auto", name)):
            match node:
                case ast.Tuple(elts=[ast.Constant(value=str(family)), ast.Constant(value=str(class_name))]):
                    pairs[family] = class_name
        return pairs


class Vllm:
    """One release of vLLM."""

    def __init__(self, root: Folder) -> None:
        self.package = Package(root)
        names = [re.fullmatch(r"vllm\w*-(\d+\.\d+\.\d+).*\.dist-info", child.name) for child in root.iterdir()]
        version = agreed(name[1] for name in names if name)
        if version is None:
            raise UnreadableSource("it has no vllm-VERSION.dist-info")
        self.version = version
        self.file_name = f"{version.rpartition('.')[0]}.toml"
        self._registry = self._entries(*MODEL_TABLES)

    def table(self, transformers: Transformers) -> str:
        """Return the table of the release's features, and of what each target architecture offers a drafter."""
        lines = [HEADER, f'version = "{self.version}"']
        lines += [f"{name} = {json.dumps(value)}" for name, value in self._features().items()]
        lines += ["", "[architectures]"]
        targets = {
            *self._entries("_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS"),
            *transformers.architectures.values(),
        }
        targets |= {architecture for architecture, (_, name) in self._registry.items() if name in BACKEND_CLASSES}
        for architecture in sorted(targets & set(self._registry)):
            lines.append(f"{architecture} = {json.dumps(self._row(architecture))}")
        return "\n".join(lines) + "\n"

    def _row(self, architecture: str) -> tuple[str, ...]:
        """Return what an architecture's classes offer, of which each platform may have its own."""
        classes = self._classes(architecture)
        offers = agreed(map(self._offers, classes))
        if offers is not None:
            return offers
        may_have_taps = not classes or any(self.package.inherits(model, "SupportsEagle3") for model in classes)
        return ("unknown",) if may_have_taps else ("unknown", "no_taps")

    def _features(self) -> dict[str, bool]:
        speculative = self._config_class("vllm.config.speculative", "SpeculativeConfig")
        engine = self._config_class("vllm.config.vllm", "VllmConfig")
        speculators = self.package.tree("vllm.v1.worker.gpu.spec_decode.speculator_config")
        functions = {node.name for node in speculators.body if isinstance(node, ast.FunctionDef)}
        takes_depths = BY_BATCH_SIZE in _words(speculative.node)
        drafters = set(self._entries("_SPECULATIVE_DECODING_MODELS"))
        dflash = self.package.classes("vllm.v1.worker.gpu.spec_decode.dflash.config", "DFlashSpeculatorConfig")
        return {
            "own_medusa": "MedusaModel" in drafters,
            "method_plugins": "register_speculative_method" in functions,
            "depth_by_batch_size": takes_depths and not any(map(_penalises_depths, engine.node.body)),
            # Later releases moved this guess to where it is made only if no method is given.
            "guesses_method_from_path": "eagle-" in _words(speculative.node),
            "lowers_length_to_drafts": engine.method("_limit_max_model_len_to_draft") is not None,
            "block_drafters": drafters >= BLOCK_DRAFTERS,
            "dflash_from_anchor": any(config.method("sample_from_anchor") for config in dflash),
        }

    def _offers(self, model: SourceClass) -> tuple[str, ...] | None:
        """Return what a model class has where vLLM's EAGLE looks for it, or None if the source does not show that."""
        package = self.package
        if model.module.startswith(BACKEND_MODULE):  # its embedding is transformers' own
            offers = {
                "backend": True,
                "taps": self._has_taps(model, []),
                "head": package.has_attribute(model, "lm_head"),
            }
            return tuple(name for name, is_offered in offers.items() if is_offered)

        if self._takes_configured_model(model):
            return ("inner", "taps") if package.inherits(model, "SupportsEagle3") else ("inner",)
        language_models = self._language_models(model)
        decoders = [decoder for each in language_models for decoder in package.attribute_classes(each, "model")]
        if not language_models or (not decoders and package.has_attribute(language_models[0], "model")):
            return None
        if not decoders and package.inherits(model, "SupportsMultiModal"):  # it may keep its text model under any name
            return None
        has_embedding = agreed(map(self._has_plain_embedding, decoders)) if decoders else False
        if has_embedding is None:
            return None
        if self._passes_off_its_decoder(model):  # vLLM's EAGLE looks for a `model` inside that, and stops
            has_embedding = False
        offers = {
            "taps": self._has_taps(model, decoders),
            "embedding": has_embedding,
            "head": any(package.has_attribute(each, "lm_head") for each in [model, *language_models]),
        }
        return tuple(name for name, is_offered in offers.items() if is_offered)

    def _takes_configured_model(self, model: SourceClass) -> bool:
        """Return whether a wrapper builds its text model by the config alone, without naming a class."""
        expressions = self.package.attribute_expressions(model, "language_model")
        by_config = [_words(each) >= {"init_vllm_registered_model", "text_config"} for each in expressions]
        keywords = {node.arg for each in expressions for node in ast.walk(each) if isinstance(node, ast.keyword)}
        return bool(expressions) and all(by_config) and "architectures" not in keywords

    def _passes_off_its_decoder(self, model: SourceClass) -> bool:
        """Return whether a multimodal class has no language model, so that `get_language_model` gives its decoder."""
        definer = self.package.definer(model, "get_language_model")
        is_inherited = definer is not None and definer.name == "SupportsMultiModal"
        has_decoder = self.package.has_attribute(model, "model")
        return is_inherited and has_decoder and not self.package.has_attribute(model, "language_model")

    def _has_taps(self, model: SourceClass, decoders: list[SourceClass]) -> bool:
        if not self.package.inherits(model, "SupportsEagle3"):
            return False
        definer = self.package.definer(model, SET_TAPS)
        if definer and definer.name != "SupportsEagle3":
            return True
        # The interface's own method asserts this of the decoder.
        return bool(decoders) and all(self.package.inherits(decoder, "EagleModelMixin") for decoder in decoders)

    def _has_plain_embedding(self, decoder: SourceClass) -> bool | None:
        """Return whether a decoder has an embedding to lend, or None if that may do more than look tokens up."""
        for attribute in EMBEDDING_NAMES:
            if self.package.has_attribute(decoder, attribute):
                modules = {module.name for module in self.package.attribute_classes(decoder, attribute)}
                return modules - {"PPMissingLayer"} == {"VocabParallelEmbedding"} or None
        return False

    def _language_models(self, model: SourceClass) -> list[SourceClass]:
        """Return the text model inside a wrapper, or else the model itself. There is none if it cannot be told."""
        expressions = self.package.attribute_expressions(model, "language_model")
        if not expressions:
            return [model]
        named = [found for expression in expressions for found in self._named_in(expression, model)]
        return named or self.package.attribute_classes(model, "language_model")

    def _named_in(self, expression: ast.expr, model: SourceClass) -> Iterator[SourceClass]:
        """Yield the classes that a wrapper asks one of vLLM's factories for."""
        for node in ast.walk(expression):
            match node:
                case ast.keyword(arg="architectures", value=ast.List(elts=[ast.Constant(value=str(architecture))])):
                    yield from self._classes(architecture)
                case ast.keyword(arg="model_class", value=ast.Name(id=name)):
                    yield from self.package.classes(model.module, name)

    def _classes(self, architecture: str) -> list[SourceClass]:
        if architecture not in self._registry:
            return []
        module, name = self._registry[architecture]
        if not module.startswith("vllm."):
            module = f"vllm.model_executor.models.{module}"
        return self.package.classes(module, name)

    def _entries(self, *tables: str) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for table in tables:
            entries |= ast.literal_eval(constant(self.package, REGISTRY, table))
        return entries

    def _config_class(self, module: str, name: str) -> SourceClass:
        classes = self.package.classes(module, name)
        if len(classes) != 1:
            raise UnreadableSource(f"{module} has no {name}")
        return classes[0]


def _penalises_depths(method: ast.stmt) -> bool:
    """Return whether a method of `VllmConfig` answers depths by batch size with slower graphs or the old runner."""
    words = _words(method)
    if not isinstance(method, ast.FunctionDef) or words.isdisjoint(
        {BY_BATCH_SIZE, "uses_dynamic_speculative_decoding"}
    ):
        return False
    if "unsupported_features" in method.name:
        return "_v1_" not in method.name
    return "PIECEWISE" in words and "use_v2_model_runner" not in words


def _words(tree: ast.AST) -> set[object]:
    """Return the names, the attributes and the constants in some code."""
    words: set[object] = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=word) | ast.Attribute(attr=word) | ast.Constant(value=word):
                words.add(word)
    return words


def installed_transformers() -> Transformers:
    """Return the transformers of this environment."""
    distribution = importlib.metadata.distribution("transformers")
    return Transformers(Path(str(distribution.locate_file(""))), distribution.version)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", nargs="+", type=Path, metavar="WHEEL_OR_FOLDER")
    parser.add_argument("--output", type=Path, default=TABLES, help="the folder of the tables")
    arguments = parser.parse_args()

    transformers = installed_transformers()
    tables = {"transformers.toml": transformers.table()}
    for source in arguments.sources:
        try:
            release = Vllm(source if source.is_dir() else zipfile.Path(source))
            tables[release.file_name] = release.table(transformers)
        except (OSError, zipfile.BadZipFile, UnreadableSource) as problem:
            parser.error(f"{source} cannot be read as a release of vLLM: {problem}")
    arguments.output.mkdir(exist_ok=True)
    for name, text in tables.items():
        (arguments.output / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
