"""Write the table of the targets that SGLang can lend to a drafter, from the source of one release.

    .venv/bin/python scripts/sglang_support.py sglang-1.0.1-*.whl

The argument is a wheel, or a folder into which one was unpacked or installed. Nothing in it is imported or run. What
the source does not show plainly is written as unknown. `configs/engines/sglang_support.py` reads the table.
"""

import argparse
import ast
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from source_classes import Folder, Package, SourceClass, assigned_value
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

TABLE = Path(__file__).parents[1] / "configs/engines/sglang_targets.json"
MODELS = "sglang.srt.models"
TEXT_MODELS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
LEND = "get_embed_and_head"
SET_TAPS = "set_eagle3_layers_to_capture"
SET_DFLASH_TAPS = "set_dflash_layers_to_capture"
SET_DSPARK_TAPS = "set_dspark_layers_to_capture"
UNDO_EMBEDDING_SCALE = "get_dflash_noise_embedding_scale"  # only DFlash's worker calls it
HOOKS = (LEND, SET_TAPS, SET_DFLASH_TAPS, SET_DSPARK_TAPS)
UNKNOWN = "unknown"

# How a hook turns the ids in a drafter's config into the layers whose inputs it captures, by its conditions on them.
NUMBERINGS = {
    (): "outputs",
    ("layer_ids and layer_ids[0] == 1",): "outputs_if_first_is_1",
    ("layer_ids and max(layer_ids) == num_layers",): "outputs_unless_last_is_depth",
}


def registered_classes(package: Package) -> Iterator[SourceClass]:
    """Yield the text models that SGLang finds by a config's architecture: the `EntryClass` of each model's module."""
    for file in (package.root / MODELS.replace(".", "/")).iterdir():
        if not file.name.endswith(".py"):
            continue
        module = f"{MODELS}.{file.name.removesuffix('.py')}"
        for statement in package.tree(module).body:
            entry = assigned_value(statement, "EntryClass")
            names = [node.id for node in ast.walk(entry) if isinstance(node, ast.Name)] if entry else []
            for name in names:
                yield from (model for model in package.classes(module, name) if model.name.endswith(TEXT_MODELS))


def lends_to_eagle(package: Package, model: SourceClass) -> str:
    """Return whether a target gives an EAGLE-1 drafter its embedding, its head, and its state after the last norm."""
    if package.definer(model, LEND) is None:
        return _no_unless_hidden(package, model)
    forward = package.definer(model, "forward")
    if forward is None or "hidden_states_before_norm" in ast.unparse(forward.method("forward")):
        return UNKNOWN
    return "yes"


def tap_numbering(package: Package, model: SourceClass) -> str:
    """Return how a target numbers the taps of an EAGLE-3 drafter: "no" without the hooks, "wrong" for other states."""
    definer = package.definer(model, SET_TAPS)
    if definer is None or package.definer(model, LEND) is None:
        return _no_unless_hidden(package, model)
    if _captures_without_residual(package, model):
        return "wrong"
    hook = definer.method(SET_TAPS)
    if "[val + 1 for val in layer_ids]" not in ast.unparse(hook) or not _captures(package, model):
        return UNKNOWN
    conditions = [ast.unparse(node.test) for node in ast.walk(hook) if isinstance(node, ast.If)]
    on_ids = tuple(test for test in conditions if "layer_ids" in test and test != "layer_ids is None")
    return NUMBERINGS.get(on_ids, UNKNOWN)


def lends_to_dflash(package: Package, model: SourceClass) -> str:
    """Return whether a target gives a DFlash or DFlash2 drafter its embedding, and its taps as layers' outputs."""
    definer = package.definer(model, SET_DFLASH_TAPS)
    if definer is None:
        return _no_unless_hidden(package, model)
    adds_one = re.search(r"(\w+) \+ 1 for \1 in layer_ids", ast.unparse(definer.method(SET_DFLASH_TAPS)))
    has_embedding = package.definer(model, "get_input_embeddings")
    captures_inputs = _captures(package, model) and not _captures_without_residual(package, model)
    return "yes" if adds_one and has_embedding and captures_inputs else UNKNOWN


def lends_to_dspark(package: Package, model: SourceClass) -> str:
    """Return the same for DSpark, which takes DFlash's hook from a class without one for it."""
    if package.definer(model, SET_DSPARK_TAPS):  # each of these captures in a way of its own
        return UNKNOWN
    if package.definer(model, UNDO_EMBEDDING_SCALE):
        return "scaled"
    return lends_to_dflash(package, model)


def _captures(package: Package, model: SourceClass) -> bool:
    """Return whether the passes obey the hook, which a class may inherit while it brings a decoder of its own."""
    decoders = package.attribute_classes(model, "model") or package.attribute_classes(model, "language_model")
    outer = package.definer(model, "forward")
    if not decoders or outer is None or "capture_aux_hidden_states" not in ast.unparse(outer.method("forward")):
        return False
    inner = [package.definer(decoder, "forward") for decoder in decoders]
    return all(owner and "_to_capture" in ast.unparse(owner.method("forward")) for owner in inner)


def _captures_without_residual(package: Package, model: SourceClass) -> bool:
    """Return whether a decoder keeps its residual stream apart, and captures only what the last layer adds to it."""
    owner = package.definer(model, "forward")
    source = ast.unparse(owner.method("forward")) if owner else ""
    if "aux_hidden_states.append(hidden_states)" in source and "hidden_states, residual = " in source:
        return True
    parts = [part for name in ("model", "language_model") for part in package.attribute_classes(model, name)]
    return any(_captures_without_residual(package, part) for part in parts if part != model)


def _no_unless_hidden(package: Package, model: SourceClass) -> str:
    """Return "no" for a class that lacks a hook, unless it may come by one otherwise than through a `def`."""
    statements = [statement for ancestor in package.lineage(model) for statement in ancestor.node.body]
    is_assigned = any(assigned_value(statement, hook) for statement in statements for hook in HOOKS)
    return UNKNOWN if is_assigned or package.definer(model, "__getattr__") else "no"


def table_text(root: Folder) -> str:
    """Return the table as JSON, with a line for each architecture."""
    package = Package(root)
    (distribution,) = (entry.name for entry in root.iterdir() if entry.name.startswith("sglang-"))
    version = distribution.removeprefix("sglang-").removesuffix(".dist-info")
    lines = []
    for model in sorted(set(registered_classes(package)), key=lambda model: model.name):
        row = {
            "model_types": [kind for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if name == model.name],
            "eagle": lends_to_eagle(package, model),
            "taps": tap_numbering(package, model),
            "dflash": lends_to_dflash(package, model),
            "dspark": lends_to_dspark(package, model),
        }
        lines.append(f'  "{model.name}": {json.dumps(row)}')
    rows = ",\n".join(lines)
    return f'{{"written_by": "scripts/sglang_support.py", "version": "{version}", "targets": {{\n{rows}\n}}}}\n'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("--output", type=Path, default=TABLE)
    arguments = parser.parse_args()
    root = arguments.source if arguments.source.is_dir() else zipfile.Path(arguments.source)
    arguments.output.write_text(table_text(root))


if __name__ == "__main__":
    main()
