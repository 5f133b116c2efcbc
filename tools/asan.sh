#!/usr/bin/env bash
# Builds a copy of the CPU code with AddressSanitizer and UBSan (GCC), and runs tests on it.
# Usage: tools/asan.sh [pytest arguments]      (default: the tests that exercise the native code)
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python}
compiler=${CXX:-g++}

# A copy, so that the build in the checkout stays usable. Unchanged files keep their times and are not compiled again.
copy=build/asan
mkdir -p "$copy"
rm -rf "$copy"/{aten_csr,torch_csr,test}
cp -rp aten_csr torch_csr test setup.py pyproject.toml README.md "$copy"
cd "$copy"
TORCH_CSR_CUDA=0 \
  TORCH_CSR_CXXFLAGS="-O1 -g -g1 -fno-omit-frame-pointer -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all" \
  "$python" setup.py --quiet build_ext --inplace

[ $# -gt 0 ] || set -- test/ops test/core/test_autograd.py test/dropin/test_{dropin,dropin_training,faults}.py -k "not leak"
# Python is not instrumented, so the runtime is preloaded, with the C++ library whose exceptions it intercepts.
# Python never frees everything, so leaks are left to test_stress.py.
LD_PRELOAD="$("$compiler" -print-file-name=libasan.so) $("$compiler" -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
  "$python" -m pytest -q --capture=sys -m "not cuda" "$@"
