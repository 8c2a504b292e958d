"""Compiles the wire contract into the package. quantd.proto here is a link to the one in proto/."""

from pathlib import Path

from grpc_tools import protoc
from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithContract(build_py):  # type: ignore[misc]
    def run(self) -> None:
        super().run()
        target = Path("src" if self.editable_mode else self.build_lib, "quantd", "contract.binpb")
        if protoc.main(
            ["protoc", "--proto_path=.", f"--descriptor_set_out={target}", "quantd.proto"]
        ):
            raise RuntimeError("protoc could not compile quantd.proto")


setup(cmdclass={"build_py": BuildWithContract})
