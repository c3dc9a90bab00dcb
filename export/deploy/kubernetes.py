"""Kubernetes manifests for an A/B test: two deployments that differ only in speculation.

Their text is in `templates/kubernetes.yaml.jinja`, and what only Neuron needs is in `neuron_pod.py`.
"""

import math
from dataclasses import dataclass
from functools import cache

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from drafthead.configs.engines.base import Serving
from drafthead.configs.engines.flags import number_of, value_of
from drafthead.export.deploy import neuron_pod
from drafthead.export.deploy.launch import Deployment
from drafthead.export.deploy.places import target_label
from drafthead.export.provenance.local_paths import VOLUME
from drafthead.models.drafters.checkpoint import Record

MANIFESTS = {"baseline": "kubernetes-baseline.yaml", "speculative": "kubernetes-speculative.yaml"}
HUB_CACHE = f"{VOLUME}/huggingface"
_PLUGINS = "/plugins"  # where a pod installs the export's wheels
_DEVICE_RESOURCES = {"nvidia": "nvidia.com/gpu", "amd": "amd.com/gpu", "aws": "aws.amazon.com/neuron"}

_PROBE_SECONDS = 30
_START_SECONDS = 30 * 60  # to load a small model and capture its graphs
_SLOW_DOWNLOAD = 50e6  # bytes a second
_IMAGE_PULL_SECONDS = 20 * 60


@dataclass(frozen=True, kw_only=True)
class _Needs:
    """What a pod asks for beside its accelerators, and how long it may take to start."""

    cpus: int
    memory_gib: int
    start_seconds: int


def render_manifests(record: Record, serving: Serving, deployment: Deployment) -> dict[str, str]:
    """Return the text of the baseline's and the speculative server's manifests, by their file names."""
    template = _template()
    neuron = neuron_pod.allocation(serving) if serving.accelerator.kind == "trainium" else None
    needs = _needs_on_neuron(neuron) if neuron else _needs_on_gpus(serving)
    commands = {"baseline": deployment.baseline, "speculative": deployment.speculative}
    texts = {}
    for variant, command in commands.items():
        environment = {"HF_HOME": HUB_CACHE} | deployment.environment
        if deployment.wheels:
            environment["PYTHONPATH"] = _PLUGINS
        if neuron:
            environment |= neuron_pod.environment(record, deployment, command)
        texts[MANIFESTS[variant]] = template.render(
            name=f"{target_label(record)}-{variant}",
            deployment=deployment,
            command=command,
            environment=environment,
            port=number_of(["--port"], command) or deployment.port,
            has_tls=value_of("--ssl-certfile", command) is not None,
            needs=needs,
            device_resource=_DEVICE_RESOURCES[serving.accelerator.vendor],
            devices=neuron.chips if neuron else serving.parallelism.devices,
            claim=neuron.claim if neuron else None,
            instance_types=neuron.instance_types if neuron else (),
            scheduler=neuron.scheduler if neuron else None,
            probe_seconds=_PROBE_SECONDS,
            deadline_seconds=needs.start_seconds + _IMAGE_PULL_SECONDS,
            volume=VOLUME,
            plugins=_PLUGINS,
        )
    return texts


def _needs_on_gpus(serving: Serving) -> _Needs:
    """Return the needs of a server with a process for each GPU, one for its API and one for its scheduler."""
    gpus = serving.parallelism.devices
    download_seconds = serving.parallelism.weight_bytes / _SLOW_DOWNLOAD
    return _Needs(cpus=2 + gpus, memory_gib=4 + 8 * gpus, start_seconds=_START_SECONDS + round(download_seconds))


def _needs_on_neuron(neuron: neuron_pod.Allocation) -> _Needs:
    return _Needs(cpus=neuron.cpus, memory_gib=neuron.memory_gib, start_seconds=neuron_pod.COMPILE_SECONDS)


@cache
def _template() -> Template:
    templates = Environment(
        loader=PackageLoader("drafthead.export.deploy"), undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters["quoted"] = _quoted
    return templates.get_template("kubernetes.yaml.jinja")


def _quoted(text: str) -> str:
    """Return any text as a quoted YAML string on one line."""
    style = "'" if text.isprintable() else '"'  # only double quotes can escape a line break
    return yaml.safe_dump(text, default_style=style, allow_unicode=True, width=math.inf).rstrip("\n")
