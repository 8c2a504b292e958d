"""The contract, through protoc's plugin for Go."""

from tests.deploy.servers import debian, debian_environment, run
from tests.support.programs import ROOT


def test_protoc_writes_one_go_package(tmp_path):
    protos = sorted(ROOT.glob("proto/quantd/v1/*.proto"))
    command = [debian("usr/bin/protoc"), f"-I{ROOT}/proto", f"--go_out={tmp_path}", *protos]
    run(*command, env=debian_environment())
    for proto in protos:
        assert "\npackage quantdv1\n" in (tmp_path / f"quantd/v1/{proto.stem}.pb.go").read_text()
