"""The peer's products in fp8, through PyTorch's own scaled GEMMs. torch.compile fuses the casts.

The recipe is Sheaf's where PyTorch has it: e4m3 for weights and activations and e5m2 for gradients, one
scale for each matrix, and fast sums in the forward pass alone.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
enabled = False


def cast(x: Tensor, dtype: torch.dtype, largest: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The codes and their scale. `largest` is a bound on the magnitudes, which spares a pass."""
    bound = x.abs().amax() if largest is None else largest
    limit = torch.finfo(dtype).max
    scale = bound.float().clamp(min=1e-30) / limit
    return (x.float() / scale).clamp(-limit, limit).to(dtype), scale


def product(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, fast: bool = False) -> Tensor:
    """a times b transposed."""
    return torch._scaled_mm(
        a.contiguous(), b.contiguous().T, a_scale, b_scale, out_dtype=torch.bfloat16, use_fast_accum=fast
    )


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        rows, row_scale = cast(x, E4M3)
        codes, scale = cast(weight, E4M3)
        ctx.save_for_backward(rows, row_scale, codes, scale)
        return product(rows, row_scale, codes, scale, fast=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        rows, row_scale, codes, scale = ctx.saved_tensors
        pulls, pull_scale = cast(grad, E5M2)
        return product(pulls, pull_scale, codes.T, scale), product(pulls.T, pull_scale, rows.T, row_scale)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return Linear.apply(x, weight) if enabled else F.linear(x, weight)
