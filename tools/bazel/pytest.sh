#!/usr/bin/env bash
set -euo pipefail
export HOME=$TEST_TMPDIR PYTHONDONTWRITEBYTECODE=1 PYTHONPATH=$PWD:$PWD/client/python/src
exec ../python/python -m pytest --quiet -p no:cacheprovider --rootdir=. --basetemp="$TEST_TMPDIR/t" \
  --junitxml="$XML_OUTPUT_FILE" "$@"
