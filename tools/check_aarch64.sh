#!/usr/bin/env bash
# Cross-compile for aarch64, check that the kernels use NEON, and run their tests under emulation.
#
#   tools/check_aarch64.sh [PYTEST_ARGUMENTS...]     (by default: -m kernels)
#
# Needs micromamba, and Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
# The interpreter, the libraries and the build are kept in build/aarch64, and reused.
set -euo pipefail
cd "$(dirname "$0")/.."

triplet=aarch64-linux-gnu
for program in micromamba qemu-aarch64 "$triplet-gcc" "$triplet-objdump"; do
  command -v "$program" >/dev/null || { echo "$program is not installed." >&2; exit 1; }
done
renice -n 10 $$ >/dev/null

version=$(<.python-version)
work_directory=$PWD/build/aarch64
prefix=$work_directory/python
tools=$work_directory/tools
python=$prefix/bin/python-emulated
sysroot=$(dirname "$(realpath "$("$triplet-gcc" -print-file-name=libc.so.6)")")/..

list_requirements() {
  python3 -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))$1, sep='\n')"
}

install_interpreter() {
  micromamba create -qy -p "$prefix" --platform linux-aarch64 -c conda-forge "python=$version"
  # -0 sets sys.executable to this script, so that subprocesses are emulated too.
  cat >"$python" <<END
#!/bin/sh
exec qemu-aarch64 -cpu neoverse-n1 -L "$sysroot" -0 "$python" "$prefix/bin/python$version" "\$@"
END
  chmod +x "$python"
}

# Meson and Cython run natively; only the interpreter that they query is emulated.
install_libraries() {
  python3 -m venv "$tools"
  "$tools/bin/pip" install -q meson ninja -r <(list_requirements "['build-system']['requires']")
  "$tools/bin/pip" install -q --target "$prefix/lib/python$version/site-packages" --upgrade \
    --python-version "$version" --only-binary :all: \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    -r <(list_requirements "['project']['dependencies']") pytest hypothesis emcee mpmath
}

build_package() {
  cat >"$work_directory/cross.ini" <<END
[binaries]
c = '$triplet-gcc'
ar = '$triplet-ar'
strip = '$triplet-strip'
cython = '$tools/bin/cython'
python = '$python'
numpy-config = ['$python', '-m', 'numpy._configtool']
exe_wrapper = ['qemu-aarch64', '-L', '$sysroot']

[host_machine]
system = 'linux'
cpu_family = 'aarch64'
cpu = 'aarch64'
endian = 'little'
END
  rm -rf "$work_directory/installed"
  PATH=$tools/bin:$PATH meson setup "$work_directory/meson" --reconfigure \
    --cross-file "$work_directory/cross.ini" -Dpython.bytecompile=-1 \
    -Dpython.platlibdir="$work_directory/installed" -Dpython.purelibdir="$work_directory/installed"
  PATH=$tools/bin:$PATH meson install -C "$work_directory/meson" --quiet
}

# NEON arithmetic on 64-bit lanes has operands such as v0.2d; scalar code has d0 or x0.
check_neon() {
  local library count
  for library in "$work_directory"/installed/lsscov/_kernels/*_baseline.*.so; do
    count=$("$triplet-objdump" -d "$library" | grep -cE '\s(fml[as]|fmul|fadd|fsub)\s+v[0-9]+\.2d' || true)
    echo "$(basename "$library"): $count NEON floating-point instructions"
    ((count > 0)) || { echo "$library is not vectorised." >&2; exit 1; }
  done
}

[[ -x $python ]] || install_interpreter
if ! cmp -s pyproject.toml "$work_directory/pyproject.toml"; then
  install_libraries
  cp pyproject.toml "$work_directory/"
fi
build_package
check_neon

export PYTHONPATH=$work_directory/installed
"$python" -c "import platform, lsscov; print(platform.machine(), platform.python_version(), lsscov.__file__)"
(($#)) || set -- -m kernels
# qemu 7.2 aborts when any program starts a thread after forking from a process that has threads.
"$python" -m pytest --deselect tests/utils/test_threads.py::test_a_forked_child_gets_the_same_result "$@"
