#!/usr/bin/env bash
# Runs GPU tests under one of compute-sanitizer's tools: tests/sanitize.sh memcheck tests/ops/test_norms.py
set -euo pipefail
tool=$1
shift
# Inside the caching allocator's large blocks, an access past a tensor's end would go unseen.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
filter=(--kernel-name kns=tigon)
# With a filter, racecheck crashes in cuBLAS's kernels, even in a program that never loads Tigon.
if [[ $tool == racecheck ]]; then filter=(); fi
# Its own count of a block's barriers is too low for the experts' kernels.
if [[ $tool == synccheck ]]; then filter+=(--num-cuda-barriers 2048); fi
exec compute-sanitizer --tool "$tool" --error-exitcode 1 "${filter[@]}" python3 -m pytest -q -m gpu "$@"
