"""Every reason that a condition can have. The table in docs/failure-modes.md is generated from `Reason`."""

import json
from enum import Enum, StrEnum
from typing import Self

_MAX_CAUSE_LENGTH = 1200


class Retry(Enum):
    """How the operator's retry rule (`policy/retry.py`) treats a reason. The values are the text of the docs' table."""

    NEVER = "fails at once"
    REAPPLY = "fails at once; the fix may be in a field that a checkpoint makes immutable"
    COUNTED = "restarts, up to `run.backoffLimit` times"
    COUNTED_ONCE_STAGED = "fails at once or, if it has ever got past staging, restarts up to `run.backoffLimit` times"
    FREE = "restarts, using no retry"
    WAIT = "waits"
    RELEASE = "waits; after `run.stallTimeoutSeconds` frees any nodes that it holds and restarts, using no retry"


class Reason(StrEnum):
    """Why a job waits, restarts or fails. Each reason has its `retry` class, and a `fix` that ends its message."""

    retry: Retry
    fix: str

    def __new__(cls, value: str, retry: Retry = Retry.COUNTED, fix: str = "") -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.retry = retry
        member.fix = fix
        return member

    INVALID_SPEC = "InvalidSpec", Retry.NEVER, "Correct the manifest."
    DATA_NOT_FOUND = "DataNotFound", Retry.REAPPLY, "Check the URIs under data."
    DATA_INVALID = "DataInvalid", Retry.REAPPLY, "Correct the file, or the settings under data."
    DATA_CHANGED = (
        "DataChanged",
        Retry.NEVER,
        "Restore it, or apply a new job with another output.uri or with output.overwrite.",
    )
    MODEL_NOT_FOUND = "ModelNotFound", Retry.REAPPLY, "Check model.uri."
    MODEL_INVALID = "ModelInvalid", Retry.REAPPLY, "Use a causal language model that transformers loads."
    MODEL_CHANGED = "ModelChanged", Retry.NEVER, "Restore the base model, or train again with another output.uri."
    ADAPTER_INVALID = "AdapterInvalid", Retry.REAPPLY, "Check initFrom, and that the other settings fit it."
    EMBEDDINGS_INVALID = "EmbeddingsInvalid", Retry.REAPPLY, "Check the table, and the settings under graphPrefix."
    STORAGE_DENIED = (
        "StorageAccessDenied",
        Retry.COUNTED_ONCE_STAGED,
        "Check the credentials (on a cluster, storage.secretName) and permissions.",
    )
    STORAGE_UNTRUSTED = "StorageUntrusted", Retry.NEVER, "Check storage.endpoint, and name its CA in storage.caBundle."
    STORAGE_REFUSED = "StorageRefused", Retry.NEVER, "Check the bucket's settings, and those under storage."
    STORAGE_FULL = (
        "StorageFull",
        Retry.NEVER,
        "Free some space there, or lower checkpoint.keep. The checkpoints are kept.",
    )
    BUCKET_NOT_FOUND = "BucketNotFound", Retry.REAPPLY, "Create the bucket, or check the URI and storage.endpoint."
    OUTPUT_IN_USE = (
        "OutputInUse",
        Retry.REAPPLY,
        "Choose another output.uri. To replace a job's work, though never a file of yours, set output.overwrite.",
    )
    OUTPUT_TAKEN_OVER = "OutputTakenOver", Retry.NEVER, "Give each job a different output.uri."
    OUTPUT_TOO_NEW = "OutputTooNew", Retry.NEVER, "Upgrade Tunelet, or choose another output.uri."
    CHECKPOINT_INVALID = "CheckpointInvalid", Retry.NEVER, "Restore the checkpoint, or choose another output.uri."
    RESUME_REFUSED = "ResumeRefused", Retry.NEVER, "Check checkpoint.resumeFrom, or start from lora.initFrom instead."
    EXTENSION_REFUSED = (
        "ExtensionRefused",
        Retry.NEVER,
        "Set the length of training back. A new job can start from the result, through lora.initFrom or model.uri.",
    )
    EXPORT_INVALID = "ExportInvalid", Retry.NEVER, "The checkpoint is kept. Please report this."
    GRADER_FAILED = "GraderFailed", Retry.NEVER, "Correct the grader, or the row. Nothing has to be trained again."
    GATE_FAILED = (
        "GateFailed",
        Retry.NEVER,
        "After an edit of evaluation.gate, the job judges again without training.",
    )
    PUBLISH_DENIED = (
        "PublishDenied",
        Retry.NEVER,
        "Check the login (on a cluster, secretName in output.publish) and its right to push. Nothing is trained twice.",
    )
    PUBLISH_REFUSED = (
        "PublishRefused",
        Retry.NEVER,
        "Check that item of output.publish, and the repository's settings and quota. Nothing is trained twice.",
    )
    PUBLISH_UNAVAILABLE = (
        "PublishUnavailable",
        Retry.COUNTED,
        "Check the host in output.publish, the network and any proxy. Nothing is trained twice.",
    )
    NON_FINITE_LOSS = "NonFiniteLoss", Retry.REAPPLY, "Lower training.learningRate, or set model.dtype to float32."
    OUT_OF_MEMORY = (
        "OutOfMemory",
        Retry.NEVER,
        "Raise that container's memory, lower training.microBatchTokens, or ask `tunelet plan` for a layout.",
    )
    GPU_OUT_OF_MEMORY = "GpuOutOfMemory", Retry.NEVER, "`tunelet plan` shows what takes the memory."
    GPU_UNUSABLE = "GpuUnusable", Retry.COUNTED, "`tunelet doctor` checks the driver and the GPUs."
    STORAGE_UNAVAILABLE = (
        "StorageUnavailable",
        Retry.COUNTED,
        "Check storage.endpoint, the network and the object store.",
    )
    CREDENTIALS_UNAVAILABLE = (
        "CredentialsUnavailable",
        Retry.COUNTED,
        "Check the service account's cloud identity, and its agent on the node.",
    )
    CHECKPOINT_DAMAGED = "CheckpointDamaged", Retry.COUNTED, "The next attempt resumes from the previous checkpoint."
    HUB_UNAVAILABLE = "HubUnavailable", Retry.COUNTED, "Check the network and any proxy, or copy the files to s3://."
    INPUTS_DIFFER = "InputsDiffer", Retry.COUNTED, "Do not change the data or the model while the job runs."
    OUTPUT_CHANGED = "OutputChanged", Retry.COUNTED, "Give each job a different output.uri."
    PEER_LOST = "PeerLost", Retry.COUNTED, "Check the network between the pods."
    NODE_PRESSURE = "NodePressure", Retry.COUNTED, "Request enough memory in resources."
    OUT_OF_DISK = (
        "OutOfDisk",
        Retry.COUNTED,
        "Provide the disk that `tunelet plan` shows: ephemeral-storage in resources, or the volume `work`.",
    )
    STALLED = (
        "Stalled",
        Retry.COUNTED,
        "Every rank's stack is in the log. If the work was only slow, raise run.stallTimeoutSeconds.",
    )
    DEADLINE_EXCEEDED = (
        "DeadlineExceeded",
        Retry.NEVER,
        "Raise run.activeDeadlineSeconds to resume from the checkpoint.",
    )
    PROGRESS_DEADLINE_EXCEEDED = (
        "ProgressDeadlineExceeded",
        Retry.COUNTED,
        "Check the pod's node and the object store. If the work was only slow, raise run.progressDeadlineSeconds.",
    )
    REACHED_MAX_RESTARTS = (
        "ReachedMaxRestarts",
        Retry.NEVER,
        "Remove that cause or raise run.maxRestartsWithoutProgress; any edit starts the job again.",
    )
    SIDECAR_INVALID = (
        "SidecarInvalid",
        Retry.NEVER,
        "Upgrade the mutating webhook that drops the field, or exempt these pods from it; and check podTemplate.",
    )
    CRASHED = "Crashed", Retry.COUNTED, "The log has the details."
    INTERRUPTED = "Interrupted", Retry.FREE, "The job resumes from its last checkpoint."
    SPEC_CHANGED = "SpecChanged", Retry.FREE, "The job resumes from its last checkpoint."
    EXPORT_POD_TOO_SMALL = "ExportPodTooSmall", Retry.FREE, "The next export pod requests what it needs."
    SCORES_OUTDATED = "ScoresOutdated", Retry.FREE, "The job scores it again, without training."
    CHECKPOINT_SKIPPED = "CheckpointSkipped", Retry.FREE, "The next attempt resumes from the previous checkpoint."
    PODS_NOT_READY = (
        "PodsNotReady",
        Retry.FREE,
        "If the batch Job's events name the PodsReady timeout, raise Kueue's waitForPodsReady.timeout or set"
        " model.cache.",
    )
    UNSCHEDULABLE = "Unschedulable", Retry.WAIT, "Lower resources or parallel.nodes, or add nodes."
    GANG_INCOMPLETE = "GangIncomplete", Retry.RELEASE, "Lower parallel.nodes, add nodes, or queue the job with Kueue."
    QUOTA_EXCEEDED = "QuotaExceeded", Retry.WAIT, "Lower resources or parallel.nodes, or raise the namespace's quota."
    QUEUED = "Queued", Retry.WAIT, "`kubectl describe workloads` says why. Without Kueue, remove the queue-name label."
    IMAGE_UNAVAILABLE = "ImageUnavailable", Retry.RELEASE, "Check the chart's trainer.image and imagePullSecrets."
    CONFIG_MISSING = "ConfigMissing", Retry.RELEASE, "Create it in the job's namespace."
    VOLUME_UNAVAILABLE = (
        "VolumeUnavailable",
        Retry.RELEASE,
        "Check the volume; for several nodes it must be ReadWriteMany.",
    )
    SANDBOX_FAILED = "FailedCreatePodSandBox", Retry.RELEASE, "Check the node's network plugin and container runtime."
    POD_NOT_STARTED = "PodNotStarted", Retry.RELEASE, "Check the pod's events, and that its node is ready."
    STORAGE_SLOW = "StorageSlow", Retry.WAIT, "Training continues. Check the object store, or checkpoint less often."
    OPERATOR_OUTDATED = "OperatorOutdated", Retry.WAIT, "The CRD is newer than the operator: upgrade operator.image."
    CREATION_REFUSED = "CreationRefused", Retry.WAIT, "Check the namespace's policies, and podTemplate."


class Milestone(StrEnum):
    """The reasons of conditions when all is well."""

    PODS_PENDING = "PodsPending"
    PODS_SCHEDULED = "PodsScheduled"
    STAGING = "Staging"
    TRAINING = "Training"
    SCORING = "Scoring"
    PUBLISHING = "Publishing"
    EXPORTING = "Exporting"
    CHECKPOINT_STORED = "CheckpointStored"
    SUSPENDING = "Suspending"
    SUSPENDED = "Suspended"
    RESUMED = "Resumed"
    COMPLETED = "Completed"


class JobError(Exception):
    """A failure whose cause is known. It reaches the user as one message, without a traceback."""

    def __init__(self, reason: Reason, cause: str) -> None:
        super().__init__(cause)
        self.reason = reason

    @property
    def message(self) -> str:
        """The cause on one printable line, followed by the reason's fix."""
        # A pod's termination message holds 4096 bytes, and the report must fit beside this.
        one_line = " ".join(str(self)[:_MAX_CAUSE_LENGTH].split())
        cause = "".join(filter(str.isprintable, one_line))
        while len(json.dumps(cause)) > _MAX_CAUSE_LENGTH:
            cause = cause[:-20]
        return f"{cause.rstrip('.')}. {self.reason.fix}"
