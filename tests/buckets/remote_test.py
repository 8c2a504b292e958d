"""Remote jobs on buckets, with credentials that only the daemon has."""

import threading

from tests.buckets.conftest import FLAGS
from tests.support.gateway import Gateway
from tests.support.jobs import Host


def host_for(folder, bucket, **settings):
    allowed = [f"--allow-bucket={bucket.address(prefix)}" for prefix in ("in:ro", "remote")]
    return Host(folder, *allowed, env=bucket.environment(**settings))


def job(bucket, name):
    return "quantize", bucket.address("in"), bucket.address(f"remote/{name}"), *FLAGS[:2]


def test_a_job_runs_from_bucket_to_bucket(bucket, expected, tmp_path):
    with host_for(tmp_path, bucket) as host:
        host.run(*job(bucket, "plain"), env={})
        host.run("verify", bucket.address("remote/plain"), "--against", bucket.address("in"))
        assert host.leftovers() == []
    assert bucket.files("remote/plain") == expected


def held_at(bucket, is_the_one):
    """A gateway that holds up the first such request, with events for its coming and going."""
    come, go = threading.Event(), threading.Event()

    def fate(request):
        if is_the_one(request) and not come.is_set():
            come.set()
            go.wait(120)

    return Gateway(bucket.port, fate), come, go


def test_a_job_that_is_killed_once_it_has_published_is_done(bucket, expected, tmp_path):
    gateway, come, go = held_at(bucket, lambda request: request.method == "DELETE")
    with gateway, host_for(tmp_path, bucket, AWS_ENDPOINT_URL=gateway.url) as host:
        id = host.submit(*job(bucket, "killed"))
        assert come.wait(60) and "config.json" in bucket.names("remote/killed")
        host.restart(kill=True)
        go.set()
        assert "Wrote" in host.jobs("wait", id).stdout
    assert bucket.files("remote/killed") == expected


def test_a_cancelled_job_leaves_no_object_and_no_upload(bucket, tmp_path):
    gateway, come, go = held_at(bucket, lambda one: "00003-of" in one.path and one.method == "PUT")
    with gateway, host_for(tmp_path, bucket, AWS_ENDPOINT_URL=gateway.url) as host:
        id = host.submit(*job(bucket, "cancelled"))
        assert come.wait(60) and any(key.startswith("remote/") for key in bucket.uploads())
        host.jobs("cancel", id)
        go.set()
    assert bucket.names("remote/cancelled") == set()
    assert not any(key.startswith("remote/") for key in bucket.uploads())
