apiVersion: v2
name: quantd
description: The quantization daemon on every GPU node, with checkpoint jobs and benchmark sweeps
version: 0.3.0
appVersion: 0.3.0
# backoffLimitPerIndex is on by default from here.
kubeVersion: ">=1.29.0-0"
