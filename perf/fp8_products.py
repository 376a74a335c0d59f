"""The peer's products in fp8, through PyTorch's own scaled GEMMs. torch.compile fuses the casts.

The recipe is Sheaf's where PyTorch has it: e4m3 for weights and activations and e5m2 for gradients, one
scale for each matrix, and fast sums in the forward pass alone. Grouped products need a scale for each row.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@dataclass
class Chosen:
    dense: bool = False
    experts: bool = False


chosen = Chosen()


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
    return Linear.apply(x, weight) if chosen.dense else F.linear(x, weight)


def grouped_product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    rows, row_scales = cast(x, E4M3, x.abs().amax(-1, keepdim=True))
    codes, scales = cast(weights, E4M3, weights.abs().amax(-1, keepdim=True))
    return torch._scaled_grouped_mm(
        rows,
        codes.contiguous().mT,
        row_scales.squeeze(-1),
        scales.squeeze(-1).contiguous(),
        ends,
        out_dtype=torch.bfloat16,
        use_fast_accum=True,
    )


class Grouped(torch.autograd.Function):
    """The weights' gradient stays in bf16, as Sheaf's does: in fp8 each expert's rows would need padding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(x, weights, ends)
        return grouped_product(x, weights, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weights, ends = ctx.saved_tensors
        return grouped_product(grad, weights.mT, ends), torch._grouped_mm(grad.T, x, ends), None


def grouped(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each expert's rows times its matrix transposed."""
    return Grouped.apply(x, weights, ends) if chosen.experts else torch._grouped_mm(x, weights.mT, ends)
