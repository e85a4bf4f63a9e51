#!/bin/sh
# Builds the compiled module under AddressSanitizer and UBSan, and runs its tests on that build.
# Needs g++, and the development environment on PATH.
set -eu
cd "$(dirname "$0")/.."
build=${1:-build/sanitized}

cmake -S . -B "$build" -G Ninja --log-level=WARNING \
  -DCMAKE_BUILD_TYPE=None \
  -DCMAKE_CXX_COMPILER=g++ \
  -DCMAKE_CXX_FLAGS="-Og -g1 -Werror -D_GLIBCXX_ASSERTIONS -fsanitize=address,undefined -fno-sanitize-recover=all" \
  -DPython_EXECUTABLE="$(command -v python)" \
  -Dpybind11_DIR="$(python -m pybind11 --cmakedir)"
cmake --build "$build" -- --quiet

# A bare environment borrows the packages, without the editable install's hook for its own build.
packages=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
python -m venv --without-pip "$build/env"
build=$(cd "$build" && pwd)
PATH="$build/env/bin:$PATH"
PYTHONPATH="$build:$PWD:$packages"

# Python itself is not instrumented, so the runtime must be loaded first, and with it the C++
# library whose exceptions it intercepts. Python leaves memory allocated at exit by design.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
export LD_PRELOAD PYTHONPATH PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0
python -c 'import sys, _tempreg; assert _tempreg.__file__.startswith(sys.argv[1])' "$build"
python -m pytest -q --capture=sys -k "not tensor" tests/certifier tests/heads/test_argmax.py \
  tests/discrepancy/test_hits.py tests/encoders/test_kernels.py tests/ensemble/test_metrics.py \
  tests/data/test_digests.py tests/heads/test_trees.py \
  tests/io/test_delimited.py \
  tests/io/test_reader_fuzz.py
