#!/usr/bin/env python3
"""Time the step of inputs/qwen4_slice.yaml in transformers, as torch_peer.py does for Qwen3.5.

    qwen4_peer.py [--profile]

It has flash-linear-attention, grouped experts, and PyTorch's fused norms and AdamW, but no torch.compile.
transformers would mask the square of a whole pack. Here each document attends alone, and by FlashAttention up
to the index's budget. It times steps 6 to 12.
Needs a GPU, torch, transformers 5.27 and fla-core. Prints one JSON line.
"""

import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
import torch_peer as peer
import yaml
from fast_parts import Packed, fused_adamw, gated_norm, norm
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, Qwen4MoeForCausalLM, Qwen4MoeTextConfig
from transformers.models.qwen4_moe import modeling_qwen4_moe as hf

INPUTS = Path(__file__).parents[1] / "inputs"


class Qwen4(Packed):
    def __init__(self, config: Qwen4MoeTextConfig):
        super().__init__()
        AttentionInterface.register("packed", self.attention)
        self.use_linear_attention_kernels(hf)
        hf.Qwen4MoePreTrainedModel._init_weights = lambda *_: None
        hf.Qwen4MoeTextRMSNorm.forward, hf.Qwen4MoeTextRMSNormGated.forward = norm, gated_norm
        config._attn_implementation, config._experts_implementation = "packed", "grouped_mm"
        self.net = Qwen4MoeForCausalLM(config)
        for name, weight in self.net.named_parameters():
            weight.requires_grad = ".ngram_embedding." not in name and ".indexer." not in name

    def attention(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, **_: object
    ) -> tuple[Tensor, None]:
        k, v = (hf.repeat_kv(x, module.num_key_value_groups) for x in (k, v))
        bounds, lengths = self.pack.host_bounds.tolist(), self.pack.host_bounds.diff().tolist()
        budget, parts = module.indexer.token_budget, []
        documents = zip(bounds, bounds[1:], *(x.split(lengths, 2) for x in (q, k, v)), strict=False)
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
            for first, end, *qkv in documents:
                parts.append(F.scaled_dot_product_attention(*(x[:, :, :budget] for x in qkv), is_causal=True))
                if first + budget < end:
                    seen = mask[:, :, first + budget : end, first:end].clone()
                    parts.append(F.scaled_dot_product_attention(qkv[0][:, :, budget:], *qkv[1:], seen))
        return torch.cat([part.transpose(1, 2) for part in parts], 1), None

    def forward(self, pack: peer.Pack) -> Tensor:
        self.pack, c = pack, self.net.config
        counts = hf.create_compression_mask(c, pack.tokens[None], None, cu_seq_lens_q=pack.bounds)
        out = self.net.model(
            pack.tokens[None],
            attention_mask={"indexed_attention": counts, "linear_attention": None},
            position_ids=pack.positions[None],
            use_cache=False,
            output_router_logits=True,
        )
        aux = hf.load_balancing_loss_func(out.router_logits, c.num_experts, c.num_experts_per_tok)
        return F.cross_entropy(self.net.lm_head(out.last_hidden_state[0]).float(), pack.labels) + 1e-3 * aux


def main() -> None:
    deck = yaml.safe_load((INPUTS / "qwen4_slice.yaml").read_text())
    config = Qwen4MoeTextConfig(**{k: v for k, v in deck["model"].items() if k != "model_type"})
    steps = peer.read_steps(INPUTS / "slice.yaml", deck, 1)[:12]  # the two decks have the same packs
    model = peer.on_gpu(Qwen4, config)
    print(json.dumps(peer.time_steps(model, steps, "--profile" in sys.argv, fused_adamw)))


if __name__ == "__main__":
    main()
