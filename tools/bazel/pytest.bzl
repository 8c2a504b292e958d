"""Runs Python tests with the pinned interpreter."""

def pytest(name, srcs, data = [], **kwargs):
    """A test of `srcs`, which get the fixtures of //tests:conftest.py."""
    native.sh_test(
        name = name,
        srcs = ["//tools/bazel:pytest.sh"],
        args = ["$(rootpath %s)" % src for src in srcs],
        data = srcs + data + ["//tests:fixtures", "@python"],
        **kwargs
    )
