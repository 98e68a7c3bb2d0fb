"""Finds the field that an unknown name was meant to be: a misspelt one, a misplaced one, or another trainer's."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

# TRL's, peft's and axolotl's names, as in docs/from-trl.md. Those that differ only in case or underscores are left out.
_OTHER_TRAINERS = {
    "model.uri": "base_model model_name model_name_or_path",
    "model.revision": "revision_of_model",
    "model.dtype": "bf16 fp16 torch_dtype",
    "model.attention": "attn_implementation",
    "model.quantization": "bnb_config_kwargs quantization_config",
    "model.quantization.bits": "load_in_4bit load_in_8bit",
    "model.quantization.type": "bnb_4bit_quant_type",
    "model.quantization.doubleQuant": "bnb_4bit_use_double_quant",
    "model.quantization.computeDtype": "bnb_4bit_compute_dtype",
    "model.quantization.storageDtype": "bnb_4bit_quant_storage",
    "method": "adapter",
    "lora": "peft_config",
    "lora.rank": "r lora_r",
    "lora.alpha": "lora_alpha",
    "lora.dropout": "lora_dropout",
    "lora.targets": "target_modules lora_target_modules lora_target_linear",
    "lora.experts": "target_parameters lora_target_parameters",
    "lora.rankPattern": "lora_rank_pattern",
    "lora.alphaPattern": "lora_alpha_pattern",
    "lora.modulesToSave": "lora_modules_to_save",
    "lora.rslora": "use_rslora peft_use_rslora",
    "lora.dora": "use_dora peft_use_dora",
    "lora.initFrom": "lora_model_dir",
    "data.train": "train_dataset",
    "data.sources": "datasets",
    "data.validation": "eval_dataset test_datasets",
    "data.validationFraction": "test_split_size val_set_size",
    "data.columns": "dataset_text_field field field_messages",
    "data.chatTemplate": "chat_template_path chat_template_jinja",
    "data.lossOn": "assistant_only_loss completion_only_loss train_on_inputs roles_to_train",
    "data.maxLength": "sequence_len max_seq_length",
    "data.overlong": "excess_length_strategy",
    "data.packing": "padding_free batch_flattening sample_packing",
    "data.shuffle": "train_sampling_strategy curriculum_sampling shuffle_merged_datasets",
    "training.epochs": "num_train_epochs num_epochs",
    "training.globalBatchSize": "per_device_train_batch_size micro_batch_size gradient_accumulation_steps batch_size",
    "training.microBatchTokens": "auto_find_batch_size",
    "training.learningRate": "lr",
    "training.schedule": "lr_scheduler_type lr_scheduler",
    "training.gradientCheckpointing": "activation_checkpointing",
    "training.kernels": "use_liger_kernel liger_rms_norm liger_glu_activation chunked_cross_entropy lora_mlp_kernel",
    "training.reportTo": "use_tensorboard use_mlflow use_wandb",
    "evaluation.perEpoch": "eval_strategy evals_per_epoch",
    "evaluation.everySteps": "eval_steps",
    "evaluation.keepBest": "load_best_model_at_end",
    "evaluation.earlyStopping": "early_stopping_patience",
    "checkpoint.perEpoch": "save_strategy saves_per_epoch",
    "checkpoint.everySteps": "save_steps",
    "checkpoint.keep": "save_total_limit",
    "checkpoint.resumeFrom": "resume_from_checkpoint",
    "parallel.strategy": "fsdp fsdp_config",
    "parallel.expertParallel": "expert_parallel_size",
    "parallel.contextParallel": "context_parallel_size sequence_parallel sequence_parallel_degree sp_size cp_size",
    "output.uri": "output_dir",
    "output.publish": "push_to_hub hub_model_id",
}
_MAX_SUGGESTIONS = 3


def _letters(path: str) -> str:
    """Returns a path's last name without what differs between camelCase, snake_case and flags."""
    return re.sub(r"[-_ ]", "", path.rpartition(".")[2].lower())


_FIELD_BY_OTHER_NAME = {_letters(name): field for field, names in _OTHER_TRAINERS.items() for name in names.split()}


def _similar(name: str, candidates: Iterable[str], cutoff: float) -> list[str]:
    """Returns the candidates whose last name is the closest to `name`."""
    candidates = list(candidates)
    closest = get_close_matches(name, {_letters(path) for path in candidates}, n=1, cutoff=cutoff)
    return [path for path in candidates if _letters(path) in closest]


def meant(name: str, siblings: list[str], elsewhere: list[str]) -> list[str]:
    """Returns the fields that an unknown name may stand for, or none.

    `siblings` are the fields of the section that it is in, and `elsewhere` the dotted paths of all others.
    """
    letters = _letters(name)
    former_name = [path for path in siblings if letters == "type" and path.endswith("rope_type")]  # In transformers.
    other_trainers = [_FIELD_BY_OTHER_NAME[letters]] if letters in _FIELD_BY_OTHER_NAME else []
    guesses = (
        former_name,
        _similar(letters, siblings, cutoff=1),
        other_trainers,
        _similar(letters, elsewhere, cutoff=1),
        _similar(letters, siblings, cutoff=0.7),
        _similar(letters, elsewhere, cutoff=0.85),
    )
    return next((fields[:_MAX_SUGGESTIONS] for fields in guesses if fields), [])
