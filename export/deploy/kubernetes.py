"""Two deployments that differ only in speculation, for an A/B test."""

import re
from pathlib import Path
from typing import Any

import yaml

from drafthead.export.deploy.launch import VOLUME, Deployment
from drafthead.files import digest
from drafthead.models.drafters.checkpoint import Record, TrainedDrafter

MANIFESTS = {"baseline": "kubernetes-baseline.yaml", "speculative": "kubernetes-speculative.yaml"}
PORT = 8000
CORES_PER_CHIP = 4  # logical ones, on Trainium2
CHIP_GROUPS = (1, 4, 8, 16)  # the sets of connected chips that the Neuron driver hands out

Resource = dict[str, Any]


def target_folder(record: Record) -> str:
    return f"{VOLUME}/{_label(record)}"


def drafter_folder(drafter: TrainedDrafter) -> str:
    """Named by its weights, so that what was compiled for another drafter is never taken for its own."""
    return f"{VOLUME}/drafter-{drafter.fingerprint[:8]}"


def manifests(record: Record, deployment: Deployment) -> dict[str, str]:
    return {
        file: yaml.safe_dump_all(
            _resources(record, deployment, variant), sort_keys=False, allow_unicode=True, width=120
        )
        for variant, file in MANIFESTS.items()
    }


def _label(record: Record) -> str:
    """The target's name as Kubernetes allows it."""
    name = re.sub("[^a-z0-9]+", "-", Path(record.target.model).name.lower())
    return name.lstrip("-0123456789")[:40].rstrip("-") or "model"


def _resources(record: Record, deployment: Deployment, variant: str) -> list[Resource]:
    name, trainium = f"{_label(record)}-{variant}", deployment.accelerator == "trainium"
    command: list[str] = getattr(deployment, variant)
    labels, health = {"app": name}, {"path": "/health", "port": PORT}
    environment = dict(deployment.environment)
    if trainium:  # what lies compiled there wins over any flag
        environment["NEURON_COMPILED_ARTIFACTS"] = (
            f"{VOLUME}/compiled/{digest([command, deployment.image, record.target.fingerprint])}"
        )
    token = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hf-token", "key": "token", "optional": True}}}
    container = {
        "name": "vllm",
        "image": deployment.image,
        "command": [word.replace("$", "$$") for word in command],  # or Kubernetes would expand $(NAME)
        "env": [*({"name": key, "value": value} for key, value in environment.items()), token],
        "ports": [{"name": "http", "containerPort": PORT}],
        "resources": {"claims": [{"name": "neuron"}]}
        if trainium
        else {"limits": {"nvidia.com/gpu": deployment.devices}},
        "volumeMounts": [{"name": "models", "mountPath": VOLUME}, {"name": "shm", "mountPath": "/dev/shm"}],
        # Compiling for Neuron can take hours.
        "startupProbe": {"httpGet": {**health}, "periodSeconds": 30, "failureThreshold": 570 if trainium else 60},
        "readinessProbe": {"httpGet": {**health}, "periodSeconds": 10, "timeoutSeconds": 5},
        "livenessProbe": {"httpGet": {**health}, "periodSeconds": 60, "timeoutSeconds": 5},
    }
    pod: Resource = {
        "enableServiceLinks": False,  # a service named `vllm` would set VLLM_PORT, which vLLM reads
        "containers": [container],
        "tolerations": [{"key": "aws.amazon.com/neuron" if trainium else "nvidia.com/gpu", "operator": "Exists"}],
        "volumes": [
            {"name": "models", "persistentVolumeClaim": {"claimName": "models"}},
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
        ],
    }
    if trainium:
        pod["resourceClaims"] = [{"name": "neuron", "resourceClaimTemplateName": name}]
    template = {"metadata": {"labels": {**labels}}, "spec": pod}
    # An update must free its accelerators before the new pod can have them.
    workload = {
        "replicas": 1,
        "strategy": {"type": "Recreate"},
        "selector": {"matchLabels": {**labels}},
        "template": template,
    }
    service = {"selector": {**labels}, "ports": [{"name": "http", "port": PORT, "targetPort": "http"}]}
    parts = [("apps/v1", "Deployment", workload), ("v1", "Service", service)]
    parts += [("resource.k8s.io/v1", "ResourceClaimTemplate", _claim(deployment.devices))] * trainium
    return [
        {"apiVersion": api, "kind": kind, "metadata": {"name": name, "labels": {**labels}}, "spec": spec}
        for api, kind, spec in parts
    ]


def _claim(cores: int) -> Resource:
    chips = next(size for size in CHIP_GROUPS if size * CORES_PER_CHIP >= cores)
    trainium2 = {"cel": {"expression": "device.attributes['neuron.aws.com'].instanceType == 'trn2.48xlarge'"}}
    request = {
        "deviceClassName": "neuron.aws.com",
        "allocationMode": "ExactCount",
        "count": chips,
        "selectors": [trainium2],
    }
    connected = {"requests": ["neuron"], "matchAttribute": f"resource.aws.com/devicegroup{chips}_id"}
    return {"spec": {"devices": {"requests": [{"name": "neuron", "exactly": request}], "constraints": [connected]}}}
