#!/usr/bin/env bash
# Build and audit the wheel; then run the demo from it, from the sdist and from the last commit.
# Arguments are additional Python interpreters to test the wheel on. Output goes to dist/.
set -euo pipefail
cd "$(dirname "$0")/.."
project_directory=$PWD

temp_directory=$(mktemp -d)
trap 'rm -rf "$temp_directory"' EXIT
python3 -m venv "$temp_directory/tools"
source "$temp_directory/tools/bin/activate"
pip install -q build auditwheel abi3audit patchelf
python -m build --outdir "$temp_directory/built" >"$temp_directory/log" 2>&1 || { cat "$temp_directory/log"; exit 1; }
auditwheel repair -w "$temp_directory/repaired" "$temp_directory"/built/*.whl
abi3audit --strict --summary "$temp_directory"/repaired/*.whl

run_demo() {
  local work_directory
  work_directory=$(mktemp -d -p "$temp_directory")
  "$1" -m venv "$work_directory/environment"
  (cd "$work_directory" && environment/bin/pip install -q "$2" && environment/bin/lsscov demo >/dev/null)
  test -s "$work_directory/lsscov-demo/scan.png"
  echo "the demo runs on $1 from $2"
}
for source in "$temp_directory"/repaired/*.whl "$temp_directory"/built/*.tar.gz "git+file://$project_directory"; do
  run_demo python "$source"
done
for interpreter in "$@"; do
  run_demo "$interpreter" "$temp_directory"/repaired/*.whl
done
mkdir -p dist
cp "$temp_directory"/repaired/*.whl "$temp_directory"/built/*.tar.gz dist/
