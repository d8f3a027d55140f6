// The grouped bf16 products on Hopper. Blocks are persistent. One thread feeds a four-stage pipeline through
// the copy engine, and two warpgroups each multiply 64 x 256 of a tile. Every warp stores its own 16 rows,
// which is why groups need align to no more than that. Two blocks whose tiles share an operand each load half
// of it for both.
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "core/tensor_map.cuh"
#include "kernels/matmul/problem.cuh"

namespace tigon {
namespace {

constexpr int kTileM = 128;
constexpr int kTileN = 256;
constexpr int kBox = 64;  // Operands arrive in boxes of 64 x 64, and a stage is one box deep.
constexpr int kBoxBytes = kBox * kBoxRowBytes;
constexpr int kStep = 16;  // the depth of one wgmma
constexpr int kStageSteps = kBox / kStep;
constexpr int kStages = 4;
constexpr int kWarpgroup = 128;
constexpr int kConsumerWarps = 8;
constexpr int kWarpRows = 16;
constexpr int kSums = kTileN / 2;  // a thread

enum class Sharing { none, a, b };

struct Stage {
  char a[kTileM / kBox][kBoxBytes];
  char b[kTileN / kBox][kBoxBytes];
};

struct Shared {
  Stage stages[kStages];
  char outgoing[kConsumerWarps][2][kWarpRows * kBoxRowBytes];
  cutlass::arch::ClusterTransactionBarrier full[kStages];
  cutlass::arch::ClusterBarrier empty[kStages];
};

struct Arguments {
  CUtensorMap a;
  CUtensorMap b;
  CUtensorMap out;
  Problem problem;
  Sharing sharing;
};

struct Cursor {
  int stage = 0;
  uint32_t phase = 0;

  __device__ void advance() {
    if (++stage < kStages) return;
    stage = 0;
    phase ^= 1;
  }
};

using Walk = TileWalk<kTileM, kTileN>;

template <bool kKLast, int kBoxes>
__device__ void load(const CUtensorMap& map, char (&boxes)[kBoxes][kBoxBytes], uint64_t* barrier, int first,
                     int k, int layer, bool shared) {
  constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
#pragma unroll
  for (int box = 0; box < kBoxes; ++box) {
    const int col = kKLast ? k : first + box * kBox;
    const int row = kKLast ? first + box * kBox : k;
    if (!shared) {
      cute::SM90_TMA_LOAD_3D::copy(&map, barrier, kHint, boxes[box], col, row, layer);
    } else if (box % 2 == blockIdx.x % 2) {
      cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, barrier, 0b11, kHint, boxes[box], col, row, layer);
    }
  }
}

template <Form kForm>
__device__ void produce(const Arguments& arguments, Shared& shared) {
  Walk walk(arguments.problem, arguments.sharing == Sharing::b);
  Cursor cursor;
  for (Tile tile; walk.next(tile);) {
    for (int k = tile.k; k < tile.k_end; k += kBox, cursor.advance()) {
      Stage& stage = shared.stages[cursor.stage];
      auto* barrier = reinterpret_cast<uint64_t*>(&shared.full[cursor.stage]);
      shared.empty[cursor.stage].wait(cursor.phase ^ 1);
      shared.full[cursor.stage].arrive_and_expect_tx(sizeof(Stage));
      load<kForm != Form::at_b>(arguments.a, stage.a, barrier, tile.m, k, 0, arguments.sharing == Sharing::a);
      load<kForm == Form::a_bt>(arguments.b, stage.b, barrier, tile.n, k,
                                kForm == Form::at_b ? 0 : tile.group, arguments.sharing == Sharing::b);
    }
  }
}

// wgmma's description of one step's slice of swizzled boxes. Its fields count 16 bytes.
template <bool kKLast>
__device__ uint64_t describe(const char* boxes, int step) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightRowsApart = uint64_t{8 * kBoxRowBytes / 16} << 32;
  constexpr uint64_t kBoxesApart = uint64_t{kKLast ? 1 : kBoxBytes / 16} << 16;
  const uint32_t address = cute::cast_smem_ptr_to_uint(boxes) + step * kStep * (kKLast ? 2 : kBoxRowBytes);
  return kSwizzle128 | kEightRowsApart | kBoxesApart | (address & 0x3ffff) / 16;
}

template <Form kForm, size_t... kIndex>
__device__ __forceinline__ void multiply(const Stage& stage, int half, int step, float (&sums)[kSums],
                                         std::index_sequence<kIndex...>) {
  namespace gmma = cute::SM90::GMMA;
  constexpr bool kAKLast = kForm != Form::at_b;
  constexpr bool kBKLast = kForm == Form::a_bt;
  using Mma = gmma::MMA_64x256x16_F32BF16BF16_SS<kAKLast ? gmma::Major::K : gmma::Major::MN,
                                                 kBKLast ? gmma::Major::K : gmma::Major::MN>;
  Mma::fma(describe<kAKLast>(stage.a[half], step), describe<kBKLast>(stage.b[0], step), sums[kIndex]...);
}

__device__ __forceinline__ void pin(float (&sums)[kSums]) {
#pragma unroll
  for (float& sum : sums) cute::warpgroup_fence_operand(sum);
}

// Of each 8 columns, a thread holds two in row lane / 4 of its warp's strip, then the same two 8 rows down.
__device__ __forceinline__ void load_seed(const Problem& problem, const Tile& tile, int row,
                                          float (&sums)[kSums]) {
  const int lane = WarpTeam::lane();
#pragma unroll
  for (int i = 0; i < kSums; i += 2) {
    const int r = row + lane / 4 + i / 2 % 2 * 8;
    const int c = tile.n + i / 4 * 8 + lane % 4 * 2;
    const auto* seed =
        reinterpret_cast<const float2*>(problem.seed.at<float>(first_out_row(problem, tile) + r, c));
    const float2 pair = r < tile.m_end && c < problem.n ? __ldcs(seed) : float2{};
    sums[i] = pair.x;
    sums[i + 1] = pair.y;
  }
}

// Starts this warp's strip of a tile's seed on its way to L2.
__device__ void prefetch_seed(const Problem& problem, const Tile& tile, int row) {
  const int r = row + WarpTeam::lane();
  if (WarpTeam::lane() >= kWarpRows || r >= tile.m_end) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                   problem.seed.at<float>(first_out_row(problem, tile) + r, tile.n)),
               "r"(smaller(kTileN, problem.n - tile.n) * 4));
}

__device__ char* swizzled(char* box, int row, int byte) {
  return box + row * kBoxRowBytes + (byte ^ (row % 8 * 16));
}

template <class Out>
__device__ __forceinline__ void store(const Arguments& arguments, char (&boxes)[2][kWarpRows * kBoxRowBytes],
                                      int row, int col, int layer, const float (&sums)[kSums]) {
  constexpr int kBoxCols = kBoxRowBytes / sizeof(Out);
  const int lane = WarpTeam::lane();
#pragma unroll
  for (int index = 0; index < kTileN / kBoxCols; ++index) {
    char* box = boxes[index % 2];
    const float* s = sums + index * kBoxCols / 2;
    if (lane == 0) cute::tma_store_wait<1>();
    __syncwarp();
#pragma unroll
    for (int c = 0; c < kBoxCols; c += 16, s += 8) {
      if constexpr (sizeof(Out) == 2) {
        auto& target = *reinterpret_cast<cute::uint128_t*>(swizzled(box, lane % 16, (c + lane / 16 * 8) * 2));
        cute::SM90_U32x4_STSM_N::copy(narrow_pair(s[0], s[1]), narrow_pair(s[2], s[3]),
                                      narrow_pair(s[4], s[5]), narrow_pair(s[6], s[7]), target);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          *reinterpret_cast<float2*>(swizzled(box, lane / 4 + i % 2 * 8,
                                              (c + i / 2 * 8 + lane % 4 * 2) * 4)) = {s[2 * i], s[2 * i + 1]};
        }
      }
    }
    cute::tma_store_fence();
    __syncwarp();
    if (lane != 0) continue;
    if (arguments.problem.accumulate) {
      cute::SM90_TMA_REDUCE_ADD_3D::copy(&arguments.out, box, col + index * kBoxCols, row, layer);
    } else {
      cute::SM90_TMA_STORE_3D::copy(&arguments.out, box, col + index * kBoxCols, row, layer);
    }
    cute::tma_store_arrive();
  }
}

template <Form kForm, class Out>
__device__ __forceinline__ void consume(const Arguments& arguments, Shared& shared) {
  constexpr bool kOuter = kForm == Form::at_b;
  constexpr auto kEverySum = std::make_index_sequence<kSums>{};
  const Problem& problem = arguments.problem;
  const int warp = __shfl_sync(kAllLanes, (threadIdx.x - kWarpgroup) / kWarpSize, 0);
  const int half = warp / 4;
  const int blocks = arguments.sharing == Sharing::none ? 1 : 2;
  const auto release = [&](int stage) {
    shared.empty[stage].arrive(WarpTeam::lane(), WarpTeam::lane() < blocks);
  };

  Walk walk(problem, arguments.sharing == Sharing::b);
  Cursor cursor;
  Tile tile;
  for (bool more = walk.next(tile); more;) {
    const Tile now = tile;
    const int row = now.m + warp * kWarpRows;
    more = walk.next(tile);
    float sums[kSums] = {};
    if (kOuter && problem.seed.present()) {
      load_seed(problem, now, row, sums);
      if (more) prefetch_seed(problem, tile, tile.m + warp * kWarpRows);
    }

    // Rows past a group's end belong to the next group, so an outer product must stop short of them.
    // Elsewhere the copy engine has filled the rest of the box with zeros.
    const int steps = kOuter ? (now.k_end - now.k + kStep - 1) / kStep : round_up(now.k_end, kBox) / kStep;
    pin(sums);
    if (steps >= kStageSteps) {
      int held = -1;
#pragma unroll 1
      for (int left = steps / kStageSteps; left > 0; --left, cursor.advance()) {
        shared.full[cursor.stage].wait(cursor.phase);
        cute::warpgroup_arrive();
#pragma unroll
        for (int step = 0; step < kStageSteps; ++step)
          multiply<kForm>(shared.stages[cursor.stage], half, step, sums, kEverySum);
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (held >= 0) release(held);
        held = cursor.stage;
      }
      cute::warpgroup_wait<0>();
      pin(sums);
      release(held);
    }
    // The odd steps wait one by one: a branch among products in flight makes ptxas serialise them all.
    if (kOuter && steps % kStageSteps != 0) {
      shared.full[cursor.stage].wait(cursor.phase);
#pragma unroll 1
      for (int step = 0; step < steps % kStageSteps; ++step) {
        cute::warpgroup_arrive();
        multiply<kForm>(shared.stages[cursor.stage], half, step, sums, kEverySum);
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<0>();
        pin(sums);
      }
      release(cursor.stage);
      cursor.advance();
    }

    if (row >= now.m_end || (steps == 0 && problem.accumulate && !problem.seed.present())) continue;
    if (kOuter && problem.scale != nullptr) {
      const float scale = *problem.scale;
#pragma unroll
      for (float& sum : sums) sum *= scale;
    }
    store<Out>(arguments, shared.outgoing[warp], row, now.n, kOuter ? now.group : 0, sums);
  }
  cute::tma_store_wait<0>();
}

template <Form kForm, class Out>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    sm90_product(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(kConsumerWarps * (arguments.sharing == Sharing::none ? 1 : 2));
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();
  if (threadIdx.x < kWarpgroup) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (threadIdx.x == 0) produce<kForm>(arguments, shared);
    __syncwarp();
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    consume<kForm, Out>(arguments, shared);
  }
  // A block must outlive its partner's last arrival on its barriers.
  cute::cluster_sync();
}

Sharing sharing_for(const Problem& problem) {
  const int64_t down = ceil_div(problem.m, kTileM);
  // An odd count costs an idle tile in each column.
  if (problem.form == Form::at_b && (down % 2 == 0 || down > 32)) return Sharing::b;
  return ceil_div(problem.n, kTileN) % 2 == 0 ? Sharing::a : Sharing::none;
}

}  // namespace

int64_t sm90_tiles(const Problem& problem) {
  return ceil_div(problem.m, kTileM) * ceil_div(problem.n, kTileN);
}

void run_sm90(const Problem& problem, const Gpu& gpu) {
  const bool outer = problem.form == Form::at_b;
  const Arguments arguments{.a = tensor_map(problem.a, 1, kBox),
                            .b = tensor_map(problem.b, outer ? 1 : problem.groups, kBox),
                            .out = tensor_map(problem.out, outer ? problem.groups : 1, kWarpRows),
                            .problem = problem,
                            .sharing = sharing_for(problem)};
  auto kernel =
      problem.form == Form::a_bt ? sm90_product<Form::a_bt, BFloat16> : sm90_product<Form::a_b, BFloat16>;
  if (outer)
    kernel = problem.out.dtype == DType::f32 ? sm90_product<Form::at_b, float>
                                             : sm90_product<Form::at_b, BFloat16>;
  const unsigned cluster = arguments.sharing == Sharing::none ? 1 : 2;
  launch(gpu, kernel,
         {dim3(gpu.multiprocessors / cluster * cluster), 3 * kWarpgroup, sizeof(Shared), cluster}, arguments);
}

}  // namespace tigon
