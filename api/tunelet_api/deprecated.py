"""Keeps the import paths of release 0.1.0 working, with a DeprecationWarning that gives the new one.

An import hook creates the modules that have gone, and gives a `__getattr__` to those that have lost names. So no module
mentions an old name, and a new module is imported only when one of its names is used.
"""

import importlib
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# For each old module: the modules that now have its names. A name that has changed too is written `old=new`.
MOVED: dict[str, dict[str, str]] = {
    "tunelet_cli.cluster": {
        "tunelet": "UnreachableError Cluster=Client",
        "tunelet.job": "Object bare=without_resource_type status_of is_finished",
    },
    "tunelet_cli.convert": {
        "tunelet_cli.results.convert": "job_of=restore_spec needing_the_base=explain_missing_base_model convert_folder",
    },
    "tunelet_cli.generate": {"tunelet_cli.results.generate": "Options generate"},
    "tunelet_cli.logs": {"tunelet.logs": "Source", "tunelet_cli.cluster.logs": "show follow"},
    "tunelet_cli.main": {
        "tunelet_cli.arguments": (
            "Manifest=JobManifest Name=JobName Source Merged Step Endpoint Base=BaseModelUri Namespace "
            "Kubectl=KubectlOption"
        ),
    },
    "tunelet_cli.manifest": {"tunelet.manifest": "MAX_BYTES"},
    "tunelet_cli.plan": {"tunelet_cli.local.plan": "show"},
    "tunelet_cli.pod": {"tunelet_cli.local.pod": "LocalPod"},
    "tunelet_cli.preview": {"tunelet_cli.local.preview": "show"},
    "tunelet_cli.results": {
        "tunelet_cli.results.folder": "new_folder=scratch_beside",
        "tunelet_cli.results.fetch": "storage_at Result find reachable=explain_unreachable_store pull",
    },
    "tunelet_cli.run": {"tunelet_cli.local.run": "placements run_job"},
    "tunelet_cli.status": {"tunelet_cli.cluster.status": "curve view show"},
    "tunelet_operator.cache": {"tunelet_operator.runtime.cache": "Key version=resource_version Cache"},
    "tunelet_operator.children": {
        "tunelet_operator.resources.children": (
            "reference service network_policy fixtures=shared_children spec_digest batch_job"
        ),
    },
    "tunelet_operator.clock": {"tunelet_operator.policy.clock": "timestamp Clock"},
    "tunelet_operator.decide": {"tunelet_operator.policy.decide": "Plan decide refused=record_rejection"},
    "tunelet_operator.endings": {
        "tunelet_operator.policy.failure": "Sign=FailureSignal first_cause is_gone attempt_to_keep",
    },
    "tunelet_operator.events": {"tunelet_operator.policy.events": "events_for"},
    "tunelet_operator.kube": {"tunelet_operator.runtime.client": "RESOURCES ApiError Kube=Client"},
    "tunelet_operator.kueue": {
        "tunelet_api.defaults": "QUEUE_LABEL",
        "tunelet_operator.resources.kueue": "ASKED_ANNOTATION=REQUESTED_QUEUE_ANNOTATION enqueue",
        "tunelet_operator.policy.kueue": "is_queued has_moved=queue_changed waiting=waiting_cause",
    },
    "tunelet_operator.lease": {"tunelet_operator.runtime.leader_election": "Lease=LeaderElector log"},
    "tunelet_operator.lifetime": {
        "tunelet_operator.policy.lifetime": "keep_time=track_active_time check_deadline has_expired",
    },
    "tunelet_operator.logs": {"tunelet_operator.runtime.logs": "start_logging"},
    "tunelet_operator.merge": {"tunelet_operator.resources.pod_template": "merge_template"},
    "tunelet_operator.metrics": {
        "tunelet_operator.runtime.metrics": (
            "LEADER RECONCILE_SECONDS RECONCILE_ERRORS API_REQUESTS count_jobs count_ending=count_ended_attempt"
        ),
    },
    "tunelet_operator.mirror": {"tunelet_operator.runtime.informer": "WATCHED Mirror=Informer log"},
    "tunelet_operator.names": {
        "tunelet_operator.resources.names": (
            "Object NAME_LABEL UID_LABEL ATTEMPT_LABEL JOB_ANNOTATION DIGEST_ANNOTATION INDEX_ANNOTATION service_name "
            "job_name labels attempt_of owner_uid"
        ),
    },
    "tunelet_operator.observed": {
        "tunelet_operator.policy.observed": (
            "Observed index_of condition_of container_statuses state_of is_scheduled has_started outcome_of"
        ),
    },
    "tunelet_operator.obstacles": {
        "tunelet_operator.policy.pending": "WARNINGS refusal=creation_error obstacle=pending_cause",
        "tunelet_operator.policy.timeouts": "half_gang=incomplete_gang unmet=rendezvous",
    },
    "tunelet_operator.pod": {"tunelet_operator.resources.pod": "pod_template"},
    "tunelet_operator.reconcile": {"tunelet_operator.runtime.reconciler": "Reconciler log"},
    "tunelet_operator.replica": {"tunelet_operator.runtime.manager": "Replica=Manager log"},
    "tunelet_operator.reports": {
        "tunelet_operator.runtime.status_poller": "serving=pollable_pods gather_report=poll_status",
    },
    "tunelet_operator.status": {"tunelet_api.status": "duration", "tunelet_operator.policy.status": "StatusDraft"},
    "tunelet_operator.workers": {"tunelet_operator.runtime.work_queue": "Workers=WorkQueue log"},
    "tunelet_sidecar.card": {
        "tunelet_sidecar.export.card": "PLOT model_card",
        "tunelet_sidecar.export.card_usage": "quantization_options",
    },
    "tunelet_sidecar.claim": {
        "tunelet_sidecar.output.lock": (
            "Found=OutputState survey=read_state inheritance=run_to_resume of=for_attempt take=acquire await_leader "
            "confirm=check_held release"
        ),
    },
    "tunelet_sidecar.convert": {"tunelet_sidecar.export.convert": "convert as_published=to_hub_layout"},
    "tunelet_sidecar.dataset": {
        "tunelet_sidecar.stage.dataset": "Findings=PreparedDataset Tokenization=DatasetPipeline",
    },
    "tunelet_sidecar.export": {
        "tunelet_sidecar.export.checkpoint_files": "fetch_checkpoint",
        "tunelet_sidecar.export.exporter": "Exporter",
    },
    "tunelet_sidecar.hub": {"tunelet_sidecar.storage.hub": "snapshot data_path"},
    "tunelet_sidecar.inputs": {"tunelet_sidecar.stage.inputs": "Inputs fetch_inputs"},
    "tunelet_sidecar.merge": {"tunelet_sidecar.export.merge": "refuse_if_quantized merge"},
    "tunelet_sidecar.merged_folder": {
        "tunelet_sidecar.deprecated": (
            "holds=is_merged_published is_a_jobs=is_merged_written_by_a_job refuse_if_in_use=refuse_if_merged_in_use "
            "begin=empty_merged end=delete_merged_intents"
        ),
    },
    "tunelet_sidecar.model_files": {"tunelet_sidecar.stage.model_files": "ModelSource fetch_model"},
    "tunelet_sidecar.output": {
        "tunelet_sidecar.output.records": "R encode decode describe",
        "tunelet_sidecar.output.folders": "Guard Output open_folder",
    },
    "tunelet_sidecar.plot": {"tunelet_sidecar.export.plot": "Points loss_plot"},
    "tunelet_sidecar.preflight": {
        "tunelet_sidecar.stage.preflight": "this_node check_kernels make_plan memory_warnings preflight",
    },
    "tunelet_sidecar.prune": {"tunelet_sidecar.output.prune": "kept_steps obsolete"},
    "tunelet_sidecar.publish": {"tunelet_sidecar.sidecar.publish": "Publisher"},
    "tunelet_sidecar.resuming": {"tunelet_sidecar.stage.resuming": "fetch_newest Origin find_origin adopt"},
    "tunelet_sidecar.server": {"tunelet_sidecar.sidecar.server": "serve_status"},
    "tunelet_sidecar.sidecar": {"tunelet_sidecar.sidecar.program": "Sidecar main"},
    "tunelet_sidecar.stage": {"tunelet_sidecar.stage.program": "stage main"},
    "tunelet_sidecar.starting_point": {"tunelet_sidecar.stage.init_adapter": "adapter_values projection_values"},
    "tunelet_sidecar.tensor_files": {
        "tunelet_sidecar.export.shards": "SHARD_BYTES",
        "tunelet_sidecar.export.tensor_files": "Named=NamedTensors write_file write_shards",
    },
    "tunelet_sidecar.tracking": {"tunelet_sidecar.tracking.session": "Tracking"},
    "tunelet_sidecar.tracking.tracker": {"tunelet_sidecar.tracking.tracker": "Ending=RunStatus"},
    "tunelet_sidecar.upload": {"tunelet_sidecar.sidecar.upload": "upload_checkpoint"},
    "tunelet_sidecar.verify": {"tunelet_sidecar.export.verify": "verify"},
    "tunelet_trainer.checkpoint": {
        "tunelet_model.checkpoint.reader": (
            "INDEX PARAMETERS BUFFERS MOMENTS key chunks_of=chunk_metadata load StoredTensors"
        ),
    },
    "tunelet_trainer.data": {},
    "tunelet_trainer.data.batches": {
        "tunelet_data.sampler": (
            "MICRO_BATCH_TOKENS steps_per_epoch total_steps step_examples grown_budget=search_micro_batch_tokens "
            "share_out=assign_to_ranks"
        ),
    },
    "tunelet_trainer.data.chat": {"tunelet_data.example": "Example", "tunelet_data.chat.encoder": "ChatEncoder"},
    "tunelet_trainer.data.conversations": {
        "tunelet_data.formats.turns": "PLAIN_TEXT Conversation",
        "tunelet_data.formats.conversations": "read_conversations",
    },
    "tunelet_trainer.data.examples": {
        "tunelet_data.preparation": "Preparation",
        "tunelet_data.mixing": "held_out_count",
        "tunelet_data.token_store": "write_examples Examples open_examples",
    },
    "tunelet_trainer.data.graph": {"tunelet_data.readers.graph": "Table=EmbeddingTable"},
    "tunelet_trainer.data.parquet": {"tunelet_data.readers.parquet": "parquet_rows"},
    "tunelet_trainer.data.rendering": {"tunelet_data.chat.rendering": "MARKER QUESTION Tools RenderError Renderer"},
    "tunelet_trainer.data.rows": {"tunelet_data.readers.files": "SUFFIXES DataFile read_rows"},
    "tunelet_trainer.data.spans": {
        "tunelet_data.chat.rendering": "marked=mark_tool_use",
        "tunelet_data.deprecated": "Spans=AssistantTurnFinder",
    },
    "tunelet_trainer.data.templates": {"tunelet_data.chat.templates": "ALPACA_INPUT TEMPLATES"},
    "tunelet_trainer.data.tokenizer": {"tunelet_data.chat.tokenizer": "load_tokenizer position_limit"},
    "tunelet_trainer.data.turns": {
        "tunelet_data.formats.turns": "REASONING=REASONING_FIELDS Call=ToolCall Turn",
        "tunelet_data.formats.messages": "read_turns read_tools",
    },
    "tunelet_trainer.data.values": {
        "tunelet_data.readers.values": (
            "MAX_ROW_CHARACTERS MAX_DEPTH SURROGATE Row TypedFloat Repeated invalid=data_error "
            "too_long=too_long_error column_key by_name DECODER decoding=decoder_limits within_depth=check_depth "
            "parse_json is_blank structure=nested_value text_of optional_text plain_json"
        ),
    },
    "tunelet_trainer.evaluation": {"collections.abc": "Deal=Callable Score=Callable"},
    "tunelet_trainer.kernels.attention": {
        "tunelet_trainer.kernels.attention": "PER_EXAMPLE=VARLEN send=to_device Row=PackedBatch",
        "tunelet_model.compat.transformers": "needs_no_mask",
    },
    "tunelet_trainer.kernels.choice": {
        "tunelet_trainer.kernels.plan": "against_attention=why_no_varlen against_sharing=why_no_shared_prefixes",
        "tunelet_trainer.kernels.probe": "choose=probe_kernels",
        "collections.abc": "Backward=Callable Anyone=Callable",
    },
    "tunelet_trainer.kernels.experts": {"tunelet_trainer.kernels.experts": "reroute=patch_onednn"},
    "tunelet_trainer.kernels.head": {
        "tunelet_trainer.kernels.cross_entropy": (
            "chunk_rows Finish=LogitTransform finding_finish=detect_logit_transform in_chunks=patch_head"
        ),
    },
    "tunelet_trainer.kernels.liger": {
        "tunelet_trainer.kernels.liger": "need_gpu=require_gpu",
        "tunelet_trainer.deprecated": "take_over=patch_liger",
    },
    "tunelet_trainer.kernels.linear": {
        "tunelet_trainer.kernels.linear": "reroute=patch_onednn",
        "tunelet_trainer.kernels.lora": "fuse_adapters=patch_lora",
    },
    "tunelet_trainer.kernels.norm": {"tunelet_trainer.kernels.norm": "computing_like=modules_like fuse=patch_norms"},
    "tunelet_trainer.kernels.onednn": {
        "tunelet_model.onednn": "serves=supports product=matmul plus_product=add_matmul",
    },
    "tunelet_trainer.kernels.prefixes": {
        "tunelet_data.example": "common_length",
        "tunelet_trainer.kernels.packing": "Strand=PackedSequence lay_out=pack",
    },
    "tunelet_trainer.launcher": {"tunelet_trainer.launch.launcher": "main"},
    "tunelet_trainer.memory": {},
    "tunelet_trainer.memory.estimate": {"tunelet_trainer.planner.estimate": "Step Estimate estimate"},
    "tunelet_trainer.memory.plan": {
        "tunelet_trainer.planner.plan": "Changes Node gibibytes spelled=format_changes Plan",
    },
    "tunelet_trainer.memory.room": {
        "tunelet_trainer.memory_usage": "USABLE fullest=worst_case_batch host_can_spare peak_on_host",
        "tunelet_trainer.deprecated": "share_of_room=fraction_of_free_memory",
    },
    "tunelet_trainer.memory.sizes": {"tunelet_trainer.planner.sizes": "Weights Block Sizes sizes_of"},
    "tunelet_trainer.model": {},
    "tunelet_trainer.model.attention": {
        "tunelet_model.attention": "refusal=unsupported_attention choose=set_attention",
    },
    "tunelet_trainer.model.base": {
        "tunelet_model.base": (
            "compute_dtype skeleton=meta_model stored_dtype save_configuration embedding_width "
            "outline=trainable_meta_model load_base layers_of"
        ),
        "tunelet_model.dequantization": "stored_quantization",
        "tunelet_model.activation_checkpointing": (
            "recompute=checkpoint_activations recompute_activations=apply_activation_checkpointing"
        ),
    },
    "tunelet_trainer.model.experts": {
        "tunelet_model.moe": (
            "STACKS Compute Route=Dispatch fused_experts plain_experts check_experts take_over=patch_experts "
            "spare_router=patch_router"
        ),
    },
    "tunelet_trainer.model.filling": {"tunelet_model.loader": "Filling=LayerwiseLoader"},
    "tunelet_trainer.model.fingerprint": {"tunelet_model.fingerprint": "fingerprint check_base"},
    "tunelet_trainer.model.first_values": {
        "tunelet_model.initialization": "seed_from first_value=initial_value row_lengths=initial_magnitude",
    },
    "tunelet_trainer.model.learner": {"tunelet_model.train_model": "Trained=TrainableParameter Learner=TrainModel"},
    "tunelet_trainer.model.lora": {"tunelet_model.lora": "Adapter scale_of add_adapter"},
    "tunelet_trainer.model.loss": {
        "tunelet_trainer.batch": "MicroBatch collate",
        "tunelet_trainer.forward": "score=score_tokens",
    },
    "tunelet_trainer.model.peft_layout": {"tunelet_model.peft_layout": "PREFIX peft_name to_peft from_peft"},
    "tunelet_trainer.model.placement": {"tunelet_model.sharding": "Place=TensorLocation plan_places=plan_locations"},
    "tunelet_trainer.model.quantization": {
        "tunelet_model.quantization": "quantizable quantize_in=quantize_block rounded=fake_quantize",
    },
    "tunelet_trainer.model.weights": {"tunelet_model.weights": "INDEX lacking=missing_weights StoredWeights"},
    "tunelet_trainer.parallel.dispatch": {"tunelet_trainer.parallel.expert_parallel": "all_to_all"},
    "tunelet_trainer.parallel.gang": {
        "tunelet_trainer.parallel.world": "Gang=World",
        "tunelet_trainer.deprecated": "is_lost_contact=is_peer_lost peer_lost talking_to_peers=failing_as_peer_lost",
    },
    "tunelet_trainer.parallel.native": {"tunelet_trainer.parallel.data_parallel": "ddp Native=DataParallel"},
    "tunelet_trainer.parallel.strategy": {"tunelet_trainer.parallel.strategy": "start_moments=init_moments"},
    "tunelet_trainer.prefix": {"tunelet_model.graph_prefix": "PROJECTION Messages"},
    "tunelet_trainer.process": {
        "tunelet_pod.process": (
            "start_logging importing=deferring_gc needs_bitsandbytes do_without_bitsandbytes=disable_bitsandbytes "
            "do_without_torch=disable_torch failure_of finish log"
        ),
    },
    "tunelet_trainer.saver": {"tunelet_trainer.checkpointer": "Saver=Checkpointer"},
    "tunelet_trainer.schedule": {"tunelet_data.sampler": "is_due"},
    "tunelet_trainer.shards": {
        "tunelet_model.checkpoint.writer": "Places=FileLayout Share=ShardWriter on_host=copy_to_host save",
    },
    "tunelet_trainer.span": {"tunelet_model.checkpoint.flat_shard": "Index boxes_of=split_into_chunks Span=FlatShard"},
    "tunelet_trainer.stepper": {
        "tunelet_trainer.parallel.parallelize": "build=parallelize",
        "tunelet_trainer.step": "Stepper=TrainStep",
    },
    "tunelet_trainer.stopping": {"tunelet_pod.signals": "listen is_orphan on_stop"},
    "tunelet_trainer.torchrun": {"tunelet_trainer.deprecated": "own_gpus=gpus_of_node"},
    "tunelet_trainer.watchdog": {
        "tunelet_pod.heartbeat": "enlist=register beat=send leave=unregister",
        "tunelet_trainer.launch.watchdog": "Watchdog",
    },
    "tunelet_trainer.workdir": {"tunelet_pod.workdir": "R Staged write read WorkDir"},
}


def _old_attribute(module: str, name: str) -> Any:
    for new_module, entries in MOVED[module].items():
        for entry in entries.split():
            old_name, _, new_name = entry.partition("=")
            if old_name == name:
                new_name = new_name or old_name
                warnings.warn(f"{module}.{name} is now {new_module}.{new_name}", DeprecationWarning, stacklevel=2)
                return getattr(importlib.import_module(new_module), new_name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _add_old_names(module: ModuleType) -> None:
    old_names = [entry.partition("=")[0] for entries in MOVED[module.__name__].values() for entry in entries.split()]
    current_names = [name for name in vars(module) if not name.startswith("_")]
    vars(module)["__all__"] = [*current_names, *old_names]
    vars(module)["__getattr__"] = partial(_old_attribute, module.__name__)


class _RemainingModuleLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_old_names(module)


class _RemovedModuleLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        _add_old_names(module)
        successors = ", ".join(MOVED[module.__name__])
        if successors:
            warnings.warn(f"{module.__name__} has moved to {successors}", DeprecationWarning, stacklevel=2)


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in MOVED:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:  # A folder that holds nothing but __pycache__ has no origin.
            spec.loader = _RemainingModuleLoader(name, spec.origin)
            return spec
        is_package = any(other.startswith(f"{name}.") for other in MOVED)
        return ModuleSpec(name, _RemovedModuleLoader(), is_package=is_package)


_FINDER = _Finder()


def install() -> None:
    """Adds the import hook. Each package that has moved names calls this when it is imported."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
