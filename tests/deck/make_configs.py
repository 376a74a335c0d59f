"""Writes configs.jsonl: model configs, each with what transformers builds from it.

Usage: python tests/deck/make_configs.py
"""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

SMALL = {"hidden_size": 96, "num_hidden_layers": 6, "num_attention_heads": 6, "num_key_value_heads": 2}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
MROPE = {"rope_theta": 1e7, "mrope_section": [11, 11, 10], "mrope_interleaved": True}
CONFIGS: list[dict[str, Any]] = [
    *({"model_type": name} for name in ("llama", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text")),
    {"model_type": "llama", **SMALL, "rope_theta": 1e5, "rope_scaling": None, "eos_token_id": [7, 3]},
    {"model_type": "llama", **SMALL, "rope_scaling": {"type": "linear", "factor": 3.0}, "rms_norm_eps": 1e-5},
    {
        "model_type": "llama",
        "rope_theta": 5e5,
        "rope_scaling": {**LLAMA3, "original_max_position_embeddings": 8192},
    },
    {"model_type": "llama", **SMALL, "rope_parameters": LLAMA3, "tie_word_embeddings": True},
    {"model_type": "qwen3", **SMALL, "rope_theta": 1e6, "use_sliding_window": False, "sliding_window": 64},
    {
        "model_type": "qwen3_moe",
        **SMALL,
        "num_local_experts": 12,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "norm_topk_prob": True,
    },
    {"model_type": "qwen3_5_text", **SMALL, "full_attention_interval": 3, "head_dim": 20},
    {
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": {**SMALL, "rope_parameters": MROPE, "eos_token_id": 5, "attn_output_gate": True},
    },
    {
        "model_type": "qwen3_5_moe",
        "text_config": {
            **SMALL,
            "layer_types": ["full_attention", "linear_attention"] * 3,
            "partial_rotary_factor": 0.5,
            "linear_num_key_heads": 3,
            "linear_num_value_heads": 9,
            "linear_key_head_dim": 10,
            "linear_value_head_dim": 12,
            "linear_conv_kernel_dim": 2,
            "num_experts": 7,
            "num_experts_per_tok": 5,
            "moe_intermediate_size": 11,
            "shared_expert_intermediate_size": 13,
        },
    },
    {"model_type": "qwen2"},
    {"model_type": "qwen2", **SMALL, "use_mrope": False, "use_sliding_window": False, "sliding_window": 64},
    {"model_type": "granitemoe"},
    {"model_type": "mistral"},
    {"model_type": "mistral", **SMALL, "sliding_window": None},
    {"model_type": "qwen2", "use_sliding_window": True},
    {"model_type": "qwen3_moe", **SMALL, "use_sliding_window": True, "sliding_window": 7},
    {
        "model_type": "qwen3",
        **SMALL,
        "use_sliding_window": True,
        "layer_types": ["sliding_attention", "full_attention"] * 3,
    },
    {"model_type": "mixtral", **SMALL, "sliding_window": 5},
    {"model_type": "mixtral"},
    {"model_type": "deepseek_v3"},
    {
        "model_type": "deepseek_v3",
        "q_lora_rank": None,
        "rope_scaling": {**YARN, "beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    {"model_type": "glm4_moe"},
    {"model_type": "glm4_moe", **SMALL, "use_qk_norm": True, "n_shared_experts": 3, "norm_topk_prob": False},
    {"model_type": "qwen3", "rope_theta": 1e6, "rope_scaling": YARN},
    {
        "model_type": "llama",
        **SMALL,
        "rope_scaling": {"type": "yarn", "factor": 3.0, "attention_factor": 0.9},
    },
    {
        "model_type": "qwen3_5_text",
        "rope_parameters": {**YARN, **MROPE, "mscale": 0.7, "mscale_all_dim": 1.3},
    },
    {
        "model_type": "qwen2",
        "rope_parameters": {**YARN, "beta_fast": 20.0, "beta_slow": 2.5, "truncate": False},
    },
    {"model_type": "gpt_oss"},
    {"model_type": "gpt_oss", **SMALL, "rope_theta": 1e4, "rope_scaling": None, "sliding_window": 7},
    {
        "model_type": "gpt_oss",
        **SMALL,
        "layer_types": ["full_attention", "sliding_attention"] * 3,
        "rope_scaling": YARN,
        "experts_per_token": 3,
    },
    {"model_type": "qwen4_text"},
    {"model_type": "qwen4_moe_text", "ple_layer_ids": [6, 2], "eos_token_id": 248044},
    {
        "model_type": "qwen4_moe",
        "text_config": {**SMALL, "partial_rotary_factor": 0.25, "norm_topk_prob": False},
    },
]


def layer_facts(layer: Any) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    if hasattr(layer, "linear_attn"):
        net = layer.linear_attn
        facts["delta"] = [
            net.num_k_heads,
            net.num_v_heads,
            net.head_k_dim,
            net.head_v_dim,
            net.conv_kernel_size,
        ]
    elif hasattr(layer.self_attn, "kv_lora_rank"):
        net = layer.self_attn
        sizes = [net.kv_lora_rank, net.qk_nope_head_dim, net.qk_rope_head_dim, net.v_head_dim]
        facts["latent"] = [net.num_heads, net.q_lora_rank or 0, *sizes, round(1e5 * net.scaling)]
    else:
        net = layer.self_attn
        heads, kv_heads = net.o_proj.in_features // net.head_dim, net.k_proj.out_features // net.head_dim
        gated = net.q_proj.out_features != net.o_proj.in_features
        if index := getattr(net, "indexer", None):
            mixer = layer.attn_hyper_connection
            sizes = [index.index_n_heads, index.index_head_dim, index.compress_ratio, index.token_budget]
            facts["qwen4"] = [mixer.hc_count, mixer.input_mix_weight_up.in_features, *sizes]
        facts["attention"] = [heads, kv_heads, net.head_dim, gated, hasattr(net, "q_norm")]
    mlp = layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe
    if hasattr(mlp, "experts"):
        down = mlp.experts.down_proj
        experts, _, width = (down.mT if getattr(mlp.experts, "is_transposed", False) else down).shape
        extra = getattr(mlp, "shared_expert", getattr(mlp, "shared_experts", None))
        shared = extra.down_proj.in_features if extra else 0
        router = mlp.gate if hasattr(mlp, "gate") else mlp.router
        facts["moe"] = [experts, router.top_k, width, shared, getattr(router, "norm_topk_prob", True)]
        if hasattr(router, "topk_group"):
            facts["sigmoid"] = [router.num_group, router.topk_group, router.routed_scaling_factor]
    else:
        facts["mlp"] = mlp.down_proj.in_features
    return facts


def window_of(net: Any) -> int:
    return getattr(net, "sliding_window", getattr(net.config, "sliding_window", None)) or 0


def with_small_tables(config: Any) -> Any:
    small = copy.copy(config)
    small.ngram_vocab_size_base = 2
    return small


def describe(given: dict[str, Any]) -> dict[str, Any]:
    config = AutoConfig.for_model(**copy.deepcopy(given))
    wrapped = "text_config" in given
    with torch.device("meta"):
        model = (AutoModelForImageTextToText if wrapped else AutoModelForCausalLM).from_config(config)
    decoder = model.model.language_model if wrapped else model.model
    norm = decoder.norm if hasattr(decoder, "norm") else decoder.hyper_connection_mixer.hc_norm
    text = config.get_text_config()
    end = text.eos_token_id[0] if isinstance(text.eos_token_id, list) else text.eos_token_id
    facts = {
        "vocabulary": decoder.embed_tokens.num_embeddings,
        "hidden": decoder.embed_tokens.embedding_dim,
        "tied": model.lm_head.weight is decoder.embed_tokens.weight,
        "zero_centered": not type(norm)(1).weight.item(),
        "inverse_eps": round(1 / text.rms_norm_eps),
        "end_token": -1 if end is None else end,
        "layers": "",
        "windows": [window_of(layer.self_attn) for layer in decoder.layers if hasattr(layer, "self_attn")],
    }
    for layer in decoder.layers:
        found = layer_facts(layer)
        letter = "d" if "delta" in found else "l" if "latent" in found else "a"
        if ple := getattr(layer, "ple", None):
            letter, hashes = "n", ple.ple_embedding
            multipliers = type(hashes)(
                with_small_tables(text), 16, 0, hashes.ple_layer_index
            ).layer_multipliers
            sizes = [
                *hashes.ngram_embedding.weight.shape,
                *ple.conv1d.kernel_size,
                hashes.head_vocab_sizes[-1],
            ]
            facts.setdefault("ngrams", []).append([*sizes, multipliers.tolist()])
        facts["layers"] += letter.upper() if "moe" in found else letter
        facts.update(found)
    rope = type(decoder.rotary_emb)(text)
    frequencies = [float(f"{value:.9g}") for value in rope.inv_freq.tolist()]
    return {
        "config": given,
        "saved": json.loads(config.to_json_string()),
        "facts": facts,
        "frequencies": frequencies,
        "rope_scale": rope.attention_scaling,
    }


if __name__ == "__main__":
    lines = [json.dumps(describe(given), separators=(",", ":")) + "\n" for given in CONFIGS]
    Path(__file__).with_name("configs.jsonl").write_text("".join(lines))
