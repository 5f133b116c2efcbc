#!/usr/bin/env bash
# Runs test/ops/test_kernel_tour.py on the GPU under compute-sanitizer, each test under each tool at once.
# Usage: tools/sanitize.sh [memcheck] [racecheck] [initcheck] [synccheck]      (default: the first two)
# initcheck calls what the bulk stores of sm_90 write uninitialised, so give it a build for an older architecture.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python}
command -v compute-sanitizer > /dev/null || { echo "compute-sanitizer, from the CUDA toolkit, is not on PATH" >&2; exit 2; }
[ $# -gt 0 ] || set -- memcheck racecheck

# The caching allocator would hide an overrun inside one of its blocks.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OMP_NUM_THREADS=1
logs=build/sanitize
rm -rf "$logs" && mkdir -p "$logs"

declare -A groups=(
  [tiles]="test_tiles"
  [conversions]="test_conversions"
  [products]="test_products"
  [cases]="test_cases"
  [others]="not (test_tiles or test_conversions or test_products or test_cases)"
)
declare -A jobs
for tool in "$@"; do
  # initcheck has to see every kernel that writes, or PyTorch's results would count as uninitialised.
  filter=(--kernel-name kns=aten_csr)
  [ "$tool" != initcheck ] || filter=()
  for group in "${!groups[@]}"; do
    timeout "${TORCH_CSR_SANITIZE_SECONDS:-300}" \
      compute-sanitizer --tool "$tool" "${filter[@]}" --error-exitcode 9 --print-limit 5 --show-backtrace device \
      "$python" -m pytest test/ops/test_kernel_tour.py -q --tb=short -p no:cacheprovider -k "cuda and (${groups[$group]})" \
      > "$logs/$tool-$group.log" 2>&1 &
    jobs[$tool-$group]=$!
  done
done

status=0
for name in $(printf '%s\n' "${!jobs[@]}" | sort); do
  log=$logs/$name.log
  if wait "${jobs[$name]}" && grep -q ' passed' "$log"; then
    echo "ok      $name: $(grep -h -e ' passed' -e SUMMARY "$log" | tr -d '=' | xargs)"
  else
    status=1
    echo "FAILED  $name, see $log"
    grep -E '^(=========|E  |FAILED)' "$log" | cut -c1-220 | head -n 14 || true
  fi
done
exit $status
