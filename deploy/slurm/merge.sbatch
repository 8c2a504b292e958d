#!/usr/bin/env bash
# Merges a sweep into FOLDER/sweep.json and sweep.html. It fails if a node gave no result.
# Arguments: FOLDER NODE...
#SBATCH --job-name=quantd-merge
#SBATCH --time=10
set -uo pipefail

status=0 results=()
for node in "${@:2}"; do
  if [[ -s $1/nodes/$node.json ]]; then
    results+=("$1/nodes/$node.json")
  else
    echo "$node gave no result" >&2
    status=1
  fi
done
((${#results[@]})) || exit 1

quantctl bench --merge "${results[@]}" --json --html "$1/sweep.html" \
  ${QUANTD_BASELINE:+--baseline "$QUANTD_BASELINE"} >"$1/sweep.json" || status=$?
exit $status
