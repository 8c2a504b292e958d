"""Jobs from and to a real S3 server."""

import collections
import json
import shutil
import subprocess
import threading

import pytest

from tests.buckets.conftest import FLAGS, job, run
from tests.support import chaos
from tests.support.gateway import Gateway, Refusal
from tests.support.models import read_files
from tests.support.programs import QUANTCTL, program, quantctl, wait_for
from tests.support.tiny import save_model


def test_the_suite_of_every_output_passes(bucket):
    command = [program("tests/outputs/outputs_test"), "--gtest_filter=*/bucket"]
    environment = bucket.environment(QUANTD_TEST_BUCKET="models", XML_OUTPUT_FILE="")
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 and result.stdout.count("[       OK ]") >= 14, result.stdout


def test_no_fault_changes_the_output_or_loses_a_finished_file(bucket, tmp_path):
    chaos.prepare(tmp_path, bucket)
    befell = [chaos.trial(tmp_path, seed, bucket=bucket) for seed in (0, 1)]
    assert [set(one) & set(chaos.FAULTS) for one in befell] == [{"drained"}, {"killed"}]


def test_a_job_reads_by_ranges_and_writes_its_config_last(bucket, expected):
    with Gateway(bucket.port) as gateway:
        run(bucket, job(bucket, "plain/"), gateway)
    assert bucket.files("plain") == expected
    reads = [r for r in gateway.requests if r.method == "GET" and r.path.endswith(".safetensors")]
    assert reads and all(read.headers["Range"] for read in reads)
    written = [one.path for one in gateway.requests if one.method in ("PUT", "POST")]
    assert any("partNumber=2" in path for path in written)
    last = [path.rpartition("/")[2] for path in written[-2:]]
    assert last == ["model.safetensors.index.json", "config.json"]
    verify = ["verify", bucket.address("plain"), "--against", bucket.address("in"), "--json"]
    assert len(json.loads(run(bucket, verify).stdout)["tensors"]) == 10


def test_either_end_may_be_local(bucket, folder, expected, tmp_path):
    run(bucket, ["quantize", bucket.address("in"), tmp_path / "out", *FLAGS])
    run(bucket, ["quantize", folder / "in", bucket.address("up"), *FLAGS])
    assert read_files(tmp_path / "out") == bucket.files("up") == expected


def test_parts_need_no_shared_file_system(bucket, expected):
    run(bucket, job(bucket, "parts", "--shard=2/3"))
    assert {name.partition("/")[0] for name in bucket.names("parts")} == {".quantd"}
    commands = [[QUANTCTL, *job(bucket, "parts", f"--shard={part}/3")] for part in (0, 1)]
    parts = [subprocess.Popen(command, env=bucket.environment()) for command in commands]
    assert [part.wait(300) for part in parts] == [0, 0]
    assert "is complete" in run(bucket, job(bucket, "parts", "--shard=2/3")).stdout
    assert bucket.files("parts") == expected


def test_an_output_inside_its_source_is_no_part_of_that(bucket, folder, expected):
    bucket.upload(folder / "in", "nest")
    for flags in (["--shard=0/2"], ["--shard=1/2"], ["--shard=0/2"], ["--overwrite"]):
        run(bucket, job(bucket, "nest/fp4", *flags, source="nest"))
    assert bucket.files("nest/fp4") == expected


def test_a_slow_upload_cannot_land_in_another_jobs_output(bucket, expected):
    held, release = threading.Event(), threading.Event()

    def hold(request):
        if "partNumber" in request.path:
            held.set()
            release.wait(120)

    with Gateway(bucket.port, hold) as gateway:
        first = [QUANTCTL, *job(bucket, "raced", "--skip=layers.0")]
        with subprocess.Popen(first, env=bucket.environment(AWS_ENDPOINT_URL=gateway.url)) as slow:
            try:
                assert held.wait(120)
                assert "other options" in run(bucket, job(bucket, "raced"), code=2).stderr
                run(bucket, job(bucket, "raced", "--overwrite"))
            finally:
                release.set()
    assert slow.returncode == 1 and bucket.files("raced") == expected


def test_a_killed_job_resumes(bucket, expected):
    release = threading.Event()

    def hold_one_file(request):
        if request.method == "PUT" and "/killed/model-00004" in request.path:
            release.wait(120)
            return Refusal(503)

    with Gateway(bucket.port, hold_one_file) as gateway:
        environment = bucket.environment(AWS_ENDPOINT_URL=gateway.url)
        with subprocess.Popen([QUANTCTL, *job(bucket, "killed")], env=environment) as process:
            wait_for(lambda: sum(".quantd/model" in name for name in bucket.names("killed")) >= 5)
            process.kill()
        release.set()
    assert {name.partition("/")[0] for name in bucket.names("killed")} == {".quantd"}
    other = run(bucket, job(bucket, "killed", "--skip=layers.0"), code=2)
    assert "other options" in other.stderr
    assert json.loads(run(bucket, job(bucket, "killed", "--json")).stdout)["resumed_files"] >= 5
    assert bucket.files("killed") == expected


@pytest.mark.usefixtures("installed")
def test_a_job_calibrates_once_and_only_for_a_prefix_that_it_may_have(bucket, tmp_path):
    bucket.upload(save_model(tmp_path / "llama"), "llama")
    command = job(bucket, "calibrated", "--calibrate", "--tokens=64", "--json", source="llama")

    def refuse_the_second_file(request):
        if "/calibrated/model-00002" in request.path:
            wait_for(lambda: any(".quantd/model" in name for name in bucket.names("calibrated")))
            return Refusal(403, "AccessDenied")

    with Gateway(bucket.port, refuse_the_second_file) as gateway:
        run(bucket, command, gateway, code=2)
    assert ".quantd/statistics.safetensors" in bucket.names("calibrated")
    other = [word.replace("=64", "=32") for word in command]
    assert "other options" in run(bucket, other, code=2, QUANTD_PYTHON="false").stderr
    report = json.loads(run(bucket, command, QUANTD_PYTHON="false").stdout)
    assert report["calibration"]["resumed"] and report["resumed_files"] > 0
    assert not any(name.startswith(".quantd") for name in bucket.names("calibrated"))
    assert "--overwrite" in run(bucket, other, code=2, QUANTD_PYTHON="false").stderr
    quantctl("quantize", tmp_path / "llama", tmp_path / "out", *command[3:])
    assert bucket.files("calibrated") == read_files(tmp_path / "out")


@pytest.mark.parametrize("fault", ["cut", Refusal(503, "SlowDown"), Refusal(500, "ItsOwnWord")])
def test_every_kind_of_request_is_tried_again(bucket, expected, fault):
    seen = collections.Counter()

    def fail_the_first(request):
        seen[request.method, request.path] += 1
        return fault if seen[request.method, request.path] == 1 else None

    with Gateway(bucket.port, fail_the_first) as gateway:
        run(bucket, job(bucket, f"retried-{fault[0]}"), gateway)
    assert bucket.files(f"retried-{fault[0]}") == expected


def test_a_source_that_changes_is_named_and_nothing_is_published(bucket, folder, tmp_path):
    name = "model-00001-of-00002.safetensors"
    bucket.upload(folder / "in", "moving")
    (tmp_path / name).write_bytes((folder / "in" / name).read_bytes()[:-2] + bytes(2))

    def change(request):
        if request.method == "PUT" and request.path.endswith("job.json"):
            bucket.upload(tmp_path / name, f"moving/{name}")

    with Gateway(bucket.port, change) as gateway:
        result = run(bucket, job(bucket, "mixed-up", source="moving"), gateway, code=1)
    assert f"{bucket.address('moving')}/{name} changed" in result.stderr
    assert not bucket.names("mixed-up")


def test_a_prefix_that_holds_something_else_is_left_alone(bucket, expected, tmp_path):
    run(bucket, [*job(bucket, "twice")[:3], "--format=mxfp8"])
    assert "--overwrite" in run(bucket, job(bucket, "twice"), code=2).stderr
    run(bucket, job(bucket, "twice", "--overwrite"))
    assert bucket.files("twice") == expected
    (tmp_path / "thesis.txt").write_text("mine")
    bucket.upload(tmp_path, "twice")
    assert "thesis.txt" in run(bucket, job(bucket, "twice", "--overwrite"), code=2).stderr
    assert bucket.files("twice") == expected | {"thesis.txt": b"mine"}
    assert "replace the source" in run(bucket, job(bucket, "in", "--overwrite"), code=2).stderr


def test_a_listing_is_read_past_its_first_page(bucket, folder, expected, tmp_path):
    source = shutil.copytree(folder / "in", tmp_path / "in")
    for number in range(1010):
        (source / f"a{number}.txt").write_text("a")
    bucket.upload(source, "long")
    run(bucket, ["quantize", bucket.address("long"), tmp_path / "out", *FLAGS])
    files = read_files(tmp_path / "out")
    assert len(files) == len(expected) + 1010 and expected.items() <= files.items()


@pytest.mark.parametrize(
    ("source", "settings", "words"),
    [
        ("s3://models/in", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "check the credentials"),
        ("s3://models/in", {"AWS_ACCESS_KEY_ID": "nobody"}, "check the credentials"),
        ("s3://models/i", {}, "no such object or prefix"),
        ("s3://absent/in", {}, "s3://absent/in"),
        ("s3://", {}, "s3://BUCKET/PREFIX"),
        ("s3://./models/in", {}, "s3://BUCKET/PREFIX"),
        ("s3://models/../models/in", {}, "leads out of its bucket"),
        ("s3://models/a\\in", {}, "a backslash"),
        ("s3:/models/in", {}, "has lost a slash"),
    ],
)
def test_wrong_input_is_named(bucket, tmp_path, source, settings, words):
    result = run(bucket, ["quantize", source, tmp_path / "out", *FLAGS], code=2, **settings)
    assert words in result.stderr and not list(tmp_path.iterdir())
