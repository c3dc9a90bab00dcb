"""Kubernetes manifests for an A/B test: two deployments that differ only in speculation.

Their text is in `templates/kubernetes.yaml.jinja`.
"""

import math
import re
from pathlib import Path

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from drafthead.export.deploy.launch import VOLUME, Deployment
from drafthead.files import digest
from drafthead.models.drafters.checkpoint import Record, TrainedDrafter

MANIFESTS = {"baseline": "kubernetes-baseline.yaml", "speculative": "kubernetes-speculative.yaml"}
_LONGEST_LABEL = 40  # which leaves room for a suffix within Kubernetes' 63 characters
_CORES_PER_CHIP = 4  # logical ones, on Trainium2
_CHIP_GROUP_SIZES = (1, 4, 8, 16)  # the sets of connected chips that the Neuron driver hands out


def target_folder(record: Record) -> str:
    """Return where a pod finds a target that it does not download."""
    return f"{VOLUME}/{_target_label(record)}"


def drafter_folder(drafter: TrainedDrafter) -> str:
    """Return where a pod finds the export.

    The folder is named by the drafter's weights, so that what was compiled for another drafter is never reused.
    """
    return f"{VOLUME}/drafter-{drafter.fingerprint[:8]}"


def render_manifests(record: Record, deployment: Deployment) -> dict[str, str]:
    """Return the text of the baseline's and the speculative server's manifests, by their file names."""
    templates = Environment(
        loader=PackageLoader("drafthead.export.deploy"), undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters["quoted"] = _quoted
    template = templates.get_template("kubernetes.yaml.jinja")
    commands = {"baseline": deployment.baseline, "speculative": deployment.speculative}
    texts = {}
    for variant, command in commands.items():
        texts[MANIFESTS[variant]] = template.render(
            name=f"{_target_label(record)}-{variant}",
            deployment=deployment,
            command=command,
            environment=_environment(record, deployment, command),
            volume=VOLUME,
            trainium_chips=_trainium_chips,
        )
    return texts


def _target_label(record: Record) -> str:
    """Return the target's name as Kubernetes allows it: lower-case letters, digits and hyphens, a letter first."""
    label = re.sub("[^a-z0-9]+", "-", Path(record.target.model).name.lower())
    label = label.lstrip("-0123456789")
    return label[:_LONGEST_LABEL].rstrip("-") or "model"


def _environment(record: Record, deployment: Deployment, command: list[str]) -> dict[str, str]:
    """Return the container's environment variables."""
    if deployment.accelerator != "trainium":
        return deployment.environment
    # What lies compiled in this folder wins over any flag, so each command gets a folder of its own.
    cache_key = digest([command, deployment.image, record.target.fingerprint])
    return deployment.environment | {"NEURON_COMPILED_ARTIFACTS": f"{VOLUME}/compiled/{cache_key}"}


def _trainium_chips(num_cores: int) -> int:
    """Return the size of the smallest group of chips that has this many logical cores."""
    return min(size for size in _CHIP_GROUP_SIZES if size * _CORES_PER_CHIP >= num_cores)


def _quoted(text: str) -> str:
    """Return any text as a quoted YAML string on one line."""
    style = "'" if text.isprintable() else '"'  # only double quotes can escape a line break
    return yaml.safe_dump(text, default_style=style, allow_unicode=True, width=math.inf).rstrip("\n")
