"""The FineTuneJob, with one module per section. The CRD and docs/reference.md are generated from these models."""

from tunelet_api.spec.checkpoint import Checkpoint
from tunelet_api.spec.data import Columns, Data, Source
from tunelet_api.spec.evaluation import EarlyStopping, Evaluation, Threshold
from tunelet_api.spec.export_pod import ExportPod
from tunelet_api.spec.grader import Grader
from tunelet_api.spec.graph_prefix import GraphPrefix
from tunelet_api.spec.job import CLUSTER_RULES, GROUP, KIND, PLURAL, VERSION, FineTuneJob, Spec
from tunelet_api.spec.lora import Lora
from tunelet_api.spec.model import Model, Quantization
from tunelet_api.spec.objective import Objective
from tunelet_api.spec.output import Gguf, Output
from tunelet_api.spec.parallel import DeepSpeed, Parallel
from tunelet_api.spec.publish import Publish
from tunelet_api.spec.resources import Resources
from tunelet_api.spec.rope_scaling import RopeScaling
from tunelet_api.spec.run import Run
from tunelet_api.spec.storage import Storage
from tunelet_api.spec.training import Training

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
    "EarlyStopping",
    "Evaluation",
    "ExportPod",
    "FineTuneJob",
    "Gguf",
    "Grader",
    "GraphPrefix",
    "Lora",
    "Model",
    "Objective",
    "Output",
    "Parallel",
    "Publish",
    "Quantization",
    "Resources",
    "RopeScaling",
    "Run",
    "Source",
    "Spec",
    "Storage",
    "Threshold",
    "Training",
]
