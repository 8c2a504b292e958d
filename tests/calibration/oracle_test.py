"""The oracle, on a model of each kind. `//tests/calibration:sweep` runs it on them all."""

import pytest
import torch

from quantd._model import backward, forward, watching, weigh
from tests.calibration import sweep

SAMPLE = {
    "llama": "dense",
    "gemma2": "attention that is not PyTorch's own",
    "gpt_oss": "the same, and experts whose inputs come first",
    "bloom": "attention that is written by hand",
    "deepseek_v3": "a latent cache, and a layer that only drafts",
    "granitemoe": "experts in stacks",
    "llama4_text": "experts that all get every token",
    "gemma4_text@sharing": "layers that read another's cache",
    "jamba": "a matrix that multiplies from the left",
    "zamba2": "a block that is shared",
    "albert@masked": "a block that runs several times",
    "hrm_text": "stacks that run several times",
    "rwkv@rescaled": "code that changes its weights",
    "llama@classifier": "a classifier",
    "bert@embedder": "no head",
    "t5": "an encoder-decoder",
    "marian@generator": "positions that are not stored",
    "llava": "a tower",
    "blip-2": "a wrapper that needs an image",
}


@pytest.fixture(scope="module")
def results():
    return dict(sweep.sweep([*SAMPLE, "blip", "wav2vec2"]))


@pytest.mark.parametrize("name", SAMPLE)
def test_the_statistics_and_the_logits_are_the_plain_models(results, name):
    for form, result in results.items():
        if form.partition("+")[0] == name:
            assert result["outcome"] == "calibrated", result
    assert results[name]["inputs"] > 3
    assert results[name]["evaluated"] == (name != "bert@embedder")


def test_every_cache_is_measured(results):
    counts = {"gemma2": 2, "gpt_oss": 2, "bloom": 2, "gemma4_text@sharing": 4}
    assert {name: results[name]["caches"] for name in counts} == counts


@pytest.mark.parametrize("name", ["blip", "wav2vec2"])
def test_a_model_that_needs_more_than_text_is_refused(results, name):
    assert results[name]["outcome"] == "not run on text"
    assert "transformers cannot run" in results[name]["why"]


def test_the_oracle_sees_too_few_tokens_and_a_cache_that_is_missed(monkeypatch):
    call = forward.Forward._call
    monkeypatch.setattr(
        forward.Forward,
        "_call",
        lambda self, part, batch: call(self, part, batch | {"logits_to_keep": 1}),
    )
    monkeypatch.setattr(watching.Watching, "_on_cache", lambda _, x: x)
    monkeypatch.setattr(sweep.oracle, "_check_evaluate", lambda *_: [])
    found = dict(sweep.sweep(["gemma4_text@sharing", "gemma2"]))
    assert "saw 3 tokens, and not 161" in found["gemma4_text@sharing"]["why"]
    assert "caches up to" in found["gemma2"]["why"]


def test_gradients_are_compared_and_a_lost_one_is_seen(results, monkeypatch):
    assert results["llama"]["gradients"] == 15
    assert all(results[name]["gradients"] > 3 for name in ("t5", "granitemoe", "llama@classifier"))
    mixed = weigh.mixed
    monkeypatch.setattr(weigh, "mixed", lambda x, its, weights: mixed(x, its, weights.square()))
    assert "other weighted mean squares" in dict(sweep.sweep(["phi3"]))["phi3"]["why"]


def test_the_random_gradient_has_the_divergences_curvature():
    logits = torch.tensor([2.0, 0, -1, 1])
    found = backward.gradient_of_logits(logits.expand(50000, 4), torch.Generator().manual_seed(0))
    p = logits.softmax(0)
    torch.testing.assert_close(found.T @ found / 50000, p.diag() - p.outer(p), atol=3e-3, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 0.02)])
def test_tokens_of_a_run_count_together_where_their_gradients_agree(dtype, tolerance):
    random = torch.Generator().manual_seed(0)
    x, gradient = (torch.randn(600, size, generator=random).add(1).to(dtype) for size in (24, 8))
    gradient[5], gradient[300:400] = 0, gradient[300]
    rows = weigh.mixed(x, gradient, gradient.float().square().sum(1)).double()
    x, pairs = x.double(), [one @ one.T for one in gradient.double().split(256)]
    pairs = torch.block_diag(*pairs)
    expected = x.T @ (pairs + 0.1 * pairs.diag().diag()) @ x / 1.1
    assert rows.shape == x.shape
    assert (rows.T @ rows - expected).norm() < tolerance * expected.norm()
