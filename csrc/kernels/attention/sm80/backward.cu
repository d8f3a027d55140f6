// The backward pass. A thread block owns 128 keys of one KV head, and streams past them the queries that see
// them, for each of its query heads. Scores are transposed, as [keys, queries].
//
// With mma.sync, shared memory's bandwidth is as scarce as the tensor cores, so a warp should use each
// fragment that it loads for 32 keys. Its registers hold only one gradient of that many keys, so the warps
// work in pairs. In each step:
//
//   the dV warp                                    the dK warp, which keeps V in registers
//   S = K Q^T                                      starts to load the next Q and dO
//   P = exp(S - lse), and the previous step's dQ   dP = V dO^T
//                      ------------- P ------------->
//   dV += P dO                                     dS = P (dP - delta), and dK += dS Q
//                      <------------ dS -------------
//
// The dQ GEMM needs the dS of all four pairs, so it runs one step late. It is transposed too, dQ^T = K^T dS,
// because eight lanes then hold consecutive columns of grad_q, and their atomic adds fill whole sectors.
#include "kernels/attention/sm80/attention.h"
#include "kernels/attention/sm80/tiles.cuh"

namespace tigon {
namespace {

using namespace sm80;

constexpr int kPairs = 4;
constexpr int kRoleThreads = kPairs * kWarpSize;
constexpr int kThreads = 2 * kRoleThreads;
constexpr int kBlockN = backward_block_n(kMaxSm80HeadDim);
constexpr int kWarpN = kBlockN / kPairs;

// A step begins with sync_block(), after which Q and dO have arrived and the previous dS is written.
using ProbabilityBarrier = NamedBarrier<1, kThreads>;  // P is written, and the previous dS has been read.
using GradVWarpsBarrier = NamedBarrier<2, kRoleThreads>;
using GradKWarpsBarrier = NamedBarrier<3, kRoleThreads>;

// One barrier orders the last dS before its reads. Racecheck still reports the reads that come directly after
// it, unless a second one follows.
__device__ void sync_after_mainloop() {
  sync_block();
  sync_block();
}

// P passes between warps in fp16, whose rounding is negligible beside that of dS to bf16. This power of two
// scales it into fp16's range, which then reaches down to probabilities of 2^-36.
constexpr int kLog2Gain = 12;
constexpr float kInverseGain = 1.0F / (1 << kLog2Gain);

constexpr BackwardTiling tiling_for(int64_t head_dim) {
  return {.block_m = head_dim > 80 ? 32 : 64, .grad_q_warps = kPairs};
}

struct BackwardParams {
  TiledAttentionBackward op;
  BackwardPlan plan;
};

template <int kHeadDim>
struct Backward {
  static constexpr int kBlockM = tiling_for(kHeadDim).block_m;
  // Sizes in fragments: a warp's keys, a step's queries, and the head dimension.
  static constexpr int kN = kWarpN / kFragment;
  static constexpr int kM = kBlockM / kFragment;
  static constexpr int kD = kHeadDim / kFragment;
  // The dV warps divide dQ into this many parts along the head dimension, and otherwise along the queries.
  static constexpr int kGradQParts = kHeadDim == 80 ? 1 : kHeadDim / 32;
  static constexpr int kGradQD = kD / kGradQParts;
  static constexpr int kGradQM = kM * kGradQParts / kPairs;
  // A burst of atomics would stall the warp, because an SM sends only about 32 bytes a cycle to L2. So a
  // thread adds its first rows of dQ during the dV GEMM, and the rest during the next step's S GEMM.
  static constexpr int kGradQRows = 4 * kGradQM;
  static constexpr int kEarlyRows = kHeadDim == 80 ? kGradQRows : kGradQRows / 2;

  using Row = TileRow<kHeadDim>;
  using Values = ResidentOperand<kN, kD, (kHeadDim == 128 ? 3 : 0), kPairs>;
  using KeyGradient = Accumulator[kN][kD];
  using Scores = Accumulator[kN][kM];
  using GradQ = Accumulator[kGradQD][kGradQM];

  struct Stage {
    Row q[kBlockM];
    Row grad_out[kBlockM];
    float lse[kBlockM];
    float deltas[kBlockM];
  };

  struct Shared {
    Row k[kBlockN];  // and grad_v after the mainloop
    union {
      Stage stages[2];
      Row staging[kBlockN];  // for V before the mainloop, and for grad_k after it
    };
    union {
      uint4 probabilities[kPairs][kN][kM][kWarpSize];
      WorkTile work;
    };
    [[no_unique_address]] typename Values::Parking parked_v;
    // Each fragment is four 8 x 8 matrices, which a warp writes and reads without bank conflicts.
    uint32_t grad_scores[kPairs * kN][kM][4][kWarpSize];
  };
  static_assert(sizeof(Shared) <= kPortableCapabilities.shared_bytes);

  const BackwardParams& params;
  Shared& shared;
  const WorkTile work;
  const int pair;

  __device__ const Attention& forward() const { return params.op.forward; }
  __device__ int head_dim() const { return static_cast<int>(forward().head_dim); }
  __device__ int first_key() const { return work.block.index * kBlockN + pair * kWarpN; }
  __device__ int first_grad_q_col() const { return pair % kGradQParts * kGradQD * kFragment; }

  __device__ StepIterator<kBlockM, kBlockN> all_steps() const {
    return {work, params.plan.heads_per_split, forward().causal};
  }
  __device__ GradQSemaphore semaphore(BackwardStep step) const {
    return {params.plan, {kBlockM, kPairs}, kBlockN, work.block, step, pair};
  }

  template <class T = BFloat16>
  __device__ HeadRows<T> query_rows(const Matrix& matrix, BackwardStep step) const {
    return HeadRows<T>::of_queries(matrix, work.block, step.query, step.head, head_dim());
  }
  template <class T = BFloat16>
  __device__ HeadRows<T> key_rows(const Matrix& matrix) const {
    return HeadRows<T>::of_keys(matrix, work.block, first_key(), work.head / params.op.splits, head_dim());
  }

  // Loads a warp's rows of K or V into its part of `tile`, and returns that part.
  __device__ __forceinline__ const Row* load_keys(Row* tile, const Matrix& from) const {
    load_tile<kWarpN, kWarpSize>(tile + pair * kWarpN, key_rows(from));
    commit_copies();
    wait_for_copies<0>();
    __syncwarp();
    return tile + pair * kWarpN;
  }

  // Queries past the end of the sequence are all zeros, so they add nothing to grad_k and grad_v.
  __device__ __forceinline__ void load_stage(Stage& stage, BackwardStep step) const {
    load_tile<kBlockM, kRoleThreads>(stage.q, query_rows(forward().q, step));
    load_tile<kBlockM, kRoleThreads>(stage.grad_out, query_rows(params.op.grad_out, step));
  }

  __device__ __forceinline__ void load_row_statistics(Stage& stage, BackwardStep step) const {
    const int row = threadIdx.x % kRoleThreads;
    if (row >= kBlockM) return;
    const int64_t index = step.head * forward().q.rows + work.block.query_start + step.query + row;
    const bool valid = step.query + row < work.block.seqlen;
    cp_async_float(stage.lse + row, forward().lse + index, valid);
    cp_async_float(stage.deltas + row, params.plan.deltas + index, valid);
  }

  // Hides the keys that a query does not see. `query` is the first of the step.
  __device__ __forceinline__ void mask(Scores& scores, int query) const {
    const bool causal = forward().causal;
    if (first_key() + kWarpN <= (causal ? query : work.block.seqlen)) return;
    for_each_fragment(scores, [&](int n, int m) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int key = first_key() + n * kFragment + Accumulator::row(i);
        const int first_visible = causal ? key - query : (key < work.block.seqlen ? 0 : kBlockM);
        if (m * kFragment + Accumulator::col(i) < first_visible) scores[n][m][i] = -INFINITY;
      }
    });
  }

  // Returns the elements of a vector over a step's queries that match values i and i + 1 of fragment m.
  static __device__ float2 for_queries(const float* vector, int m, int i) {
    return *reinterpret_cast<const float2*>(vector + m * kFragment + Accumulator::col(i));
  }

  // Turns values i and i + 1 of a fragment of scores into probabilities, times the gain.
  __device__ float2 exponentiate(const Accumulator& scores, int i, float2 lse) const {
    const float scale_log2 = forward().scale * kLog2E;
    return {exp2_approx(scores[i] * scale_log2 + (kLog2Gain - lse.x * kLog2E)),
            exp2_approx(scores[i + 1] * scale_log2 + (kLog2Gain - lse.y * kLog2E))};
  }

  template <class Work>
  __device__ __forceinline__ void compute_grad_q(GradQ& grad_q, const Work& interleaved) const {
    const uint32_t address =
        shared_address(shared.grad_scores[0][pair / kGradQParts * kGradQM]) + WarpTeam::lane() * 16;
    const auto grad_scores = [&](int m, int n) {
      Fragment fragment;
      ldmatrix<true>(fragment.pairs, address + (n * kM + m) * sizeof(Fragment) * kWarpSize);
      return fragment;
    };
    for_each_fragment(grad_q, [&](int d, int m) { grad_q[d][m] = {}; });
    warp_gemm<kPairs * kN>(grad_q, in_tile<Operand::a, Reduces::rows>(shared.k, first_grad_q_col()),
                           grad_scores, interleaved);
  }

  // Returns a step's grad_q from this thread's first row and column on.
  __device__ HeadRows<float> grad_q_rows(BackwardStep step) const {
    step.query += pair / kGradQParts * kGradQM * kFragment + Accumulator::col(0);
    HeadRows<float> rows = query_rows<float>(params.op.grad_q, step);
    rows.data += first_grad_q_col() + Accumulator::row(0);
    if (first_grad_q_col() >= head_dim()) rows.rows = 0;
    return rows;
  }

  // Adds rows [begin, end) of this thread's kGradQRows. Columns outside the head hold zeros. They go to the
  // first column, because a predicate on an atomic becomes a branch.
  __device__ __forceinline__ void add_grad_q(const GradQ& grad_q, const HeadRows<float>& to, int begin,
                                             int end) const {
#pragma unroll
    for (int j = begin; j < end; ++j) {
      const int row = j / 2 * 8 + j % 2;
      if (row >= to.rows) continue;
      float* data = to.data + row * params.op.grad_q.stride;
#pragma unroll
      for (int col = 0; col < kGradQD * kFragment; col += 8) {
        const bool is_inside =
            col == 0 || (kHeadDim == 80 && col < 72) || col < head_dim() - first_grad_q_col();
        atomic_add(data + (is_inside ? col : 0),
                   grad_q[col / kFragment][j / 4][Accumulator::index(col / 8 % 2, j % 4)]);
      }
    }
  }

  __device__ __forceinline__ void store_key_gradient(const KeyGradient& grad, Row* tile,
                                                     const Matrix& out) const {
    if (params.op.splits == 1) return store_tile(grad, tile + pair * kWarpN, key_rows(out));
    add_tile(grad, key_rows<float>(out));
  }

  __device__ __forceinline__ void run_grad_v_warp() const {
    const auto k = in_tile<Operand::a, Reduces::columns>(load_keys(shared.k, forward().k));
    const bool deterministic = params.op.deterministic;
    KeyGradient grad_v = {};
    GradQ grad_q = {};
    auto steps = all_steps();
    BackwardStep previous = steps.step;
    BackwardStep before_previous = steps.step;
    HeadRows<float> grad_q_out = grad_q_rows(previous);
    grad_q_out.rows = 0;
    int count = 0;
#pragma unroll 1
    do {
      sync_block();
      const Stage& stage = shared.stages[count % 2];
      Scores scores = {};
      warp_gemm<kD>(scores, k, in_tile<Operand::b, Reduces::columns>(stage.q), [&](int i) {
        const auto row = [](int part) { return kEarlyRows + (kGradQRows - kEarlyRows) * part / (kD * kM); };
        add_grad_q(grad_q, grad_q_out, row(i), row(i + 1));
      });
      if (deterministic && count >= 2) semaphore(before_previous).release();
      mask(scores, steps.step.query);

      // The first step has no previous dS. It discards dQ, because a branch would separate the MMAs from the
      // exponentials that they overlap with.
      Fragment probabilities[kN][kM];
      Fragment halves[kN][kM];
      compute_grad_q(grad_q, [&](int part) {
        constexpr int kPartPairs = kM * 4 / (kPairs * kGradQM);
#pragma unroll
        for (int index = part * kPartPairs; index < (part + 1) * kPartPairs; ++index) {
          const int n = index / 4 % kN;
          const int m = index / 4 / kN;
          const int i = index % 4;
          const float2 p = exponentiate(scores[n][m], 2 * i, for_queries(stage.lse, m, 2 * i));
          compute_now(probabilities[n][m].pairs[i] = narrow_pair(p.x, p.y));
          compute_now(halves[n][m].pairs[i] = bit_cast<uint32_t>(__floats2half2_rn(p.x, p.y)));
        }
      });
      for_each_fragment(halves, [&](int n, int m) {
        shared.probabilities[pair][n][m][WarpTeam::lane()] = bit_cast<uint4>(halves[n][m]);
      });
      ProbabilityBarrier::arrive();

      grad_q_out = grad_q_rows(previous);
      if (count == 0) grad_q_out.rows = 0;
      if (deterministic && count >= 1) semaphore(previous).acquire();
      const auto p = [&](int n, int m) { return probabilities[n][m]; };
      warp_gemm<kM>(grad_v, p, in_tile<Operand::b, Reduces::rows>(stage.grad_out), [&](int i) {
        add_grad_q(grad_q, grad_q_out, kEarlyRows * i / (kD * kM), kEarlyRows * (i + 1) / (kD * kM));
      });
      before_previous = previous;
      previous = steps.step;
      ++count;
    } while (steps.advance());

    add_grad_q(grad_q, grad_q_out, kEarlyRows, kGradQRows);
    if (deterministic && count >= 2) semaphore(before_previous).release();
    sync_after_mainloop();
    compute_grad_q(grad_q, NoWork{});
    if (deterministic) semaphore(previous).acquire();
    add_grad_q(grad_q, grad_q_rows(previous), 0, kGradQRows);
    if (deterministic) semaphore(previous).release();
    for_each_fragment(grad_v, [&](int n, int d) {
#pragma unroll
      for (float& value : grad_v[n][d].values) value *= kInverseGain;
    });
    GradVWarpsBarrier::sync();
    store_key_gradient(grad_v, shared.k, params.op.grad_v);
  }

  __device__ __forceinline__ void run_grad_k_warp() const {
    const Values v(load_keys(shared.staging, forward().v), shared.parked_v, pair);
    GradKWarpsBarrier::sync();
    // The softmax's scale is folded into dS, so grad_q and grad_k need none.
    const float scale = forward().scale * kInverseGain;
    KeyGradient grad_k = {};
    auto steps = all_steps();
    load_stage(shared.stages[0], steps.step);
    load_row_statistics(shared.stages[0], steps.step);
    int buffer = 0;
#pragma unroll 1
    for (bool has_next = true; has_next; buffer ^= 1) {
      commit_copies();
      wait_for_copies<0>();
      sync_block();
      has_next = steps.advance();
      if (has_next) load_stage(shared.stages[buffer ^ 1], steps.step);
      const Stage& stage = shared.stages[buffer];
      Scores grad_p = {};
      warp_gemm<kD>(grad_p, v, in_tile<Operand::b, Reduces::columns>(stage.grad_out));
      for_each_fragment(grad_p, [&](int n, int m) {
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
          const float2 delta = for_queries(stage.deltas, m, i);
          grad_p[n][m][i] = (grad_p[n][m][i] - delta.x) * scale;
          grad_p[n][m][i + 1] = (grad_p[n][m][i + 1] - delta.y) * scale;
        }
      });

      // This branch also keeps the compiler from moving the barrier above the GEMM.
      if (has_next) load_row_statistics(shared.stages[buffer ^ 1], steps.step);
      ProbabilityBarrier::sync();
      const auto grad_scores = [&](int n, int m) {
        const Fragment halves = bit_cast<Fragment>(shared.probabilities[pair][n][m][WarpTeam::lane()]);
        Fragment fragment;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 p = __half22float2(bit_cast<__half2>(halves.pairs[i]));
          fragment.pairs[i] = narrow_pair(p.x * grad_p[n][m][2 * i], p.y * grad_p[n][m][2 * i + 1]);
          shared.grad_scores[pair * kN + n][m][i][WarpTeam::lane()] = fragment.pairs[i];
        }
        return fragment;
      };
      warp_gemm<kM>(grad_k, grad_scores, in_tile<Operand::b, Reduces::rows>(stage.q));
    }
    sync_after_mainloop();
    store_key_gradient(grad_k, shared.staging, params.op.grad_k);
  }
};

template <int kHeadDim>
__global__ void __launch_bounds__(kThreads, 1)
    attention_backward_sm80(const __grid_constant__ BackwardParams params) {
  extern __shared__ __align__(16) char memory[];
  auto& shared = *reinterpret_cast<typename Backward<kHeadDim>::Shared*>(memory);
  const int warp = warp_index();
  // GradQSemaphore needs the tiles to start in order, which the order of blockIdx does not promise.
  if (warp == 0) {
    const WorkTile work = params.plan.scheduler.next_work();
    if (WarpTeam::lane() == 0) shared.work = work;
  }
  __syncthreads();
  const Backward<kHeadDim> kernel{params, shared, shared.work, warp % kPairs};
  if (kernel.work.block.seqlen == 0) return;
  warp < kPairs ? kernel.run_grad_v_warp() : kernel.run_grad_k_warp();
}

}  // namespace

int sm80_splits(const Attention& op, int64_t max_seqlen, const Gpu& gpu) {
  // Thread blocks that serve fewer heads follow each other more closely along the queries, and share them in
  // L2.
  const bool overflows_l2 = op.head_dim > 80 && max_seqlen >= 6144;
  const int gqa_group = static_cast<int>(op.heads() / op.kv_heads());
  return balanced_splits(op, max_seqlen, overflows_l2 ? (gqa_group + 1) / 2 : 1, gpu);
}

int64_t scratch_size(const Sm80AttentionBackward& op) {
  return backward_scratch_size(op, tiling_for(op.forward.head_dim));
}

void run(const Sm80AttentionBackward& op, const Gpu& gpu) {
  const Attention& forward = op.forward;
  const BackwardParams params{op, prepare_backward(op, tiling_for(forward.head_dim), gpu)};
  with_sm80_head_dim(forward.head_dim, [&](auto padded_dim) {
    launch(gpu, attention_backward_sm80<padded_dim>,
           {.blocks = dim3(TileScheduler::max_blocks(forward, kBlockN) * forward.kv_heads() * op.splits),
            .threads = kThreads,
            .shared_bytes = sizeof(typename Backward<padded_dim>::Shared)},
           params);
  });
}

}  // namespace tigon
