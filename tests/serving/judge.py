"""How far a served checkpoint may be from its dequantized copy."""

import torch

# By the narrowest activations that quantctl's verdict foretells. An FP8 cache counts as FP8. The
# limit for FP4 is a guess, since no GPU that has it has run this.
WEIGHTS_ALONE, FP8, FP4 = 0.08, 0.25, 0.6


def limit_for(activations, fp8_cache):
    if any("fp4" in one for one in activations):
        return FP4
    return FP8 if fp8_cache or any("fp8" in one for one in activations) else WEIGHTS_ALONE


def errors(served, reference, steps):
    """The logits' relative distance: its median over the prompt, and over the last `steps` places.

    A median, since rounding may send one token to another expert.
    """
    served, reference = (torch.tensor(one) for one in (served, reference))
    served, reference = (one - one.mean(-1, keepdim=True) for one in (served, reference))
    distance = (served - reference).norm(dim=-1) / reference.norm(dim=-1)
    distance = distance.nan_to_num(nan=torch.inf, posinf=torch.inf)
    return [distance[:-steps].median().item(), distance[-steps:].median().item()]
