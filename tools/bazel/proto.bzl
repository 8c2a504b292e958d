"""Generates C++ messages and gRPC stubs with the SDK's protoc."""

def cc_grpc_library(name, src, imports = [], deps = [], **kwargs):
    """The messages and services of one proto file.

    Args:
      name: the library's.
      src: the file, whose path in this package is also its import path.
      imports: the files of //proto that it imports.
      deps: their libraries.
      **kwargs: passed to the cc_library.
    """
    stem = src.removesuffix(".proto")
    sources = [stem + ".pb.cc", stem + ".grpc.pb.cc"]
    headers = [stem + ".pb.h", stem + ".grpc.pb.h"]
    native.genrule(
        name = name + "_sources",
        srcs = [src] + imports,
        outs = sources + headers,
        cmd = " ".join([
            "$(location @sdk//:bin/protoc)",
            "--plugin=protoc-gen-grpc=$(location @sdk//:bin/grpc_cpp_plugin)",
            "--proto_path=" + native.package_name(),
            "--proto_path=proto",
            "--cpp_out=$(RULEDIR) --grpc_out=$(RULEDIR) $(location %s)" % src,
        ]),
        tools = ["@sdk//:bin/grpc_cpp_plugin", "@sdk//:bin/protoc"],
    )
    native.cc_library(
        name = name,
        srcs = sources,
        hdrs = headers,
        includes = ["."],
        deps = ["@sdk//:grpc"] + deps,
        **kwargs
    )
