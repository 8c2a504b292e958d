"""Odd input to a run of a model, and runs that must not be done twice or too early."""

import os
import resource
import shutil
import signal
import subprocess

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import quantd
from quantd._model.intervals import mean_and_margin
from tests.calibration import sweep
from tests.calibration.conftest import write_lines
from tests.support.models import read_files
from tests.support.programs import QUANTCTL, Daemon, quantctl, quantctl_json, refusal, wait_for
from tests.support.tiny import save_model, save_tokenizer

pytestmark = pytest.mark.usefixtures("installed")
NO_PYTHON = {"env": os.environ | {"QUANTD_PYTHON": "false"}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tokenizer(save_model(tmp_path_factory.mktemp("jobs") / "model"))


@pytest.fixture
def text(tmp_path):
    rows = torch.randint(320, (20, 40), generator=torch.Generator().manual_seed(0)).tolist()
    return write_lines(tmp_path / "text.jsonl", [{"text": " ".join(map(str, r))} for r in rows])


def test_a_job_that_is_run_again_keeps_its_statistics_if_they_are_its_own(model, text, tmp_path):
    out = tmp_path / "outputs/out"
    job = "quantize", model, out, "--format=nvfp4", "--calibrate", "--text", text
    with Daemon("--devices", "cpu") as daemon:
        command = [QUANTCTL, *job, "--server", daemon.unix]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as first:
            children = f"/proc/{first.pid}/task/{first.pid}/children"
            wait_for(lambda: open(children).read())  # noqa: SIM115
            # It can then calibrate, and not write.
            daemon.process.send_signal(signal.SIGSTOP)
            wait_for(lambda: list(out.parent.glob(".quantd-*/lock")))
            assert "another quantctl is writing it" in quantctl(*job, code=1, **NO_PYTHON).stderr
            first.kill()
        daemon.process.send_signal(signal.SIGCONT)
    assert "needs Python" in quantctl(*job, "--tokens=64", code=2, **NO_PYTHON).stderr
    times = os.stat(text)
    os.utime(text)
    assert "needs Python" in quantctl(*job, code=2, **NO_PYTHON).stderr
    os.utime(text, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert quantctl_json(*job, **NO_PYTHON)["calibration"]["resumed"]
    assert list(out.parent.iterdir()) == [out]
    assert "give --overwrite" in quantctl(*job, code=2, **NO_PYTHON).stderr
    resumed = read_files(out)
    assert not quantctl_json(*job, "--overwrite")["calibration"]["resumed"]
    assert read_files(out) == resumed and list(out.parent.iterdir()) == [out]


def test_a_tokenizer_that_is_cut_off_or_is_another_models_is_named(draw, model, text, tmp_path):
    copy = shutil.copytree(model, tmp_path / "cut")
    (copy / "tokenizer.json").write_bytes((model / "tokenizer.json").read_bytes()[:2000])
    line = refusal("calibrate", copy, tmp_path / "s.safetensors", "--text", text)
    assert "cannot be read: tokenizer.json" in line
    with pytest.raises(quantd.InvalidArgumentError, match=r"gives the id 319, .* only 300"):
        draw(save_tokenizer(save_model(tmp_path / "small", vocab_size=300)), text)


def test_a_full_disk_is_one_line(model, tmp_path):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50000, 50000))

    options = {"preexec_fn": limit, "env": os.environ | {"TMPDIR": str(tmp_path)}}
    done = quantctl(
        "calibrate", model, tmp_path / "s", "--tokens=2048", "--json", code=1, **options
    )
    (line,) = [line for line in done.stderr.splitlines() if not line.startswith("[")]
    assert f"cannot write in {tmp_path}" in line and list(tmp_path.iterdir()) == []


def test_layers_that_read_anothers_cache_get_its_scales_with_no_statistics_too(tmp_path):
    (model,) = sweep.save(tmp_path, "gemma4_text@sharing")
    tensors = load_file(model / "model.safetensors")
    for layer in (0, 1):
        tensors[f"model.layers.{layer}.self_attn.k_norm.weight"] *= 100 * (layer + 1)
    save_file({name: one.clone() for name, one in tensors.items()}, model / "model.safetensors")
    quantctl(
        "quantize", model, tmp_path / "out", "--format=fp8-row", "--kv-cache=fp8", "--for=vllm"
    )
    quantctl("verify", tmp_path / "out")
    path = tmp_path / "out/model.safetensors"
    tensors = {name: one.clone() for name, one in load_file(path).items()}
    scales = [tensors[f"model.layers.{layer}.self_attn.k_scale"] for layer in range(4)]
    assert 1 < scales[0] == scales[2] < scales[1] == scales[3]
    scales[3].fill_(1)
    save_file(tensors, path)
    assert "whose cache that layer reads" in quantctl("verify", tmp_path / "out", code=2).stdout


@pytest.mark.parametrize(("flags", "kept"), [([], [2, 3]), (["--for=vllm"], [])])
def test_their_queries_are_kept_from_sglangs_unfilled_scales(tmp_path, flags, kept):
    (model,) = sweep.save(tmp_path, "gemma4_text@sharing")
    report = quantctl_json("quantize", model, tmp_path / "out", "--format=nvfp4", *flags)
    actions = [row["action"] for row in report["tensors"] if "q_proj" in row["name"]]
    assert len(actions) == 4 and [i for i, one in enumerate(actions) if one == "keep"] == kept


def test_far_more_tokens_than_there_are_is_no_fault(draw, model, text):
    found = draw(model, text, 1 << 26)
    assert found.tokens == 800 and found.is_all


def test_evaluate_says_what_its_figures_rest_on(model, text, tmp_path):
    reports = []
    for name in ("fp8-row", "int4"):
        quantctl("quantize", model, tmp_path / name, "--format", name)
        reports.append(quantd.evaluate(tmp_path / name, model, text=text))
    for report in reports:
        assert (report["tokens"], report["predictions"]) == (800, 780)
        assert len(report["intervals"]) == 5
        assert all(low < report[name] < high for name, (low, high) in report["intervals"].items())
    assert reports[0]["intervals"]["kl_divergence"][1] < reports[1]["intervals"]["kl_divergence"][0]


def test_a_classifier_has_a_prediction_for_each_record_and_no_perplexity(model, text, tmp_path):
    whole = transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=1)
    whole.save_pretrained(save_tokenizer(tmp_path / "scorer"))
    quantctl("quantize", tmp_path / "scorer", tmp_path / "out", "--format=int4", "--for=none")
    shown = quantctl("evaluate", tmp_path / "out", "--against", tmp_path / "scorer", "--text", text)
    assert "from 20 predictions on 800 tokens" in shown.stdout and "Perplexity" not in shown.stdout
    assert float(shown.stdout.split()[2]) > 0


@pytest.mark.parametrize(("sequences", "length"), [(1, 1024), (4, 256), (8, 256), (40, 30), (3, 1)])
def test_the_interval_holds_the_mean_95_times_in_100(sequences, length):
    """Each value is like its neighbours, so that counting them as independent would not do."""
    noise = torch.randn(1000, sequences, length + 15, generator=torch.Generator().manual_seed(0))
    values = noise.unfold(-1, 16, 1).mean(-1)
    if sequences >= 4:
        # Passages differ as wholes too.
        values += torch.randn(1000, sequences, 1, generator=torch.Generator().manual_seed(1))
    found = [mean_and_margin(list(one)) for one in values]
    assert 925 <= sum(abs(mean) <= margin for mean, margin in found) <= 975
    assert mean_and_margin([torch.ones(1)]) == (1, None)
