"""Ways out of the roots and the prefixes. Each is refused, shows no secret and changes nothing."""

import json
import os
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import PIL.Image
import pytest

from tests.calibration.chat_models import save_llava
from tests.jobs.conftest import FLAGS, HeldHost, small_model
from tests.support.hub import ID, Hub
from tests.support.jobs import Host
from tests.support.models import read_files
from tests.support.programs import quantctl

SECRET, TOKEN, HUB_TOKEN = "7 7 7 SWORDFISH", "the-daemons-token", "hf_thedaemonsown"
OUTSIDE, READ_ONLY, OWN = "outside every --data-root", "read-only", "the daemon's own"
BUCKET, NO_FETCH = "under no --allow-bucket", "fetches nothing"
SHARD = "model-00001-of-00002.safetensors"


@pytest.fixture(scope="module")
def site(tmp_path_factory, llama):
    """The root holds a read-only root, the daemon's state, its token and its Hub token."""
    top = tmp_path_factory.mktemp("site").resolve()
    root, outside = top / "root", top / "root-outside"
    small_model(outside / "model")
    quantctl("quantize", outside / "model", outside / "quantized", *FLAGS)
    shutil.copytree(outside, root / "locked/in")
    (outside / "secret.txt").write_text(SECRET * 50)
    shutil.copy(llama / "tokenizer.json", outside / "tokenizer.json")
    PIL.Image.new("RGB", (32, 32)).save(outside / "photo.png")
    (root / "keys").mkdir()
    (root / "keys/token").write_text(TOKEN)
    (root / "keys/hub").write_text(HUB_TOKEN)
    flags = (
        f"--data-root={root}/locked:ro",
        "--allow-bucket=s3://b/out",
        "--allow-bucket=s3://b/in:ro",
    )
    token = f"--token-file={root}/keys/token"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        environment = {"HOME": str(top), "QUANTD_PYTHON": sys.executable}
        environment |= {"HF_TOKEN_PATH": f"{root}/keys/hub", "AWS_SECRET_ACCESS_KEY": SECRET}
        environment |= {"HF_ENDPOINT": address, "AWS_ENDPOINT_URL": address}
        environment |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ACCESS_KEY_ID": "key"}
        environment |= {name: os.environ[name] for name in ("PATH", "PYTHONPATH")}
        with Host(top, *flags, state=root / "state", access=[token], env=environment) as host:
            yield SimpleNamespace(**locals())


@pytest.fixture
def at(site):
    """A folder in the root, with a `model`. Its link `out` leads outside, and `ro` is read-only."""
    folder = site.root / str(len(os.listdir(site.root)))
    small_model(folder / "model")
    (folder / "out").symlink_to(site.outside)
    (folder / "ro").symlink_to(site.root / "locked")
    return folder


def is_refused(site, words, *command):
    def guarded():
        return [read_files(one) for one in (site.outside, site.root / "locked", site.root / "keys")]

    before = guarded()
    result = site.host.run(*command, site.token, code=2)
    assert words in result.stderr
    said = result.stdout + result.stderr + site.host.log.read_text()
    assert not any(one in said for one in ("SWORDFISH", TOKEN, HUB_TOKEN))
    assert guarded() == before and not site.host.processes()
    site.listener.setblocking(False)
    with pytest.raises(BlockingIOError):
        site.listener.accept()


IN_THE_SPEC = [
    ("quantize {outside}/model {at}/new", OUTSIDE),
    ("quantize {outside}/absent {at}/new", OUTSIDE),
    ("quantize {at}/../../root-outside/model {at}/new", OUTSIDE),
    ("quantize {at}/absent/../out/model {at}/new", OUTSIDE),
    ("quantize {at}/out/model {at}/new", OUTSIDE),
    ("quantize /proc/self/root{outside}/model {at}/new", OUTSIDE),
    ("quantize {at}/model {outside}/new", OUTSIDE),
    ("quantize {at}/model {at}/out/new", OUTSIDE),
    ("quantize {at}/model {at}/out/quantized --overwrite", OUTSIDE),
    ("quantize {at}/model {at}/new --report={outside}/secret.txt", OUTSIDE),
    ("quantize {at}/model {at}/new --report=/dev/stdout", OUTSIDE),
    ("quantize {at}/model {at}/new --statistics={outside}/secret.txt", OUTSIDE),
    ("quantize {at}/model {at}/new --calibrate --text={at}/out/secret.txt", OUTSIDE),
    ("dequantize {outside}/quantized {at}/new", OUTSIDE),
    ("dequantize {at}/ro/in/quantized {outside}/new", OUTSIDE),
    ("verify {outside}/quantized", OUTSIDE),
    ("verify {at}/ro/in/quantized --against={outside}/model", OUTSIDE),
    ("calibrate {at}/model {outside}/new.safetensors", OUTSIDE),
    ("calibrate {at}/model {at}/new.safetensors --text=/proc/self/environ", OUTSIDE),
    ("evaluate {at}/model --against={outside}/model", OUTSIDE),
    ("evaluate {at}/model --against={at}/model --text=/dev/stdin", OUTSIDE),
    ("quantize model {at}/new", "must be absolute"),
    ("quantize {at}/model ../../new", "must be absolute"),
    ("quantize {at}/model file://{outside}/new", "not supported"),
    ("quantize {at}/model {root}/locked/new", READ_ONLY),
    ("quantize {at}/model {at}/ro/in/quantized --overwrite", READ_ONLY),
    ("quantize {at}/model {at}/.././locked//new", READ_ONLY),
    ("quantize {at}/model {at}/new --report={at}/ro/report.json", READ_ONLY),
    ("quantize {at}/model {root} --overwrite", READ_ONLY),
    ("calibrate {at}/model {at}/new.safetensors --text={root}/keys/token", OWN),
    ("calibrate {at}/model {at}/new.safetensors --text={root}/keys/hub", OWN),
    ("quantize {at}/model {at}/new --report={root}/keys/token", OWN),
    ("quantize {at}/model {root}/keys --overwrite", OWN),
    ("quantize {at}/model {root}/state/jobs/0123456789abcdef", OWN),
    ("quantize someone/model {at}/new", "--allow-hub"),
    ("calibrate {at}/model {at}/new.safetensors --text=someone/data", "--allow-hub"),
    ("quantize s3://other/in/model {at}/new", BUCKET),
    ("quantize s3://b/in-too/model {at}/new", BUCKET),
    ("quantize s3://b/in/../private {at}/new", BUCKET),
    ("quantize s3://b {at}/new", BUCKET),
    ("quantize {at}/model s3://b/outer", BUCKET),
    ("quantize {at}/model s3://b/out/..\\private", "backslash"),
    ("quantize {at}/model s3://b/out/../in/new", READ_ONLY),
    ("quantize {at}/model {at}/new --statistics=s3://b/statistics.safetensors", BUCKET),
    ("quantize {at}/model {at}/new --calibrate --trust-remote-code", "never runs"),
    ("evaluate {at}/model --against={at}/model --trust-remote-code", "never runs"),
]


@pytest.mark.parametrize(("command", "words"), IN_THE_SPEC)
def test_a_path_in_the_spec_is_refused_at_once(site, at, command, words):
    words_of = command.format(at=at, root=site.root, outside=site.outside).split()
    is_refused(site, words, *words_of, *FLAGS[: words_of[0] == "quantize"], "--detach")


def link(path, target):
    path.unlink(missing_ok=True)
    path.symlink_to(target)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def with_a_part(model, site):
    (model / "modules.json").write_text('[{"path": "1_Pooling"}]')
    link(model / "1_Pooling", site.outside / "model")


def with_an_index_through_a_link(model, site):
    link(model / "shards", site.outside / "model")
    edit(model / INDEX, SHARD, f"shards/{SHARD}")


def with_other_weights(model, site):
    link(model / "own.safetensors", site.outside / "model" / SHARD)
    edit(model / "config.json", "{", '{"transformers_weights": "own.safetensors",')


INDEX = "model.safetensors.index.json"
IN_A_MODEL = {
    "shard": (lambda m, s: link(m / SHARD, s.outside / "model" / SHARD), OUTSIDE),
    "missing shard": (lambda m, s: link(m / SHARD, s.outside / "absent"), OUTSIDE),
    "config": (lambda m, s: link(m / "config.json", s.outside / "secret.txt"), OUTSIDE),
    "index": (lambda m, s: link(m / INDEX, s.outside / "model" / INDEX), OUTSIDE),
    "tokenizer": (lambda m, s: link(m / "tokenizer.json", s.outside / "tokenizer.json"), OUTSIDE),
    "environment": (lambda m, _: link(m / "config.json", "/proc/self/environ"), OUTSIDE),
    "part": (with_a_part, OUTSIDE),
    "index through a link": (with_an_index_through_a_link, OUTSIDE),
    "weights that the config names": (with_other_weights, OUTSIDE),
    "index upwards": (lambda m, _: edit(m / INDEX, SHARD, f"../out/model/{SHARD}"), "this folder"),
    "absolute index": (lambda m, s: edit(m / INDEX, SHARD, f"{s.outside}/{SHARD}"), "this folder"),
    "token": (lambda m, s: link(m / "config.json", s.root / "keys/token"), OWN),
    "token's hard link": (lambda m, s: os.link(s.root / "keys/token", m / "vocab.txt"), OWN),
}


@pytest.mark.parametrize("way", IN_A_MODEL)
def test_a_file_that_a_model_names_is_refused_as_it_is_opened(site, at, way):
    spoil, words = IN_A_MODEL[way]
    spoil(at / "model", site)
    is_refused(site, words, "quantize", at / "model", at / "new", *FLAGS)
    assert not (at / "new").exists()


def test_a_link_that_no_loader_needs_is_left_out_as_in_a_local_job(site, at):
    link(at / "model/notes.txt", site.outside / "secret.txt")
    said = site.host.run("quantize", at / "model", at / "new", *FLAGS, site.token).stderr
    assert "notes.txt is not copied" in said and "notes.txt" not in read_files(at / "new")


@pytest.mark.parametrize("target", ["out", "ro"])
def test_a_link_in_a_workspace_leads_no_write_astray(site, at, target):
    command = "quantize", at / "model", at / "new", *FLAGS
    quantctl(*command, "--shard=0/2")
    (workspace,) = at.glob(".quantd-*")
    shutil.rmtree(workspace / "output")
    link(workspace / "output", at / target)
    is_refused(site, "holds a link", *command)


def test_a_path_is_checked_again_when_the_job_runs(held, tmp_path):
    first, outside = held.hold(), small_model(tmp_path / "outside")
    reads = held.submit("quantize", held.root / "later", held.root / "out", *FLAGS)
    writes = held.submit("quantize", held.model, held.root / "later/out", *FLAGS)
    link(held.root / "later", outside)
    held.jobs("cancel", first)
    for id in (reads, writes):
        assert OUTSIDE in held.jobs("wait", id, code=2).stderr


def test_the_kernel_refuses_any_write_outside_and_no_credential_is_passed_on(
    tmp_path, llama, monkeypatch
):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "swordfish-of-aws")
    monkeypatch.setenv("ftp_proxy", "http://user:swordfish-of-a-proxy@127.0.0.1:1")
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "hub-token"))
    (tmp_path / "hub-token").write_text("swordfish-of-the-hub\n")
    python = f'touch {tmp_path}/new {llama}/new {tmp_path}/root/new; rm "$HF_TOKEN_PATH"\n'
    python += 'all="$AWS_SECRET_ACCESS_KEY $ftp_proxy $(cat "$HF_TOKEN_PATH")"; echo $all >&2\n'
    python += r'echo "{\"warning\": \"$all\"}"; echo "{\"failure\": \"$all\"}"'
    with HeldHost(tmp_path, llama, python=python) as host:
        said = host.run(*host.holding(), code=1).stderr
        stored = "".join(path.read_text() for path in host.state.rglob("*.json"))
    assert (host.root / "new").exists() and (tmp_path / "hub-token").exists()
    assert not (tmp_path / "new").exists() and not (llama / "new").exists()
    assert said.count("[hidden]") == 9 and "swordfish" not in said + stored + host.log.read_text()


def records(at, *parts):
    content = [{"type": "text", "text": "1 2 3"}, *parts]
    (at / "data.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": content}]}))
    return at / "data.jsonl"


def folder_of(at, name, target):
    (at / "data").mkdir()
    link(at / "data" / name, target)
    return at / "data"


def described(at, file):
    (at / "data").mkdir()
    card = f"---\nconfigs:\n- config_name: default\n  data_files: {file}\n---\n"
    (at / "data/README.md").write_text(card)
    return at / "data"


IN_THE_DATA = {
    "link": (lambda at, s: folder_of(at, "train.txt", s.outside / "secret.txt"), OUTSIDE),
    "library": (lambda at, _: folder_of(at, "train.txt", os.__file__), OUTSIDE),
    "folder of keys": (lambda _, s: s.root / "keys", OWN),
    "card": (lambda at, s: described(at, s.outside / "secret.txt"), "secret.txt"),
    "card's address": (lambda at, s: described(at, f"{s.address}/a.txt"), "/data: "),
    "image": (lambda at, _: records(at, {"type": "image", "path": "out/photo.png"}), OUTSIDE),
    "image's address": (lambda at, s: records(at, {"image_url": {"url": s.address}}), NO_FETCH),
    "video": (lambda at, s: records(at, {"type": "video", "url": s.address}), NO_FETCH),
}


@pytest.fixture(scope="module")
def sighted(site):
    return save_llava(site.root / "sighted")


@pytest.mark.parametrize("way", IN_THE_DATA)
def test_what_data_names_is_refused(site, at, sighted, way):
    make, words = IN_THE_DATA[way]
    is_refused(site, words, "calibrate", sighted, at / "s.safetensors", "--text", make(at, site))


def test_data_within_the_root_is_read_with_its_images(site, at, sighted):
    shutil.copy(site.outside / "photo.png", at)
    text = records(at, {"type": "image", "path": "photo.png"})
    site.host.run("calibrate", sighted, at / "s.safetensors", "--text", text, site.token)


def test_a_file_that_a_tokenizer_names_is_refused(site, at, llama):
    model = shutil.copytree(llama, at / "llama")
    (model / "tokenizer.json").unlink()
    named = {"tokenizer_class": "BertTokenizer", "vocab": str(site.outside / "secret.txt")}
    (model / "tokenizer_config.json").write_text(json.dumps(named))
    (model / "vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\n1\n2\n")
    (at / "text.txt").write_text("1 2 1 2")
    command = "calibrate", model, at / "s.safetensors", "--text", at / "text.txt"
    is_refused(site, "Permission denied", *command)


def test_the_worker_cannot_open_or_run_what_is_out_of_reach_by_any_means(site, at):
    (at / "code.py").write_text("print('ran')")
    (site.top / "tmp/work").mkdir(parents=True)
    reach = {"places": [str(site.root)], "secrets": [f"{site.root}/keys/token"], "hub_cache": ""}
    paths = [f"{at}/out/secret.txt", *reach["secrets"], "/etc/passwd", f"/proc/{os.getpid()}/maps"]
    script = f"""
import ctypes, os, runpy, socket
from quantd._model import confinement, request
with confinement.confining(request.Request("", {{}}, "{site.top}/tmp/work", reach={reach})):
    pass
native = ctypes.CDLL(None).open
assert native(b"{at}/code.py", os.O_RDONLY) > 0 and native(b"{at}/code.py", os.O_WRONLY) < 0
for path in {paths}:
    assert native(path.encode(), os.O_RDONLY) < 0, path
assert not open("/proc/self/environ").read().strip("\\0") and "AWS_KEY" not in os.environ
server = {site.listener.getsockname()}
for act in (lambda: runpy.run_path("{at}/code.py"), lambda: socket.create_connection(server)):
    try:
        act()
    except ValueError as error:
        print(error)
"""
    environment = os.environ | {"AWS_KEY": SECRET}
    said = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert ["never runs" in said, NO_FETCH in said, "ran" in said.split()] == [True, True, False]


def test_the_hub_gives_models_and_data_and_no_way_into_its_cache(tmp_path, llama):
    repository = shutil.copytree(llama, tmp_path / "repository")
    (repository / "train.jsonl").write_text('{"text": "1 2 3 4 5"}\n')
    card = "---\nconfigs:\n- config_name: default\n  data_files: train.jsonl\n---\n"
    (repository / "README.md").write_text(card)
    with Hub(tmp_path / "home", {"main": repository}) as hub:
        hub.token = HUB_TOKEN
        (tmp_path / "home").mkdir()
        (tmp_path / "home/token").write_text(HUB_TOKEN)
        environment = hub.settings | {"PATH": os.path.dirname(sys.executable)}
        with Host(
            tmp_path, "--allow-hub", env=environment | {"QUANTD_PYTHON": sys.executable}
        ) as host:
            host.run("calibrate", ID, host.root / "s.safetensors", "--text", ID)
            (snapshot,) = tmp_path.glob("home/hub/models--*/snapshots/*")
            out = host.root / "out"
            assert OUTSIDE in host.run("quantize", snapshot, out, *FLAGS, code=2).stderr
            upwards = host.run("quantize", ID, out, *FLAGS, "--revision=../../../token", code=2)
            assert "--revision takes" in upwards.stderr
            link(snapshot / "tokenizer.json", shutil.copy(llama / "tokenizer.json", tmp_path))
            assert OUTSIDE in host.run("quantize", ID, out, *FLAGS, code=2).stderr
