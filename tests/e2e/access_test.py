"""TLS, client certificates and tokens, with both clients."""

import os
import subprocess

import grpc
import numpy as np
import pytest

import quantd
from tests.support.certificates import certify
from tests.support.models import weight, write_model
from tests.support.programs import QUANTD, Daemon, quantctl, quantctl_json, refusal, wait_for

TOKEN = "first-4b1d9c"


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, authority in [("ca", None), ("other", None), ("server", "ca"), ("client", "ca")]:
        certify(tmp_path, name, authority)
    certify(tmp_path, "stranger", "other")
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    (tmp_path / "windows-token").write_bytes(f"\ufeff{TOKEN}\r\n".encode())
    (tmp_path / "wrong").write_text(TOKEN[:-1])
    return tmp_path


def admits(daemon, **settings):
    """Whether a cast goes through. The two clients must agree."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    try:
        with quantd.Client(daemon.tcp, **settings) as client:
            (q,) = client.quantize([np.full((2, 32), 3, "float32")], "mxfp8")
            assert client.dequantize([q])[0].tolist() == [[3] * 32] * 2
            assert len(list(client.benchmark(["mxfp8"], [(64, 4096)], samples=1))) == 1
    except quantd.Error as error:
        denied = isinstance(error, quantd.InvalidArgumentError)
        assert daemon.tcp in refusal("info", "--server", daemon.tcp, *flags, code=1 + denied)
        return False
    quantctl("info", "--server", daemon.tcp, *flags)
    return True


SERVER = ["--tls-cert=server.crt", "--tls-key=server.key"]


def test_client_certificates(files):
    mine = {"tls_ca": "ca.crt", "tls_cert": "client.crt", "tls_key": "client.key"}
    with Daemon(*SERVER, "--tls-client-ca=ca.crt", "--health-listen=127.0.0.1:0") as daemon:
        assert admits(daemon, **mine)
        assert admits(daemon, **mine, tls_server_name="quantd.test")
        assert not admits(daemon, **mine, tls_server_name="elsewhere.test")
        assert not admits(daemon, **mine | {"tls_ca": "other.crt"})
        assert not admits(daemon, tls_ca="ca.crt", tls_cert="stranger.crt", tls_key="stranger.key")
        assert not admits(daemon, tls_ca="ca.crt")
        assert not admits(daemon)
        quantctl("info", "--server", daemon.unix)
        with grpc.insecure_channel(daemon.ready.split("health=")[1].strip()) as probe:
            assert probe.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"
            with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
                probe.unary_unary("/quantd.v1.QuantService/GetInfo")(b"")


@pytest.mark.parametrize("tls", [True, False])
def test_tokens(files, tls):
    trust = {"tls_ca": "ca.crt"} if tls else {}
    with Daemon(*SERVER * tls, "--token-file=token", log=files / "log") as daemon:
        assert admits(daemon, **trust, token_file="windows-token")
        assert not admits(daemon, **trust, token_file="wrong")
        assert not admits(daemon, **trust)
        source = write_model(files / "in", {"a.weight": weight(64, 64)})
        flags = ["--server", daemon.tcp, "--token-file=token", *["--tls-ca=ca.crt"] * tls]
        quantctl("quantize", source, "out", "--format=nvfp4", *flags)
        quantctl("bench", "--kernels=nvfp4", "--M=8", "--K=64", *flags)
    log = (files / "log").read_text()
    assert "UNAUTHENTICATED" in log and TOKEN[:-1] not in log


def answers(daemon, **settings):
    try:
        quantd.Client(daemon.tcp, **settings).close()
    except quantd.Error:
        return False
    return True


def test_certificates_and_tokens_are_reloaded(files):
    with (
        Daemon(*SERVER, "--token-file=token") as daemon,
        quantd.Client(daemon.tcp, tls_ca="ca.crt", token_file="windows-token") as connected,
    ):
        for end in ("key", "crt"):
            os.replace(f"stranger.{end}", f"server.{end}")
        (files / "token").write_text("spare\nsecond\n")
        (files / "new").write_text("second")
        wait_for(lambda: answers(daemon, tls_ca="other.crt", token_file="new"))
        with pytest.raises(quantd.Error, match="does not know the token"):
            connected.info()
        os.replace("new", "windows-token")
        connected.info()


def test_a_comment_is_no_token_and_a_bad_file_leaves_the_tokens_in_force(files):
    (files / "token").write_text(f"#prod\n{TOKEN} # team a\n")
    with Daemon("--token-file=token", log=files / "log") as daemon:
        with grpc.insecure_channel(daemon.tcp) as channel:
            get_info = channel.unary_unary("/quantd.v1.QuantService/GetInfo")
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                get_info(b"", metadata=[("authorization", "Bearer #prod")])
        assert admits(daemon, token_file="token")
        (files / "token").write_text(f"{TOKEN}\n# team b\n{TOKEN[:-1]}\n")
        wait_for(lambda: answers(daemon, token_file="wrong"))
        with quantd.Client(daemon.tcp, token_file="token") as connected:
            (files / "token").write_text(f"{TOKEN}\nteam c\n")
            log = files / "log"
            wait_for(lambda: answers(daemon, token_file="wrong") and "line 2" in log.read_text())
            assert admits(daemon, token_file="wrong")
            with pytest.warns(UserWarning, match="line 2"):
                connected.info()
    assert "team c" not in (files / "log").read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tls-cert=server.crt"], "both --tls-cert and --tls-key"),
        (["--tls-client-ca=ca.crt"], "both --tls-cert and --tls-key"),
        (["--tls-cert=token", "--tls-key=server.key"], "token is not a PEM file"),
        (["--tls-cert=server.crt", "--tls-key=client.key"], "cannot be used"),
        (["--token-file=/dev/null"], "not a regular file"),
        (["--token-file", ""], "--token-file"),
        (["--token-file=ca.crt"], "no spaces"),
    ],
)
def test_a_guard_that_cannot_work_stops_the_start(files, flags, cause):
    command = [QUANTD, "--listen=127.0.0.1:0", "--metrics-listen=off", "--devices=cpu", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=20)
    assert result.returncode == 2 and cause in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "over_tcp"), [([], False), (["--insecure"], True), (["--token-file=token"], True)]
)
def test_files_need_a_socket_or_a_caller_who_is_known(files, flags, over_tcp):
    source = write_model(files / "in", {"a.weight": weight(64, 64)})
    with Daemon("--data-root", files, *flags) as daemon:
        for name, address, shared in (("tcp", daemon.tcp, over_tcp), ("unix", daemon.unix, True)):
            token = [flag for flag in flags if "token" in flag and name == "tcp"]
            job = "quantize", source, name, "--format=mxfp8", "--server", address, *token
            report = quantctl_json(*job)
            assert report["shared_input"] == report["shared_output"] == shared
