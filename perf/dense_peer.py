#!/usr/bin/env python3
"""Time the step of a deck in perf/published in transformers, as torch_peer.py does for Qwen3.5.

    dense_peer.py DECK... [--packs-per-pass N]

It has FlashAttention-2 and flash-linear-attention on packed documents, and PyTorch's fused norms and AdamW,
but no torch.compile. It times steps 6 to 10, and needs what torch_peer.py needs.
Prints one JSON line for each deck.
"""

import argparse
import json
from pathlib import Path

import torch.nn.functional as F
import torch_peer as peer
import yaml
from fast_parts import Packed, fused_adamw, gated_norm, norm
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, PretrainedConfig
from transformers.models.qwen3_5 import modeling_qwen3_5 as hf


class Dense(Packed):
    def __init__(self, config: PretrainedConfig):
        super().__init__()
        AttentionInterface.register("packed", self.attention)
        self.net = AutoModelForCausalLM.from_config(config, attn_implementation="packed")
        type(self.net.model.norm).forward = lambda own, x: F.rms_norm(
            x, x.shape[-1:], own.weight, own.variance_epsilon
        )
        hf.Qwen3_5RMSNorm.forward, hf.Qwen3_5RMSNormGated.forward = norm, gated_norm
        self.use_linear_attention_kernels(hf)

    def attention(
        self, _module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, None]:
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        return peer.flash(q, k, v, self.pack)[None], None

    def forward(self, pack: peer.Pack) -> Tensor:
        self.pack = pack
        logits = self.net(pack.tokens[None], position_ids=pack.positions[None], use_cache=False).logits
        return F.cross_entropy(logits[0].float(), pack.labels)


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("decks", type=Path, nargs="+")
    cli.add_argument("--packs-per-pass", type=int, default=1)
    args = cli.parse_args()
    for path in args.decks:
        deck = yaml.safe_load(path.read_text())
        steps = peer.read_steps(Path("published"), deck, args.packs_per_pass)[:10]  # all have the same packs
        model = peer.on_gpu(Dense, AutoConfig.for_model(**deck["model"]))
        print(
            json.dumps({"deck": path.stem, **peer.time_steps(model, steps, False, fused_adamw)}),
            flush=True,
        )


if __name__ == "__main__":
    main()
