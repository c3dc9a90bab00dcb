"""The README that goes with an export."""

from collections.abc import Sequence

from drafthead.models.trained import TrainedDrafter


def card(drafter: TrainedDrafter, serve_command: str, cautions: Sequence[str]) -> str:
    config, record = drafter.network.config, drafter.record
    sampling = record.generation
    notes = [
        f"Trained to depth {config.depth} on {record.training.supervised_tokens:,} reply tokens, "
        f"by drafthead {record.drafthead_version}.",
        f"Meant for temperature {sampling.temperature:g}, top_p {sampling.top_p:g} and top_k {sampling.top_k}, with no "
        "penalties. The engine applies the target's own `generation_config.json` unless told otherwise.",
        "If this folder moves, change its path in the command.",
        *cautions,
    ]
    # Indented blocks show any name or path as it is.
    target, command = ("    " + text.replace("\n", "\n    ") for text in (record.target.model, serve_command))
    parts = [f"# {config.method} drafter", "For speculative decoding of:", target, "Serve it with:", command]
    return "\n\n".join([*parts, "\n".join(f"- {note}" for note in notes)]) + "\n"
