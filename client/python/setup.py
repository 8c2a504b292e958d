"""Compiles the wire contract into the package. The .proto files here are links into proto/."""

from pathlib import Path

from grpc_tools import protoc
from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithContract(build_py):  # type: ignore[misc]
    def run(self) -> None:
        super().run()
        target = Path("src" if self.editable_mode else self.build_lib, "quantd", "contract.binpb")
        flags = "--proto_path=.", f"--descriptor_set_out={target}"
        if protoc.main(["protoc", *flags, "job.proto", "quantd.proto"]):
            raise RuntimeError("protoc could not compile the contract")


setup(cmdclass={"build_py": BuildWithContract})
