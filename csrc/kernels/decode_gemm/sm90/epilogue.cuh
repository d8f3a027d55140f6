// The split-K reduction and the epilogue of Hopper's decode GEMM.
//
// A fragment is a warp's accumulators for 16 rows and 8 tokens. The blocks of a cluster own the fragments in
// turn. Each block pushes its partial sums from registers into their owner's shared memory, so the reduction
// takes one trip between SMs, and no memory fence.
#pragma once

#include "core/access.h"
#include "core/warp_mma.cuh"
#include "kernels/decode_gemm/sm90/arguments.cuh"

namespace tigon::sm90::decode {

class Epilogue {
  static constexpr int kFragmentTokens = 8;

  struct Fragment {
    float4 strips[kStrips][kWarpSize];
  };

 public:
  // `memory` overlays the stages, and `arrived` counts the bytes that reach it.
  __device__ Epilogue(const Arguments& arguments, char* memory, TransactionBarrier& arrived)
      : arguments_(arguments), memory_(memory), arrived_(arrived) {}

  // Returns how many bytes the cluster sends to this block.
  __device__ uint32_t expected_bytes() const {
    return own_fragments() * sizeof(Fragment) * arguments_.splits();
  }

  // Waits until no MMA of the cluster reads its stages any more.
  __device__ void wait_for_memory() const {
    if (arguments_.splits() == 1) return sync_consumers();
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }

  template <int kCount>
  __device__ __forceinline__ void send_sums(const float (&acc)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const int fragment = i / 4 * kStripWarps + warp() % kStripWarps;
      if (fragment >= fragments()) break;
      float4* to = &slot(arguments_.split(), fragment >> arguments_.log2_splits)
                        .strips[warp() / kStripWarps][WarpTeam::lane()];
      if (arguments_.splits() == 1) {
        *to = {acc[i], acc[i + 1], acc[i + 2], acc[i + 3]};
        continue;
      }
      const int owner = fragment & (arguments_.splits() - 1);
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::
              "r"(in_block(to, owner)),
          "r"(in_block(&arrived_, owner)), "f"(acc[i]), "f"(acc[i + 1]), "f"(acc[i + 2]), "f"(acc[i + 3])
          : "memory");
    }
  }

  __device__ void prefetch_residual() const {
    const Share share = own_share();
    if (!arguments_.residual.present() || share.rows <= 0) return;
#pragma unroll 1
    for (int index = share.first; index < own_fragments(); index += share.step) {
      if (const int token = first_token(index) + lane_row(); token < arguments_.out.rows)
        asm volatile("prefetch.global.L1 [%0];" ::"l"(arguments_.residual.at<BFloat16>(token, share.col)));
    }
  }

  __device__ __forceinline__ void finish() const { arguments_.swiglu ? finish<true>() : finish<false>(); }

 private:
  static __device__ void sync_consumers() { cutlass::arch::NamedBarrier::sync(kConsumerThreads, 0); }
  static __device__ int warp() { return threadIdx.x / kWarpSize; }
  static __device__ uint32_t in_block(const void* address, int block) {
    return cute::set_block_rank(cute::cast_smem_ptr_to_uint(address), block);
  }

  __device__ int fragments() const { return arguments_.token_rows / kFragmentTokens * kStripWarps; }
  __device__ int own_fragments() const {
    return (fragments() + arguments_.splits() - 1 - arguments_.split()) >> arguments_.log2_splits;
  }

  // Returns where one split's part of one of the block's fragments arrives.
  __device__ Fragment& slot(int split, int index) const {
    return reinterpret_cast<Fragment*>(memory_)[(index << arguments_.log2_splits) + split];
  }

  __device__ int first_token(int index) const {
    return ((index << arguments_.log2_splits) + arguments_.split()) / kStripWarps * kFragmentTokens;
  }

  // The block's fragments that one warp finishes. They have the same rows of the weights, and different
  // tokens.
  struct Share {
    int first;
    int step;
    int strip;  // Under SwiGLU a warp takes both strips, and this is the gate's.
    int segment;
    int row;
    int rows;  // from there to the segment's end
    int col;   // of the result
  };

  __device__ __forceinline__ Share own_share() const {
    const int step = (arguments_.swiglu ? kStrips : 1) * kStripWarps;
    const int first = warp() & (step - 1);
    const int in_tile = arguments_.swiglu ? 0 : warp() / kStripWarps;
    const Strip strip = arguments_.strip(in_tile);
    const SegmentOperands& segment = arguments_.segments[strip.segment];
    const int row =
        strip.first_row + ((first << arguments_.log2_splits) + arguments_.split()) % kStripWarps * kWarpRows;
    return {first, step, in_tile, strip.segment, row, segment.rows - row, segment.first_column + row};
  }

  // What a lane adds to its two rows, and the factor before that.
  struct Affine {
    float scale;
    float biases[2];
  };

  __device__ __forceinline__ Affine affine_of(int index, const Share& share) const {
    const SegmentOperands& segment = arguments_.segments[index];
    const auto bias = [&](int row) {
      return segment.bias.present() && row < share.rows ? element(segment.bias, 0, share.row + row) : 0.0F;
    };
    return {segment.scale, {bias(lane_row()), bias(lane_row() + 8)}};
  }

  // A lone warp hides little latency, so the loop takes two fragments at a time, and has no branch between
  // them.
  template <bool kSwiglu>
  __device__ __forceinline__ void finish() const {
    constexpr int kBatch = 2;
    constexpr int kParts = kSwiglu ? 2 : 1;
    const Share share = own_share();
    const Affine affines[2] = {affine_of(share.segment, share), kSwiglu ? affine_of(1, share) : Affine{}};
    const int count = own_fragments();
    arguments_.splits() == 1 ? sync_consumers() : arrived_.wait(0);
#pragma unroll 1
    for (int first = share.first; first < count; first += kBatch * share.step) {
      float4 sums[kBatch][kParts]{};
      uint32_t residuals[kBatch][2]{};
      const auto index = [&](int i) { return min(first + i * share.step, count - 1); };
      const auto token = [&](int i) { return first_token(first + i * share.step) + lane_row(); };
      const auto is_inside = [&](int i, int half) {
        return token(i) < static_cast<int>(arguments_.out.rows) && 8 * half < share.rows;
      };
      const auto pair_of = [&](const Matrix& matrix, int i, int half) {
        return reinterpret_cast<uint32_t*>(
            matrix.at<BFloat16>(token(i), share.col + 8 * half + 2 * lane_in_quad()));
      };
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        if (!kSwiglu && arguments_.residual.present() && is_inside(i / 2, i % 2))
          residuals[i / 2][i % 2] = *pair_of(arguments_.residual, i / 2, i % 2);
      }
#pragma unroll 1
      for (int split = 0; split < arguments_.splits(); ++split) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
#pragma unroll
          for (int part = 0; part < kParts; ++part)
            add(sums[i][part], slot(split, index(i)).strips[share.strip + part][WarpTeam::lane()]);
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint32_t y = project(sums[i][0], half, affines[0]);
          const uint32_t other =
              kSwiglu ? project(sums[i][kParts - 1], half, affines[1]) : residuals[i][half];
          const auto result = [&](int j) {
            const float value = sm90::widen(&y, j);
            return kSwiglu ? value * sigmoid(value) * sm90::widen(&other, j) : value + sm90::widen(&other, j);
          };
          if (is_inside(i, half)) *pair_of(arguments_.out, i, half) = narrow_pair(result(0), result(1));
        }
      }
    }
  }

  static __device__ void add(float4& sum, const float4& term) {
    sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
  }

  // Returns 8 rows of a fragment's projection in bf16, transposed: lane 4g + t has token g, and rows 2t and
  // 2t + 1.
  static __device__ __forceinline__ uint32_t project(const float4& sum, int half, const Affine& affine) {
    const auto y = [&](float value) { return value * affine.scale + affine.biases[half]; };
    return transpose_8x8(narrow_pair(y(half == 0 ? sum.x : sum.z), y(half == 0 ? sum.y : sum.w)));
  }

  const Arguments& arguments_;
  char* memory_;
  TransactionBarrier& arrived_;
};

}  // namespace tigon::sm90::decode
