"""What the peers that compile nothing put in place of transformers' slow parts."""

from typing import Any

import torch
import torch.nn.functional as F
import torch_peer as peer
from torch import Tensor, nn
from transformers.activations import ACT2FN


def norm(self: nn.Module, x: Tensor) -> Tensor:
    size = getattr(self, "group_size", None) or x.shape[-1]
    if size == x.shape[-1]:
        return F.rms_norm(x, [size], 1 + self.weight, self.eps)
    return F.rms_norm(x.unflatten(-1, (-1, size)), [size], None, self.eps).flatten(-2) * (1 + self.weight)


def gated_norm(self: nn.Module, x: Tensor, gate: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], self.weight, self.variance_epsilon) * ACT2FN[self.activation](gate)


def fused_adamw(w: Tensor, g: Tensor, master: Tensor, m: Tensor, v: Tensor, clip: Tensor, t: Tensor) -> None:
    rule = {"lr": 1e-5, "beta1": 0.9, "beta2": 0.95, "weight_decay": 0.1, "eps": 1e-8}
    torch._fused_adamw_(
        [master], [g.float()], [m], [v], [], [t], amsgrad=False, maximize=False, grad_scale=1 / clip, **rule
    )
    w.copy_(master)


class Packed(nn.Module):
    """A model whose mixers keep to the documents of `pack`."""

    pack: peer.Pack

    def bounds(self) -> dict[str, Tensor]:
        return {"cu_seqlens": self.pack.bounds, "cu_seqlens_cpu": self.pack.host_bounds}

    def use_linear_attention_kernels(self, hf: Any) -> None:
        dilated_conv = hf.causal_conv1d_fn

        def conv(x, weight, bias, activation, dilation=1, **_):
            if dilation > 1:
                return dilated_conv(x, weight, bias, activation, dilation)
            return peer.causal_conv1d(x.mT, weight, bias, activation=activation, **self.bounds())[0].mT

        def delta_rule(q, k, v, g, beta, **_):
            return peer.chunk_gated_delta_rule(
                q, k, v, g, beta, use_qk_l2norm_in_kernel=True, **self.bounds()
            )

        hf.causal_conv1d_fn, hf.torch_chunk_gated_delta_rule = conv, delta_rule
