workspace(name = "quantd")

load("//tools/bazel:repositories.bzl", "placeholder_repositories", "python_environment", "sdk")

placeholder_repositories()

sdk(name = "sdk")

python_environment(name = "python")

register_toolchains("@sdk//:toolchain")
