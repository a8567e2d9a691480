#!/usr/bin/env bash
# Runs the long fault run in parts, each with a seed and a fleet of its own, and sums their counters.
# Usage: scripts/fault-run.sh DIRECTORY FIRST_SEED LAST_SEED PARALLEL_PARTS [TEST_FLAG...]
# Each part leaves seed-N.log in the directory, and the sums cover all such files.
set -euo pipefail
mkdir -p "$1"
out=$(cd "$1" && pwd) first=$2 last=$3 at_once=$4
shift 4
cd "$(dirname "$0")/../integration/cluster"
go test -c -o "$out/cluster.test" .

# A dozen processes share each core. On Linux, batch scheduling and timer slack keep them from waking each other for every message.
batch=()
if command -v chrt >/dev/null; then batch=(chrt --batch 0); fi
if [ -w /proc/$$/timerslack_ns ]; then echo 1000000 >/proc/$$/timerslack_ns; fi
export GOMAXPROCS=${GOMAXPROCS:-1} GOGC=${GOGC:-400}

status=0
# shellcheck disable=SC2016 # the inner shell expands them
seq "$first" "$last" | xargs -P "$at_once" -I SEED "${batch[@]}" bash -c '"$0/cluster.test" "$@" >"$0/seed-SEED.log" 2>&1' "$out" \
  -test.v -test.run '^TestLongFaultRun_' -test.artifacts -test.outputdir "$out" -long -seed SEED "$@" || status=1

grep -E '^(PASS|FAIL)$|longest outage|CPU per request' "$out"/seed-*.log
cat "$out"/seed-*.log | sed -nE 's/^ +([0-9]+)  ([a-z].*)/\1\t\2/p' |
  awk -F '\t' '{ sum[$2] += $1 } END { for (name in sum) printf "%9d  %s\n", sum[name], name }' | sort -b -k2
exit "$status"
