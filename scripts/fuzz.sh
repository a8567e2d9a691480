#!/usr/bin/env bash
# Runs every fuzz target, and prints the last progress line of each.
# Usage: scripts/fuzz.sh [TIME_PER_TARGET [PARALLEL_TARGETS]]
set -euo pipefail
cd "$(dirname "$0")/.."

fuzz() {
  local output
  if output=$(go test "./$2" -run '^$' -fuzz "^$3\$" -fuzztime "$1" -fuzzminimizetime 1s -parallel 1 2>&1); then
    echo "$2 $3: $(grep execs <<<"$output" | tail -n 1)"
  else
    echo "$2 $3 FAILED: $(tail -n 30 <<<"$output")"
    return 1
  fi
}
export -f fuzz

git grep -oE '^func Fuzz[A-Za-z]+' -- '*_test.go' | sed -E 's#/[^/]*:func # #' |
  xargs -L 1 -P "${2:-2}" bash -c 'fuzz "$@"' _ "${1:-3m}"
