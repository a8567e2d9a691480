#!/usr/bin/env bash
# Runs real agents through the proxy, and under `secateur run`, against the fake provider, and verifies each session.
# Install any of them, and the script runs those that it finds:
#
#   npm install --prefix DIR @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3 opencode-ai@1.19.5 @google/gemini-cli@0.72.0
#   npm install --prefix DIR --ignore-scripts openclaw@2026.9.6 @mariozechner/pi-coding-agent@0.73.1
#   scripts/real-clients.sh DIR/node_modules [NODE]
#
#   SECATEUR=PROGRAM   tests that program in place of a fresh build
#   ONLY=REGEXP        runs only the sessions whose names match
#   RECORD=DIRECTORY   writes the coding agents' captures there
#
# It needs Linux, Go 1.27 and Node.js 26. Everything runs in a network namespace that has only loopback.
set -euo pipefail

if [[ $# -lt 1 || ! -d $1 ]]; then
  echo "usage: $0 NODE_MODULES [NODE]" >&2
  exit 2
fi
modules=$(realpath "$1")
node=$(realpath "$(command -v "${2:-node}")")
root=$(realpath "$(dirname "$0")/..")
dir=$(mktemp -d)

go build -C "$root" -o "$dir/" ./internal/testkit/verifier/realclients
if [[ -z ${SECATEUR:-} ]]; then
  go build -C "$root" -o "$dir/" ./cmd/secateur
fi
secateur=$(realpath "$(command -v "${SECATEUR:-$dir/secateur}")")

if ! unshare -rn sh -c 'ip link set lo up && exec "$@"' - "$dir/realclients" \
  --secateur "$secateur" --modules "$modules" --node "$node" --dir "$dir" --only "${ONLY:-}" --record "${RECORD:-}"; then
  echo "the logs are in $dir" >&2
  exit 1
fi
rm -rf "$dir"
