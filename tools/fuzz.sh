#!/usr/bin/env bash
# Build under the address and undefined-behaviour sanitizers, and run each fuzzer for SECONDS:
# tools/fuzz.sh SECONDS [SEED]
set -euo pipefail
cd "$(dirname "$0")/.."

target=$(mktemp -d)
trap 'rm -rf "$target"' EXIT
CFLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all -g" \
  LDFLAGS="-fsanitize=address,undefined" \
  pip install -q --no-deps --target "$target" -Csetup-args=-Doptimization=1 .

# With Python's own allocator, a read past the end of a small text would go unseen.
for fuzzer in tools/fuzz_*.py; do
  LD_PRELOAD=$(cc -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
    PYTHONPATH="$target" python "$fuzzer" "$@"
done
