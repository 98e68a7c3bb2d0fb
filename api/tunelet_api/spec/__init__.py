"""The FineTuneJob. The CRD and the spec reference are generated from these models."""

from tunelet_api.spec.data import Columns, Data
from tunelet_api.spec.job import CLUSTER_RULES, GROUP, KIND, PLURAL, VERSION, FineTuneJob, Spec
from tunelet_api.spec.model import GraphPrefix, Lora, Model, Quantization
from tunelet_api.spec.parallel import DeepSpeed, Parallel
from tunelet_api.spec.site import Output, Resources, Run, Storage
from tunelet_api.spec.training import Checkpoint, Evaluation, Training

__all__ = [
    "CLUSTER_RULES",
    "GROUP",
    "KIND",
    "PLURAL",
    "VERSION",
    "Checkpoint",
    "Columns",
    "Data",
    "DeepSpeed",
    "Evaluation",
    "FineTuneJob",
    "GraphPrefix",
    "Lora",
    "Model",
    "Output",
    "Parallel",
    "Quantization",
    "Resources",
    "Run",
    "Spec",
    "Storage",
    "Training",
]
