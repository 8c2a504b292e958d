"""Answers that other stores' documentation gives, from a stand-in before a real S3 server."""

import base64
import collections
import hashlib
import os
import shutil

import pytest

from tests.buckets.conftest import job, run
from tests.support.certificates import certify
from tests.support.gateway import Gateway, Refusal, Spaces
from tests.support.programs import quantctl


def test_a_store_that_takes_no_chunks_and_no_checksum_but_md5(bucket, expected):
    def strict(request):
        names = [name.lower() for name in request.headers]
        if "transfer-encoding" in names or "aws-chunked" in str(request.headers):
            return Refusal(411, "MissingContentLength")
        if any(
            name.startswith(("x-amz-checksum", "x-amz-trailer", "x-amz-sdk-c")) for name in names
        ):
            return Refusal(400, "InvalidArgument")
        digest = base64.b64encode(hashlib.md5(request.body).digest()).decode()
        if request.method == "PUT" and request.headers["Content-MD5"] != digest:
            return Refusal(400, "InvalidDigest")

    with Gateway(bucket.port, strict) as gateway:
        run(bucket, job(bucket, "strict"), gateway)
    assert bucket.files("strict") == expected


def test_a_store_that_takes_long_to_join_parts_is_waited_for(bucket, expected):
    def joins(request):
        return (
            request.method == "POST" and "uploadId" in request.path and "00001-of" in request.path
        )

    with Gateway(bucket.port, lambda request: Spaces(45) if joins(request) else None) as gateway:
        run(bucket, job(bucket, "slow"), gateway)
    assert sum(map(joins, gateway.requests)) == 1 and bucket.files("slow") == expected


@pytest.mark.parametrize(
    "refusal", [Refusal(409, "ConditionalRequestConflict"), Refusal(400, "BadDigest")]
)
def test_a_put_that_meets_another_or_is_spoiled_is_tried_again(bucket, expected, refusal):
    seen = collections.Counter()

    def refuse_twice(request):
        seen[request.method, request.path] += 1
        return refusal if request.method == "PUT" and seen["PUT", request.path] <= 2 else None

    with Gateway(bucket.port, refuse_twice) as gateway:
        run(bucket, job(bucket, refusal.code), gateway)
    assert bucket.files(refusal.code) == expected


@pytest.mark.parametrize(
    ("status", "code"), [(301, "PermanentRedirect"), (400, "AuthorizationHeaderMalformed")]
)
def test_each_bucket_is_reached_in_its_own_region(bucket, folder, expected, status, code):
    regions = {"models": "eu-west-1", "elsewhere": "ap-south-1"}
    bucket.rclone("copy", folder / "in", ":s3:elsewhere/in")

    def redirect(request):
        region = regions[request.path.split("?")[0].split("/")[1]]
        if f"/{region}/s3/" not in request.headers["Authorization"]:
            return Refusal(status, code, (("x-amz-bucket-region", region),))

    command = job(bucket, code)
    command[1] = "s3://elsewhere/in"
    with Gateway(bucket.port, redirect) as gateway:
        run(bucket, command, gateway)
    assert bucket.files(code) == expected


@pytest.mark.parametrize("when", ["list-type", "partNumber", "config.json"])
@pytest.mark.parametrize("code", ["ExpiredToken", "InvalidToken"])
def test_a_token_that_has_expired_is_the_users_to_mend(bucket, expected, code, when):
    def expire(request):
        return (
            Refusal(400, code)
            if when in request.path and f"/{code}" in request.path.replace("=", "/")
            else None
        )

    with Gateway(bucket.port, expire) as gateway:
        errors = run(bucket, job(bucket, code + when), gateway, code=2).stderr
    assert "check the credentials" in errors
    run(bucket, job(bucket, code + when))
    assert bucket.files(code + when) == expected


@pytest.mark.parametrize("profile", ["default", "work"])
@pytest.mark.parametrize(
    "setting", ["endpoint_url = {}", "services = s\n[services s]\ns3 =\n  endpoint_url = {}"]
)
def test_the_profile_gives_the_endpoint_and_its_certificate(bucket, tmp_path, profile, setting):
    certify(tmp_path, "ca")
    certify(tmp_path, "server", "ca")
    environment = bucket.environment(AWS_CONFIG_FILE=tmp_path / "config", AWS_MAX_ATTEMPTS="1")
    del environment["AWS_ENDPOINT_URL"]
    environment |= {"AWS_PROFILE": profile} if profile != "default" else {}
    section = "[default]" if profile == "default" else f"[profile {profile}]"
    with Gateway(
        bucket.port, certificate=(tmp_path / "server.crt", tmp_path / "server.key")
    ) as tls:
        # If the profile were passed over, the request would end here too, and not at Amazon.
        environment |= {"https_proxy": "http://127.0.0.1:1", "no_proxy": "127.0.0.1"}
        for trust, code in ((f"ca_bundle = {tmp_path}/ca.crt", 0), ("", 1)):
            endpoint = setting.format(tls.url)
            (tmp_path / "config").write_text(f"{section}\n{trust}\n{endpoint}\n")
            result = quantctl(*job(bucket, "planned", "--dry-run"), code=code, env=environment)
    assert "certificate" in result.stderr.lower() and tls.requests


@pytest.mark.parametrize("name", ["Busy", "SlowDown"], ids=["a store's own error", "Amazon's"])
@pytest.mark.parametrize("mode", ["", "legacy", "standard"])
def test_the_number_of_tries_is_the_users_to_set(bucket, name, mode):
    with Gateway(bucket.port, lambda _: Refusal(503, name)) as gateway:
        environment = bucket.environment(AWS_ENDPOINT_URL=gateway.url, AWS_MAX_ATTEMPTS="2")
        quantctl(*job(bucket, "busy"), code=1, env=environment | {"AWS_RETRY_MODE": mode})
    assert len(gateway.requests) == 2


@pytest.mark.parametrize("name", [b"1_Pooling\\config.json", b"caf\xe9.txt"])
def test_a_name_that_stores_read_differently_is_refused_first(bucket, folder, tmp_path, name):
    source = shutil.copytree(folder / "in", tmp_path / "in")
    (source / os.fsdecode(name)).write_text("{}")
    command = job(bucket, "names", "--overwrite")
    command[1] = source
    with Gateway(bucket.port) as gateway:
        assert "stores read differently" in run(bucket, command, gateway, code=2).stderr
    assert not gateway.requests
