"""Checks the GPU nodes, by what NVIDIA's device plugin advertises and by GPU Feature Discovery's labels."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from tunelet.job import Object
from tunelet_api.spec.resources import GPU, gpu_limits
from tunelet_api.spec.values import Quantities, amount
from tunelet_cli.doctor.finding import Finding, Level, listed

# The first driver branch that runs each major version of CUDA.
CUDA_13_DRIVER = 580
CUDA_12_DRIVER = 525
# Compute capabilities: the first that CUDA 13 supports, and the first that CUDA 12.6 does not.
_TURING = (7, 5)
_BLACKWELL = (10, 0)
_IMAGE_DOCS = "docs/install.md#the-trainer-image"

# The GPU Operator sets the first. Node Feature Discovery sets the others, for PCI devices of NVIDIA's vendor id.
_PRESENCE_LABELS = (
    "nvidia.com/gpu.present",
    "feature.node.kubernetes.io/pci-10de.present",
    "feature.node.kubernetes.io/pci-0300_10de.present",
    "feature.node.kubernetes.io/pci-0302_10de.present",
)
_PRODUCT_LABEL = "nvidia.com/gpu.product"


def gpu_counts(resources: Quantities) -> dict[str, int]:
    """Counts each type of GPU among the resources, leaving out those at 0."""
    counts = {name: amount(quantity) for name, quantity in gpu_limits(resources).items()}
    return {name: count for name, count in counts.items() if count}


def labels_of(node: Object) -> dict[str, str]:
    """Returns a node's labels."""
    return dict(node["metadata"].get("labels", {}))


def gpus_of(node: Object, field: str = "allocatable") -> dict[str, int]:
    """Counts each GPU resource in the node's `allocatable` or `capacity`."""
    return gpu_counts(node.get("status", {}).get(field, {}))


def describe_gpus(gpus: dict[str, int]) -> str:
    """Returns GPU counts as text, such as "8 nvidia.com/gpu"."""
    return " and ".join(f"{count} {name}" for name, count in sorted(gpus.items()))


def group_names(described: Iterable[tuple[str, Object]]) -> dict[str, str]:
    """Lists the names of the nodes that share a description, so that a node pool takes one line."""
    groups = defaultdict(list)
    for description, node in described:
        groups[description].append(node["metadata"]["name"])
    return {description: listed(names) for description, names in groups.items()}


def _is_labelled_with_gpu(node: Object) -> bool:
    labels = labels_of(node)
    return _PRODUCT_LABEL in labels or any(labels.get(name) == "true" for name in _PRESENCE_LABELS)


def _driver(node: Object) -> str:
    """Reads the driver's version, or "". Older releases of GPU Feature Discovery set only its parts."""
    labels = labels_of(node)
    parts = (labels.get(f"nvidia.com/cuda.driver.{part}") for part in ("major", "minor", "rev"))
    version = labels.get("nvidia.com/cuda.driver-version.full") or ".".join(filter(None, parts))
    return version if re.fullmatch(r"\d+(\.\d+)*", version) else ""


def _describe(node: Object) -> str:
    product = labels_of(node).get(_PRODUCT_LABEL)
    gpus = describe_gpus(gpus_of(node))
    return f"{gpus} ({product})" if product else gpus


def _is_named_cuda_12(image: str | None) -> bool:
    """Returns whether the image's name or tag says CUDA 12. Nothing else on the cluster shows how it was built."""
    return bool(re.search(r"cu(da)?[-_]?12", (image or "").rpartition("/")[2]))


def _check_driver(driver: str, names: str, trainer_image: str | None) -> Finding:
    """Checks that the driver is new enough for the trainer image's CUDA."""
    if not driver:
        fix = f"Install GPU Feature Discovery, or check with nvidia-smi that the driver is {CUDA_13_DRIVER} or later."
        return Finding(Level.WARNING, "driver", f"no label has its version on {names}", fix)
    found = f"{driver} on {names}"
    branch = int(driver.partition(".")[0])
    upgrade = f"Upgrade the driver to {CUDA_13_DRIVER} or later"
    if branch >= CUDA_13_DRIVER:
        return Finding(Level.OK, "driver", found)
    if branch < CUDA_12_DRIVER:
        return Finding(Level.ERROR, "driver", f"{found} is too old for any trainer image", f"{upgrade}.")
    if _is_named_cuda_12(trainer_image):
        return Finding(Level.OK, "driver", f"{found}, and the trainer image is named as a CUDA 12 build")
    fix = f"{upgrade}, or make sure that trainer.image is the CUDA 12 image ({_IMAGE_DOCS})."
    return Finding(Level.WARNING, "driver", f"{found} is too old for the default trainer image, with CUDA 13", fix)


def _compute_capability(node: Object) -> tuple[int, int] | None:
    labels = labels_of(node)
    try:
        return int(labels["nvidia.com/gpu.compute.major"]), int(labels["nvidia.com/gpu.compute.minor"])
    except (KeyError, ValueError):
        return None


def _check_architectures(nodes: list[Object], trainer_image: str | None) -> Iterator[Finding]:
    """Finds GPUs that the trainer image has no kernels for."""
    capabilities = {node["metadata"]["name"]: _compute_capability(node) for node in nodes}
    known = {name: capability for name, capability in capabilities.items() if capability}
    if _is_named_cuda_12(trainer_image):
        names = [name for name, capability in known.items() if capability >= _BLACKWELL]
        problem = "the CUDA 12 image has no kernels for the Blackwell or later GPUs"
        image = "the default image"
    else:
        names = [name for name, capability in known.items() if capability < _TURING]
        problem = "the default trainer image, with CUDA 13, has no kernels for the GPUs older than Turing"
        image = "the CUDA 12 image"
    if names:
        fix = f"Keep jobs off these nodes, or make sure that trainer.image is {image} ({_IMAGE_DOCS})."
        yield Finding(Level.WARNING, "GPU nodes", f"{problem} on {listed(names)}", fix)


def _check_devices(nodes: list[Object]) -> Iterator[Finding]:
    """Finds GPUs that are not advertised, unhealthy or shared."""
    unadvertised = []
    unhealthy = []
    shared = []
    for node in nodes:
        name = node["metadata"]["name"]
        allocatable = sum(gpus_of(node).values())
        capacity = sum(gpus_of(node, "capacity").values())
        if allocatable < capacity:
            unhealthy.append(f"{name} ({allocatable} of {capacity})")
        elif not allocatable and _is_labelled_with_gpu(node):
            unadvertised.append(name)
        if allocatable and labels_of(node).get("nvidia.com/gpu.replicas", "1") not in ("0", "1"):
            shared.append(name)

    level = Level.WARNING if any(map(gpus_of, nodes)) else Level.ERROR
    if unadvertised:
        message = f"labelled as having a GPU, but advertising none: {listed(unadvertised)}"
        fix = "Install NVIDIA's device plugin or GPU Operator. If it is installed, read the log of its pod there."
        yield Finding(level, "device plugin", message, fix)
    if unhealthy:
        fix = "Read the device plugin's log on the node, and look for Xid errors in its kernel log."
        yield Finding(level, "device plugin", f"not all GPUs are allocatable on {listed(unhealthy)}", fix)
    if shared:
        message = f"pods share each GPU and its memory on {listed(shared)}, by time-slicing or MPS"
        fix = "Keep jobs on whole GPUs with a nodeSelector in podTemplate, or ask for one GPU per pod."
        yield Finding(Level.WARNING, "device plugin", message, fix)


def check(nodes: list[Object], trainer_image: str | None) -> Iterator[Finding]:
    """Lists the GPUs that nodes advertise, and checks their device plugin and their driver."""
    advertising = [node for node in nodes if gpus_of(node)]
    if not advertising:
        fix = "To train on GPUs, add GPU nodes with NVIDIA's device plugin. A node pool scaled to 0 does not show here."
        yield Finding(Level.WARNING, "GPU nodes", f"no node advertises {GPU}", fix)
    for description, names in group_names((_describe(node), node) for node in advertising).items():
        yield Finding(Level.OK, "GPU nodes", f"{description} on {names}")
    yield from _check_architectures(advertising, trainer_image)
    yield from _check_devices(nodes)
    nvidia = [node for node in advertising if any(name.startswith("nvidia.com/") for name in gpus_of(node))]
    for driver, names in group_names((_driver(node), node) for node in nvidia).items():
        yield _check_driver(driver, names, trainer_image)
