"""The fused ops as eager PyTorch and transformers compute them, and the scales' layouts."""

import torch


def silu_mul(gate_up, limit=None, alpha=1.0, beta=0.0):
    gate, up = gate_up.chunk(2, dim=-1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    glu = torch.nn.functional.silu(gate) if alpha == 1 else gate * torch.sigmoid(gate * alpha)
    return glu * (up + beta if beta else up)


def silu_mul_backward(gradient, gate_up, **gating):
    gate_up = gate_up.detach().requires_grad_()
    return torch.autograd.grad(silu_mul(gate_up, **gating), gate_up, gradient)[0]


def rms_norm(x, weight, eps=1e-6, weight_plus_one=False):
    wide = x.float()
    wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (
        (wide * (1 + weight.float())).to(x.dtype) if weight_plus_one else weight * wide.to(x.dtype)
    )


def laid_out(scale, layout):
    """A plain matrix of scales, as that layout shows it."""
    if layout in ("plain", "column-major"):
        return scale
    codes = scale.view(torch.uint8)
    if scale.dtype == torch.float32:
        codes = (scale.view(torch.int32) >> 23).to(torch.uint8)
    rows = -len(codes) % 128 if layout == "swizzled" else 0
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % 4, 0, rows))
    if layout == "packed-ue8m0":
        return codes.view(torch.int32)
    return codes.reshape(len(codes) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4).flatten()
