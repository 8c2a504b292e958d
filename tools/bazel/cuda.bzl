"""Compiles CUDA sources with the SDK's nvcc."""

load("@sdk//:paths.bzl", "PREFIX")

# The first also leaves PTX, which the driver compiles for a GPU that is not listed.
_TARGETS = "80,89,90a,100f,120f"

def _nvcc_impl(ctx):
    targets = ctx.var.get("cuda_targets", "all").replace("all", _TARGETS).split(",")
    args = ctx.actions.args()
    args.add("-ccbin", PREFIX + "/bin/x86_64-conda-linux-gnu-g++")
    args.add_all(["-std=c++20", "-O3", "-DNDEBUG", "-I.", "-Xcompiler=-fPIC"])

    # Source lines, for profilers. They double the size of the device code.
    if ctx.var.get("cuda_lines"):
        args.add("-lineinfo")
    args.add_all(["--fmad=false", "--expt-relaxed-constexpr", "--compress-mode=size"])
    args.add_all(["-gencode=arch=compute_{0},code=sm_{0}".format(target) for target in targets])
    args.add("-gencode=arch=compute_{0},code=compute_{0}".format(targets[0]))
    headers = [dep[CcInfo].compilation_context.headers for dep in ctx.attr.deps]
    objects = []
    for source in ctx.files.srcs:
        objects.append(ctx.actions.declare_file(source.basename + ".pic.o"))
        ctx.actions.run(
            executable = PREFIX + "/bin/nvcc",
            arguments = [args, "-c", source.path, "-o", objects[-1].path],
            inputs = depset([source] + ctx.files.hdrs, transitive = headers),
            outputs = [objects[-1]],
            env = {"PATH": PREFIX + "/bin:/usr/bin:/bin"},
            mnemonic = "CudaCompile",
            progress_message = "Compiling %{input}",
        )
    return DefaultInfo(files = depset(objects))

_nvcc = rule(_nvcc_impl, attrs = {
    "deps": attr.label_list(providers = [CcInfo]),
    "hdrs": attr.label_list(allow_files = True),
    "srcs": attr.label_list(allow_files = [".cu"]),
})

def cuda_library(name, srcs, device_hdrs, deps, **kwargs):
    """A cc_library of CUDA sources. Keep Abseil out of `deps`: it makes nvcc four times slower."""

    # A build of everything leaves it out, unless something needs it.
    kwargs["tags"] = ["manual"]
    _nvcc(name = name + "_objects", srcs = srcs, hdrs = device_hdrs, deps = deps, **kwargs)
    native.cc_library(name = name, srcs = [name + "_objects"], deps = deps, linkstatic = True, **kwargs)
