#!/usr/bin/env bash
# Runs $SCRIPT from Bazel's runfiles with the pinned interpreter.
PYTHONPATH=$PWD:$PWD/client/python/src exec ../python/python "$SCRIPT" "$@"
