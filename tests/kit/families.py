"""Tiny random checkpoints with the class and on-disk layout of models that people fine-tune.

`build(name, folder)` writes one. `SERVED_AS[name]` is the class in the published config.json's `architectures`.
Weights are stored in bfloat16, as published. The tokenizer is that of `tiny.py`, so its data and reference loop apply.
"""

import json
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from tests.kit import tiny

VOCAB = 288
IDS = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
T = IDS | {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "max_position_embeddings": 4096,
}
H = T | {"head_dim": 16}
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA = H | {
    "num_hidden_layers": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "head_dim": 32,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
}
MROPE = {
    "rope_type": "default",
    "rope_theta": 1e7,
    "partial_rotary_factor": 0.25,
    "mrope_section": [2, 1, 1],
    "mrope_interleaved": True,
}
QWEN_EYE = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 16,
}
QWEN_IDS = {"image_token_id": 280, "video_token_id": 281, "vision_start_token_id": 282, "vision_end_token_id": 283}
EYE = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
MLA = (
    T
    | MOE
    | {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
    }
)
GEMMA3 = H | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 16}
GEMMA4 = H | {
    "num_hidden_layers": 4,
    "sliding_window": 16,
    "global_head_dim": 32,
    "final_logit_softcapping": 30.0,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size_per_layer_input": VOCAB,
}
GEMMA4_EYE = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "position_embedding_size": 16,
}
GEMMA4_IDS = {
    "image_token_id": 280,
    "video_token_id": 281,
    "audio_token_id": 282,
    "boi_token_id": 283,
    "eoi_token_id": 284,
    "boa_token_id": 285,
    "eoa_token_index": 286,
}
YARN = {"rope_type": "yarn", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 512}
OSS = H | {
    "intermediate_size": 64,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "sliding_window": 16,
    "max_position_embeddings": 131072,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 16, "mamba_n_groups": 1}

# Each family's class, and the settings of its config.
FAMILIES = {
    "llama3.2": (
        "LlamaForCausalLM",
        H
        | {
            "tie_word_embeddings": True,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 5e5,
                "factor": 32.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 128,
            },
        },
    ),
    "qwen2.5": ("Qwen2ForCausalLM", T | {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", H | {"tie_word_embeddings": True}),
    "qwen3.5": (
        "Qwen3_5ForConditionalGeneration",
        QWEN_IDS
        | {
            "text_config": DELTA | {"rope_parameters": MROPE, "tie_word_embeddings": True},
            "vision_config": QWEN_EYE,
            "tie_word_embeddings": True,
        },
    ),
    "qwen3-next": ("Qwen3NextForCausalLM", DELTA | MOE | {"num_experts": 4, "shared_expert_intermediate_size": 32}),
    "qwen3-vl": (
        "Qwen3VLForConditionalGeneration",
        QWEN_IDS
        | {
            "text_config": H
            | {
                "rope_parameters": {
                    "rope_type": "default",
                    "rope_theta": 5e6,
                    "mrope_section": [4, 2, 2],
                    "mrope_interleaved": True,
                }
            },
            "vision_config": QWEN_EYE | {"deepstack_visual_indexes": [0]},
        },
    ),
    "gemma2": (
        "Gemma2ForCausalLM",
        H
        | {
            "sliding_window": 16,
            "query_pre_attn_scalar": 16,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        },
    ),
    "gemma3-1b": ("Gemma3ForCausalLM", GEMMA3),
    "gemma3-4b": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": GEMMA3,
            "vision_config": EYE | {"vision_use_head": False},
            "mm_tokens_per_image": 4,
            "image_token_index": 280,
            "boi_token_index": 281,
            "eoi_token_index": 282,
        },
    ),
    "gemma4-e2b": (
        "Gemma4ForConditionalGeneration",
        GEMMA4_IDS
        | {
            "text_config": GEMMA4
            | {"hidden_size_per_layer_input": 16, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
            "vision_config": GEMMA4_EYE | {"use_clipped_linears": True},
            "audio_config": {
                "hidden_size": 32,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "output_proj_dims": 32,
            },
        },
    ),
    "mistral-small-3": (
        "Mistral3ForConditionalGeneration",
        {
            "text_config": H | {"model_type": "mistral", "sliding_window": None},
            "vision_config": EYE | {"model_type": "pixtral", "head_dim": 16},
            "image_token_index": 280,
            "tie_word_embeddings": False,
        },
    ),
    "llama4": (
        "Llama4ForConditionalGeneration",
        {
            "image_token_index": 280,
            "boi_token_index": 281,
            "eoi_token_index": 282,
            "text_config": H
            | {
                "num_hidden_layers": 4,
                "intermediate_size": 32,
                "intermediate_size_mlp": 128,
                "num_local_experts": 4,
                "num_experts_per_tok": 1,
                "attention_chunk_size": 64,
            },
            "vision_config": EYE
            | {
                "intermediate_size": 128,
                "vision_output_dim": 32,
                "projector_input_dim": 32,
                "projector_output_dim": 32,
            },
        },
    ),
    "gpt-oss-bf16": ("GptOssForCausalLM", OSS),
    "gpt-oss": ("GptOssForCausalLM", OSS),
    "phi4": ("Phi3ForCausalLM", T),
    "phi4-mini": (
        "Phi3ForCausalLM",
        T
        | {
            "tie_word_embeddings": True,
            "original_max_position_embeddings": 1024,
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 1e4,
                "partial_rotary_factor": 0.75,
                "short_factor": [1.0] * 6,
                "long_factor": [1.0, 2, 4, 8, 16, 32],
                "original_max_position_embeddings": 1024,
            },
        },
    ),
    "glm4.5": (
        "Glm4MoeForCausalLM",
        H | MOE | {"n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 1, "attention_bias": True},
    ),
    "granite4-h": (
        "GraniteMoeHybridForCausalLM",
        T
        | MAMBA
        | {
            "layer_types": ["mamba", "attention"],
            "num_local_experts": 4,
            "intermediate_size": 32,
            "num_experts_per_tok": 2,
            "shared_intermediate_size": 64,
            "position_embedding_type": "nope",
            "tie_word_embeddings": True,
            "logits_scaling": 6.0,
            "embedding_multiplier": 12.0,
            "residual_multiplier": 0.22,
            "attention_multiplier": 0.0625,
        },
    ),
    "nemotron-h": (
        "NemotronHForCausalLM",
        {k: v for k, v in H.items() if k != "num_hidden_layers"}
        | {
            "hybrid_override_pattern": "M-*-",
            "mamba_num_heads": 8,
            "mamba_head_dim": 16,
            "ssm_state_size": 16,
            "n_groups": 1,
            "chunk_size": 16,
        },
    ),
    "nemotron3-nano": (
        "NemotronHForCausalLM",
        {k: v for k, v in H.items() if k != "num_hidden_layers"}
        | MOE
        | {
            "hybrid_override_pattern": "ME*E",
            "mamba_num_heads": 8,
            "mamba_head_dim": 16,
            "ssm_state_size": 16,
            "n_groups": 1,
            "chunk_size": 16,
            "n_routed_experts": 4,
            "moe_shared_expert_intermediate_size": 32,
        },
    ),
    "lfm2": ("Lfm2ForCausalLM", T | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32}),
    "smollm3": ("SmolLM3ForCausalLM", T | {"num_hidden_layers": 4}),
    "olmo3": ("Olmo3ForCausalLM", T | {"num_hidden_layers": 4, "sliding_window": 16}),
    "kimi-k2": ("DeepseekV3ForCausalLM", MLA),
    "qwen3-fp8": ("Qwen3ForCausalLM", H),
    "qwen3.5-fp8": None,
    "llama-bnb4": ("LlamaForCausalLM", H),
    "qwen-awq": ("Qwen2ForCausalLM", T),
    "qwen-gptq": ("Qwen2ForCausalLM", T),
    "llama-ct-fp8": ("LlamaForCausalLM", H),
}
FAMILIES["qwen3.5-fp8"] = FAMILIES["qwen3.5"]
SERVED_AS = {name: kind for name, (kind, _) in FAMILIES.items()}


def _is_projection(key, tensor):
    return (
        key.endswith(("_proj.weight", "proj_qkv.weight", "proj_z.weight"))
        and ".layers." in key
        and tensor.ndim == 2
        and "visual" not in key
    )


def _fp8(weights, config, block=32):
    for key in [k for k, t in weights.items() if _is_projection(k, t)]:
        w = weights[key].float()
        scale = torch.nn.functional.max_pool2d(w.abs()[None], block, ceil_mode=True)[0] / 448
        wide = scale.repeat_interleave(block, 0).repeat_interleave(block, 1)[: w.shape[0], : w.shape[1]]
        weights[key], weights[key + "_scale_inv"] = (w / wide).to(torch.float8_e4m3fn), scale
    config["quantization_config"] = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [block, block],
    }


def _as_published(name, weights, config):
    """What the Hub's files have and `save_pretrained` does not write."""
    if name.startswith(
        ("qwen3.5", "qwen3-next")
    ):  # A layer for multi-token prediction, which transformers passes over.
        weights["mtp.fc.weight"] = torch.zeros(64, 128, dtype=torch.bfloat16)
    if name == "gemma3-4b":  # Written by transformers 4.
        for key in [k for k in weights if k.startswith("vision_tower.")]:
            weights[key.replace("vision_tower.", "vision_tower.vision_model.", 1)] = weights.pop(key)
    if name == "glm4.5":
        weights["model.layers.2.eh_proj.weight"], config["num_nextn_predict_layers"] = (
            torch.zeros(64, 128, dtype=torch.bfloat16),
            1,
        )
    if name == "kimi-k2":
        config["model_type"] = "kimi_k2"
        config["auto_map"] = {
            "AutoConfig": "configuration_deepseek.DeepseekV3Config",
            "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
        }
    if name in ("qwen3-fp8", "qwen3.5-fp8"):
        _fp8(weights, config)
    if name == "gpt-oss":  # MXFP4: two 4-bit values a byte, and a power of two for each 32.
        for key in [k for k in weights if k.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            experts, inputs, outputs = weights.pop(key).shape
            weights[key + "_blocks"] = torch.randint(0, 256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            weights[key + "_scales"] = torch.randint(121, 123, (experts, outputs, inputs // 32), dtype=torch.uint8)
        config["quantization_config"] = {
            "quant_method": "mxfp4",
            "modules_to_not_convert": [
                "model.layers.*.self_attn",
                "model.layers.*.mlp.router",
                "model.embed_tokens",
                "lm_head",
            ],
        }
    if name in ("qwen-awq", "qwen-gptq"):
        for key in [k for k, t in weights.items() if _is_projection(k, t)]:
            (outputs, inputs), stem = weights.pop(key).shape, key.removesuffix("weight")
            shape = (inputs, outputs // 8) if name == "qwen-awq" else (inputs // 8, outputs)
            weights[stem + "qweight"] = torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32)
            weights[stem + "qzeros"] = torch.full((inputs // 32, outputs // 8), 0x77777777, dtype=torch.int32)
            weights[stem + "scales"] = torch.full((inputs // 32, outputs), 0.02, dtype=torch.float16)
            if name == "qwen-gptq":
                weights[stem + "g_idx"] = torch.arange(inputs, dtype=torch.int32) // 32
        own = (
            {"quant_method": "awq", "version": "gemm", "zero_point": True}
            if name == "qwen-awq"
            else {"quant_method": "gptq", "desc_act": False, "sym": True}
        )
        config["quantization_config"] = own | {"bits": 4, "group_size": 32}
    if name == "llama-ct-fp8":
        for key in [k for k, t in weights.items() if _is_projection(k, t)]:
            scale = weights[key].float().abs().amax(1, keepdim=True) / 448
            weights[key], weights[key + "_scale"] = (weights[key] / scale).to(torch.float8_e4m3fn), scale.bfloat16()
        kind = {"num_bits": 8, "type": "float", "symmetric": True}
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "ignore": ["lm_head"],
            "quantization_status": "compressed",
            "config_groups": {
                "group_0": {
                    "targets": ["Linear"],
                    "weights": kind | {"strategy": "channel", "dynamic": False},
                    "input_activations": kind | {"strategy": "token", "dynamic": True},
                }
            },
        }


def build(name, folder):
    """Writes a family's checkpoint and tokenizer into `folder`, and returns it."""
    folder = Path(folder)
    kind, settings = FAMILIES[name]
    kind = getattr(tf, kind)
    torch.manual_seed(0)
    model = kind(kind.config_class(**json.loads(json.dumps(settings))))
    with torch.no_grad():  # Norms of 1 and biases of 0 would hide it if they were not loaded.
        for key, tensor in model.named_parameters():
            if tensor.ndim == 1:
                tensor.add_(0.1 * torch.randn_like(tensor))
            elif "embed_tokens" not in key and "conv" not in key:
                tensor.normal_(0, 0.1)
    model.to(torch.bfloat16).save_pretrained(folder)
    if name == "llama-bnb4":  # As unsloth's *-bnb-4bit.
        options = tf.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
        packed = kind.from_pretrained(folder, quantization_config=options, device_map={"": "cpu"})
        packed.save_pretrained(folder / "packed")
        for file in list((folder / "packed").iterdir()):
            file.replace(folder / file.name)
        (folder / "packed").rmdir()
    weights = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    config = json.loads((folder / "config.json").read_text())
    _as_published(name, weights, config)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    tiny.tokenizer().save_pretrained(folder)
    if "vision_config" in config:  # A stand-in: servers read this file for such a class, even to serve text.
        (folder / "preprocessor_config.json").write_text(json.dumps({"do_resize": True}))
    return folder
