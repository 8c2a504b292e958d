# The BUILD file of @sdk. The SDK's headers are system headers of the toolchain: its prefix holds
# the hash of its lock, so a changed library changes every command line.

load("@bazel_tools//tools/cpp:unix_cc_toolchain_config.bzl", "cc_toolchain_config")
load(":paths.bzl", "ABSEIL_LIBRARIES", "PRECOMPILED", "PREFIX")

package(default_visibility = ["//visibility:public"])

exports_files(glob(["bin/*"]))

TOOL = PREFIX + "/bin/x86_64-conda-linux-gnu-"

cc_toolchain_config(
    name = "toolchain_config",
    abi_libc_version = "2.28",
    abi_version = "gcc",
    compile_flags = [
        "-isystem",
        PREFIX + "/include",
        "-Wall",
        "-Wextra",
        "-Wno-missing-field-initializers",
        "-fstack-protector-strong",
        # The formats are defined by their roundings, so no multiply and add may be fused.
        "-ffp-contract=off",
        # The prebuilt Abseil links only with this, in every mode. Use CHECK, not assert.
        "-DNDEBUG",
    ],
    compiler = "gcc",
    cpu = "k8",
    cxx_builtin_include_directories = [PREFIX],
    cxx_flags = [
        "-std=c++20",
        "-include" + PRECOMPILED,
    ],
    dbg_compile_flags = ["-g"],
    host_system_name = "local",
    link_flags = [
        "-L" + PREFIX + "/lib",
        "-Wl,-rpath," + PREFIX + "/lib",
        "-Wl,--as-needed,--gc-sections,-z,relro,-z,now",
        "-pthread",
    ],
    link_libs = [
        "-lstdc++",
        "-lm",
    ],
    opt_compile_flags = [
        "-O2",
        "-ffunction-sections",
    ],
    target_libc = "glibc",
    target_system_name = "local",
    tool_paths = {
        tool: TOOL + tool
        for tool in [
            "ar",
            "cpp",
            "gcc",
            "gcov",
            "ld",
            "nm",
            "objcopy",
            "objdump",
            "strip",
        ]
    } | {"llvm-cov": "/bin/false"},
    toolchain_identifier = "sdk",
)

filegroup(name = "toolchain_files")

cc_toolchain(
    name = "cc_toolchain",
    all_files = ":toolchain_files",
    compiler_files = ":toolchain_files",
    dwp_files = ":toolchain_files",
    linker_files = ":toolchain_files",
    objcopy_files = ":toolchain_files",
    strip_files = ":toolchain_files",
    toolchain_config = ":toolchain_config",
)

toolchain(
    name = "toolchain",
    toolchain = ":cc_toolchain",
    toolchain_type = "@bazel_tools//tools/cpp:toolchain_type",
)

cc_library(
    name = "abseil",
    linkopts = ABSEIL_LIBRARIES,
)

cc_library(
    name = "protobuf",
    linkopts = [
        "-lprotobuf",
        "-lutf8_validity",
    ],
    deps = [":abseil"],
)

cc_library(
    name = "grpc",
    linkopts = [
        "-lgrpc++",
        "-lgrpc",
        "-lgpr",
    ],
    deps = [":protobuf"],
)

cc_library(
    name = "grpc_reflection",
    linkopts = ["-lgrpc++_reflection"],
    deps = [":grpc"],
)

cc_library(
    name = "prometheus",
    linkopts = [
        "-lprometheus-cpp-pull",
        "-lprometheus-cpp-core",
    ],
)

# Only its headers are used: define HWY_HEADER_ONLY before them.
cc_library(name = "highway")

cc_library(
    name = "re2",
    linkopts = ["-lre2"],
    deps = [":abseil"],
)

cc_library(
    name = "xxhash",
    linkopts = ["-lxxhash"],
)

cc_library(
    name = "openssl",
    linkopts = [
        "-lssl",
        "-lcrypto",
    ],
)

cc_library(
    name = "s3",
    linkopts = [
        "-laws-cpp-sdk-s3",
        "-laws-cpp-sdk-core",
        "-laws-crt-cpp",
    ],
)

cc_library(
    name = "curl",
    linkopts = ["-lcurl"],
)

cc_library(
    name = "yaml",
    linkopts = ["-lyaml-cpp"],
)

cc_library(name = "json")

cc_library(name = "cli11")

cc_library(
    name = "gtest",
    testonly = True,
    linkopts = [
        "-lgmock",
        "-lgtest",
    ],
)

cc_library(
    name = "gtest_main",
    testonly = True,
    linkopts = ["-lgmock_main"],
    deps = [":gtest"],
)

# Static, so that the daemon starts on a host with no driver.
cc_library(
    name = "cudart",
    hdrs = glob([
        "cuda_include/*.h",
        "cuda_include/crt/*",
    ]),
    includes = ["cuda_include"],
    linkopts = [
        "-lcudart_static",
        "-ldl",
        "-lrt",
    ],
    visibility = [
        "@quantd//kernels/cuda:__pkg__",
        "@quantd//tests/performance:__pkg__",
    ],
)

# The library itself comes with the driver.
cc_library(
    name = "nvml",
    hdrs = ["nvml_include/nvml.h"],
    includes = ["nvml_include"],
    visibility = ["@quantd//kernels/cuda:__pkg__"],
)
