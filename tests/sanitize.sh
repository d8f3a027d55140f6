#!/usr/bin/env bash
# Runs GPU tests under one of compute-sanitizer's tools: tests/sanitize.sh memcheck tests/ops/test_norms.py
set -euo pipefail
tool=$1
shift
# Inside the caching allocator's large blocks, an access past a tensor's end would go unseen.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
exec compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kns=tigon \
  python3 -m pytest -q -m gpu "$@"
