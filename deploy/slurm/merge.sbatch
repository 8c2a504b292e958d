#!/usr/bin/env bash
# Merges a sweep into FOLDER/sweep.json and sweep.html, and adds it to the history. Its log ends with
# what needs attention, which includes each node that gave no result.
# Arguments: FOLDER NODE...
#SBATCH --job-name=quantd-merge
#SBATCH --time=10
set -euo pipefail

results=()
for node in "${@:2}"; do
  result=$1/nodes/$node.json
  if ! quantctl bench --merge "$result" --fail-on none >/dev/null; then
    result=$1/nodes/$node.absent
    [[ -s $result ]] || cat >"$result" <<EOF
{"version": 2, "runs": [{"id": "$node-$$", "started": "$(date -u +%FT%T.%3NZ)"}], "devices": [],
 "rows": [], "failures": [{"run": "$node-$$", "host": "$node", "error": "$node gave no result"}]}
EOF
  fi
  results+=("$result")
done

exec quantctl bench --merge "${results[@]}" --json --html "$1/sweep.html" \
  --history "${QUANTD_HISTORY:-$(dirname "$1")/history}" \
  --fail-on "${QUANTD_FAIL_ON:-slow,missing,inconclusive}" \
  ${QUANTD_BASELINE:+--baseline "$QUANTD_BASELINE"} >"$1/sweep.json"
