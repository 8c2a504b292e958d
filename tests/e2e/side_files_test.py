"""What a model needs besides its own weights goes with it, and whatever does not is named."""

import json
import os
import shutil
import stat

import pytest
from safetensors.torch import save_file

from tests.support.models import read_files, read_model, weight, write_model
from tests.support.programs import Daemon, quantctl, quantctl_json, refusal

OWN = {"model.safetensors", "model.safetensors.index.json", "config.json"}


@pytest.fixture
def source(tmp_path):
    return write_model(tmp_path / "in", {"a.weight": weight(64, 64)})


def write(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"name": name}))


def quantize(source, *flags):
    """The copies, and the names that were left out. The report must tell of just those."""
    out = source.parent / "out"
    report = quantctl_json("quantize", source, out, "--format=mxfp8", *flags, umask=0o022)
    copies = {name: data for name, data in read_files(out).items() if name not in OWN}
    assert sorted(copies) == report["copied"]
    assert all(data == (source / name).read_bytes() for name, data in copies.items())
    for name, why in report["left_out"].items():
        assert f"{name} is not copied: {why}" in report["warnings"]
    return set(copies), set(report["left_out"])


def test_other_weights_are_copied_and_second_copies_are_named(source):
    needed = ["3_Dense/pytorch_model.bin", "mm_projector.bin", "tokenizer.model"]
    copies = ["pytorch_model.bin", "consolidated.00.pth", "model-q4.gguf", "SHA256SUMS"]
    write(source, [*needed, *copies, "onnx/model.onnx", "2_Dense/config.json"])
    save_file({"linear.weight": weight(8, 8)}, source / "2_Dense/model.safetensors")
    save_file({"a.weight": weight(64, 64)}, source / "backup.safetensors")
    index = {"weight_map": {"a.weight": "backup.safetensors"}}
    (source / "backup.safetensors.index.json").write_text(json.dumps(index))
    assert quantize(source) == (
        {*needed, "2_Dense/config.json", "2_Dense/model.safetensors"},
        {*copies, "onnx", "backup.safetensors", "backup.safetensors.index.json"},
    )


def test_what_is_private_is_left_out_at_any_depth_and_what_a_loader_needs_is_not(source):
    files = ".env .env.local .netrc .git-credentials prod.env id_rsa server.key client.PEM token "
    files += "hf_token.txt credentials.json secrets.yaml secrets.py optimizer.pt optimizer.bin "
    files += "scheduler.pt rng_state_3.pth training_args.bin trainer_state.json zero_to_fp32.py "
    files += "events.out.tfevents.1 slurm-7.out train.log train.jsonl run.sh extra/.env extra/token"
    files += " github_token.txt hf_token.py api_keys.py aws_keys.csv keys.json cookies.txt log.txt "
    files += "terraform.tfstate optimizer.pkl last.pt args.json output.log.1 core.1234 valid.json"
    files += " hf_token_old.txt hf_tokens.txt secret_key.py secrets_local.py"
    folders = [".git", ".ssh", "wandb", "global_step100", "checkpoint-500", "runs", "extra/logs"]
    needed = ".gitattributes LICENSE tokenizer.json tokens.txt special_tokens_map.json vocab.txt "
    needed += "added_tokens.json chat_template.jinja modeling_own.py env.py noise_scheduler.py "
    needed += "scheduler/scheduler_config.json spk_dict.pt tokenizer.model.v3 extra/notes.txt"
    needed += " secretformer.py cls_token.pt additional_chat_templates/train.jinja"
    write(source, [*files.split(), *needed.split(), *(f"{name}/a.json" for name in folders)])
    (source / "wandb/latest-run").symlink_to("gone")
    assert quantize(source) == (set(needed.split()), {*files.split(), *folders})
    shown = quantctl("quantize", source, source.parent / "again", "--format=mxfp8", "--dry-run")
    assert "Copied: .gitattributes, LICENSE, added_tokens.json" in shown.stdout


def test_a_link_is_followed_out_of_the_folder_only_to_what_a_loader_needs(source, tmp_path):
    outside = "home/diary.txt home/.ssh/id_rsa home/.docker/config.json base/tokenizer.json "
    outside += "base/vocab-v2.txt pooling/config.json pooling/diary.txt home/.secrets/settings.py"
    write(tmp_path, outside.split())
    write(source, [".env", "extra/notes.txt", "checkpoint-5/merges.txt"])
    (source / "modules.json").write_text(json.dumps([{"path": ""}, {"path": "1_Pooling"}]))
    followed = {"tokenizer.json": "../base/tokenizer.json", "vocab.txt": "../base/vocab-v2.txt"}
    followed |= {"merges.txt": "checkpoint-5/merges.txt", "again.txt": "extra/notes.txt"}
    refused = {"more": "../home", "notes.txt": "../home/diary.txt", "setup.txt": ".env", "up": "."}
    refused |= {"tokenizer.model": "../home/.ssh/id_rsa", "state": "checkpoint-5"}
    refused |= {"generation_config.json": "../home/.docker/config.json"}
    refused |= {"settings.py": "../home/.secrets/settings.py"}
    for name, target in (followed | refused | {"1_Pooling": "../pooling"}).items():
        (source / name).symlink_to(target)
    assert quantize(source) == (
        {*followed, "modules.json", "extra/notes.txt", "1_Pooling/config.json"},
        {*refused, ".env", "checkpoint-5", "1_Pooling/diary.txt"},
    )
    (source / "config.json").unlink()
    (source / "config.json").symlink_to("../home/.docker/config.json")
    line = refusal("quantize", source, tmp_path / "again", "--format=mxfp8")
    assert "config.json is a link to something private" in line


def test_what_the_model_names_is_copied_whatever_it_is_called(source):
    config = {"model_type": "own", "auto_map": {"AutoModel": "modeling_credential_ner.Tagger"}}
    write(source, ["passwords.py", "api_keys.py"])
    (source / "modeling_credential_ner.py").write_text("from .passwords import PATTERNS\n")
    (source / "train.py").write_text("from api_keys import KEY\n")
    (source / "modules.json").write_text(json.dumps([{"path": "1_Transformer"}]))
    for name in ("1_Transformer", "best"):
        write_model(source / name, {"a.weight": weight(64, 64)})
    for name in (".", "1_Transformer", "best"):
        (source / name / "config.json").write_text(json.dumps(config))
    (source / "backup").mkdir()
    save_file({"a.weight": weight(64, 64)}, source / "backup/model.safetensors")
    code = {"modeling_credential_ner.py", "passwords.py", "train.py"}
    assert quantize(source) == (
        {*code, "modules.json", "1_Transformer/config.json", "1_Transformer/model.safetensors"},
        {"api_keys.py", "best", "backup/model.safetensors"},
    )


def test_the_jobs_own_token_is_not_copied(source):
    (source / "bearer.txt").write_text("right-token-0123456789")
    with Daemon("--token-file", source / "bearer.txt") as daemon:
        flags = "--server", daemon.tcp, "--token-file", source / "bearer.txt"
        assert quantize(source, *flags) == (set(), {"bearer.txt"})


def test_links_that_multiply_folders_are_refused(source, tmp_path):
    for depth in range(40):
        (source / f"d{depth}").mkdir()
        for name in "ab" if depth else "":
            (source / f"d{depth}" / name).symlink_to(f"../d{depth - 1}")
    line = refusal("quantize", source, tmp_path / "out", "--format=mxfp8")
    assert "over 100 links to folders" in line


def test_a_name_that_is_not_utf8_does_not_spoil_a_rerun(source, tmp_path):
    (source / os.fsdecode(b"caf\xe9.txt")).write_text("")
    job = "quantize", source, tmp_path / "out", "--format=mxfp8", "--shard=0/1"
    assert [quantctl_json(*job)["published"] for _ in range(2)] == [True, False]
    (source / "é.txt").write_text("")
    assert "Copied: caf\\xe9.txt, é.txt" in quantctl(*job, "--dry-run").stdout


def test_hugging_faces_cache_is_all_links(source, tmp_path):
    write(source, ["odd name.xyz", "deep/er.txt"])
    cache = tmp_path / ".cache/models--a--b"
    (cache / "blobs").mkdir(parents=True)
    for number, name in enumerate(read_files(source)):
        link = cache / "snapshots/main" / name
        link.parent.mkdir(parents=True, exist_ok=True)
        blob = (source / name).rename(cache / "blobs" / f"{number:040x}")
        link.symlink_to(os.path.relpath(blob, link.parent))
    assert quantize(cache / "snapshots/main") == ({"odd name.xyz", "deep/er.txt"}, set())


def test_a_private_mode_is_never_widened(source, tmp_path):
    def modes():
        return {n: stat.S_IMODE((tmp_path / "out" / n).stat().st_mode) for n in expected}

    write(source, ["own.txt", "group.txt", "cached.txt", "shut/inner.txt"])
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    given = {"own.txt": 0o600, "group.txt": 0o640, "cached.txt": 0o444, "README.md": 0o600}
    for name, mode in (given | {"config.json": 0o600, "shut": 0o700}).items():
        (source / name).chmod(mode)
    job = "quantize", source, tmp_path / "out", "--format=mxfp8", "--report", tmp_path / "report"
    quantctl(*job, umask=0o022)
    expected = given | {"cached.txt": 0o644, "config.json": 0o600, "shut/inner.txt": 0o600}
    assert modes() == expected
    for name in ("model.safetensors", "../report"):
        (tmp_path / "out" / name).chmod(0o600)
        expected[name] = 0o600
    quantctl(*job, "--overwrite", umask=0o022)
    assert modes() == expected


@pytest.mark.parametrize("named", ["hf.safetensors", "hf.safetensors.index.json"])
def test_the_weights_are_those_that_the_config_names_and_the_output_names_none(source, named):
    save_file({"b.weight": weight(32, 64)}, source / "hf.safetensors")
    index = {"weight_map": {"b.weight": "hf.safetensors"}}
    (source / "hf.safetensors.index.json").write_text(json.dumps(index))
    (source / "config.json").write_text(json.dumps({"transformers_weights": named}))
    copies, left_out = quantize(source)
    out = source.parent / "out"
    assert not copies and "model.safetensors" in left_out
    assert set(read_model(out)) == {"b.weight", "b.weight_scale"}
    config = json.loads((out / "config.json").read_text())
    assert "transformers_weights" not in config
    # As an earlier release left it.
    (out / "config.json").write_text(json.dumps(config | {"transformers_weights": named}))
    assert f"names {named}, which is not there" in quantctl("verify", out, code=2).stdout
    quantctl("dequantize", out, source.parent / "back")
    assert named not in (source.parent / "back/config.json").read_text()


def test_earlier_outputs_in_the_source_are_no_part_of_it(source):
    (source / "model.safetensors").rename(source / "weights.safetensors")
    flags = "--format=fp8-row", "--overwrite"
    for _ in range(2):
        for name in ("cast.safetensors", "cast.fp8"):
            quantctl("cast", source, source / name, *flags)
        quantctl("quantize", source, source / "checkpoint-fp8", *flags, "--report", source / "r")
        quantctl("quantize", source / "weights.safetensors", source / "lone", *flags)
    assert quantize(source) == (
        set(),
        {"cast.safetensors", "cast.fp8", "checkpoint-fp8", "r", "lone"},
    )


def test_what_is_left_out_is_still_the_users(source, tmp_path):
    for name in ("best", "runs/5"):
        shutil.copytree(source, source / name, ignore=shutil.ignore_patterns("best", "runs"))
    write(tmp_path, ["diary.txt"])
    (source / "notes.txt").symlink_to("../diary.txt")
    before, flags = read_files(tmp_path), ["--format=mxfp8", "--overwrite"]
    for name in ("best", "runs/5"):
        assert "would replace" in refusal("quantize", source, source / name, *flags)
    for name in ("best/model.safetensors", "runs/5/model.safetensors", "notes.txt"):
        assert "would replace" in refusal("cast", source, source / name, *flags)
        report = "--report", source / name
        assert "would replace" in refusal("quantize", source, tmp_path / "out", *flags, *report)
    assert read_files(tmp_path) == before
    for _ in range(2):
        quantctl("quantize", source, source / "runs/q", *flags, "--report", source / "runs/q.json")


def test_a_dangling_link_is_an_error_where_it_would_be_copied(source, tmp_path):
    quantctl("quantize", source, tmp_path / "before", "--format=mxfp8")
    (source / "tokenizer.json").symlink_to("../gone")
    line = refusal("quantize", source, tmp_path / "out", "--format=mxfp8")
    assert "tokenizer.json is a link to a file that is not there" in line
    quantctl("verify", tmp_path / "before", "--against", source)


def test_an_adapter_goes_whole_or_not_at_all(source, tmp_path):
    (source / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    assert quantize(source) == (set(), {"adapter_config.json"})
    save_file({"a.lora_A.weight": weight(32, 64)}, source / "adapter_model.safetensors")
    both = {"adapter_config.json", "adapter_model.safetensors"}
    assert quantize(source, "--overwrite") == (both, set())
    for name in ("model.safetensors", "config.json"):
        (source / name).unlink()
    assert "is an adapter" in refusal("quantize", source, tmp_path / "alone", "--format=mxfp8")
