// What the Hopper products share. Blocks are persistent. One warpgroup feeds a four-stage pipeline, and two
// each multiply 64 x 256 of a tile. Every warp stores its own 16 rows. Blocks come in pairs whose tiles share
// an operand, and each loads half of it for both.
#pragma once

#include "core/sm90.cuh"

namespace tigon::sm90 {

constexpr int kTileM = 128;
constexpr int kTileN = 256;
constexpr int kBox = kBoxCols;  // Operands arrive in square boxes, and a stage is one box deep.
constexpr int kBoxBytes = kBox * kBoxRowBytes;
constexpr int kStageSteps = kBox / kStep;
constexpr int kStages = 4;
constexpr int kPairBlocks = 2;
constexpr int kConsumerWarps = 8;
constexpr int kProductThreads = 3 * kWarpgroup;
constexpr int kSums = kTileN / 2;  // a thread

struct Stage {
  char a[kTileM / kBox][kBoxBytes];
  char b[kTileN / kBox][kBoxBytes];
};

struct Shared {
  Stage stages[kStages];
  char outgoing[kConsumerWarps][2][kWarpRows * kBoxRowBytes];
  TransferBarrier full[kStages];
  Barrier empty[kStages];
};

// One thread drives the copy engine. If rows are gathered, its whole warpgroup runs the same code to help.
template <bool kGathers>
class Producer {
 public:
  __device__ explicit Producer(Shared& shared) : shared_(shared) {}

  // Once the next stage is free, one thread calls fill(stage, barrier), which must bring exactly `bytes`
  // through the copy engine, and all call gather(stage).
  template <class Fill, class Gather>
  __device__ __forceinline__ void send(uint32_t bytes, const Fill& fill, const Gather& gather) {
    Stage& stage = shared_.stages[cursor_.stage];
    TransferBarrier& full = shared_.full[cursor_.stage];
    shared_.empty[cursor_.stage].wait(cursor_.phase ^ 1);
    if (!kGathers || threadIdx.x == 0) {
      full.arrive_and_expect_tx(bytes);
      fill(stage, full);
    }
    if constexpr (kGathers) {
      __syncwarp();
      gather(stage);
      cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&full));
    }
    cursor_.advance();
  }

  template <class Fill>
  __device__ __forceinline__ void send(uint32_t bytes, const Fill& fill) {
    send(bytes, fill, [](Stage&) {});
  }

 private:
  Shared& shared_;
  Cursor<kStages> cursor_;
};

// One warp's end of the pipeline.
class Consumer {
 public:
  __device__ explicit Consumer(Shared& shared)
      : shared_(shared),
        warp_(__shfl_sync(kAllLanes, (threadIdx.x - kWarpgroup) / kWarpSize, 0)) {}

  __device__ int first_row() const { return warp_ * kWarpRows; }

  // Adds `steps` steps to the sums. Each flag says whether that operand is stored with K last.
  template <bool kAKLast, bool kBKLast, bool kWholeStages>
  __device__ __forceinline__ void multiply(int steps, float (&sums)[kSums]) {
    constexpr auto kEverySum = std::make_index_sequence<kSums>{};
    pin(sums);
    // ptxas serialises all products if a branch, or a loop that may not run, lies among those in flight.
    if (steps >= kStageSteps) {
      int held = -1;
#pragma unroll 1
      for (int left = steps / kStageSteps; left > 0; --left, cursor_.advance()) {
        const Stage& stage = await();
        cute::warpgroup_arrive();
#pragma unroll
        for (int step = 0; step < kStageSteps; ++step) issue<kAKLast, kBKLast>(stage, step, sums, kEverySum);
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (held >= 0) release(held);
        held = cursor_.stage;
      }
      cute::warpgroup_wait<0>();
      pin(sums);
      release(held);
    }
    if (kWholeStages || steps % kStageSteps == 0) return;
    receive([&](const Stage& stage) {
#pragma unroll 1
      for (int step = 0; step < steps % kStageSteps; ++step) {
        cute::warpgroup_arrive();
        issue<kAKLast, kBKLast>(stage, step, sums, kEverySum);
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<0>();
        pin(sums);
      }
    });
  }

  template <class Read>
  __device__ __forceinline__ void receive(const Read& read) {
    read(await());
    __syncwarp();
    release(cursor_.stage);
    cursor_.advance();
  }

  __device__ __forceinline__ void skip(int stages) {
#pragma unroll 1
    for (; stages > 0; --stages) receive([](const Stage&) {});
  }

  // Calls write(box) on a free box of 16 rows, then stores that, or adds it, at (col, row, layer).
  template <class Write>
  __device__ __forceinline__ void send(const CUtensorMap& map, int col, int row, int layer, bool adds,
                                       const Write& write) {
    char* box = shared_.outgoing[warp_][next_box_];
    next_box_ ^= 1;
    if (WarpTeam::lane() == 0) cute::tma_store_wait<1>();
    __syncwarp();
    write(box);
    cute::tma_store_fence();
    __syncwarp();
    if (WarpTeam::lane() != 0) return;
    if (adds) {
      cute::SM90_TMA_REDUCE_ADD_3D::copy(&map, box, col, row, layer);
    } else {
      cute::SM90_TMA_STORE_3D::copy(&map, box, col, row, layer);
    }
    cute::tma_store_arrive();
  }

  __device__ __forceinline__ void send(const CUtensorMap& map, int col, int row, int layer, bool adds,
                                       const uint32_t (&pairs)[kBox / 4]) {
    send(map, col, row, layer, adds, [&](char* box) {
#pragma unroll
      for (int c = 0; c < kBox; c += 16) store_piece(box, c, pairs + c / 4);
    });
  }

  // The warp's whole strip, as bf16 or fp32.
  template <class Out>
  __device__ __forceinline__ void send_all(const CUtensorMap& map, int col, int row, int layer, bool adds,
                                           const float (&sums)[kSums]) {
    constexpr int kCols = kBoxRowBytes / sizeof(Out);
    const int lane = WarpTeam::lane();
#pragma unroll
    for (int c = 0; c < kTileN; c += kCols) {
      const float* s = sums + c / 2;
      if constexpr (sizeof(Out) == 2) {
        uint32_t pairs[kCols / 4];
        sm90::narrow(s, pairs);
        send(map, col + c, row, layer, adds, pairs);
      } else {
        send(map, col + c, row, layer, adds, [&](char* box) {
#pragma unroll
          for (int i = 0; i < kCols / 4; ++i) {
            char* place = swizzled(box, lane / 4 + i % 2 * 8, (i / 2 * 8 + lane % 4 * 2) * 4);
            *reinterpret_cast<float2*>(place) = {s[2 * i], s[2 * i + 1]};
          }
        });
      }
    }
  }

 private:
  __device__ Stage& await() {
    shared_.full[cursor_.stage].wait(cursor_.phase);
    return shared_.stages[cursor_.stage];
  }

  __device__ void release(int stage) {
    shared_.empty[stage].arrive(WarpTeam::lane(), WarpTeam::lane() < kPairBlocks);
  }

  template <bool kKLast>
  static __device__ uint64_t slice(const char* boxes, int step) {
    return describe(boxes + step * kStep * (kKLast ? 2 : kBoxRowBytes), kKLast ? 16 : kBoxBytes);
  }

  template <bool kAKLast, bool kBKLast, size_t... kIndex>
  __device__ __forceinline__ void issue(const Stage& stage, int step, float (&sums)[kSums],
                                        std::index_sequence<kIndex...>) {
    using Mma = gmma::MMA_64x256x16_F32BF16BF16_SS<kAKLast ? gmma::Major::K : gmma::Major::MN,
                                                   kBKLast ? gmma::Major::K : gmma::Major::MN>;
    Mma::fma(slice<kAKLast>(stage.a[warp_ / 4], step), slice<kBKLast>(stage.b[0], step), sums[kIndex]...);
  }

  Shared& shared_;
  int warp_;
  int next_box_ = 0;
  Cursor<kStages> cursor_;
};

// A kernel's body.
template <bool kGathers, class Produce, class Consume>
__device__ __forceinline__ void run_pipeline(const Produce& produce, const Consume& consume) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].init(kGathers ? 1 + kWarpgroup : 1);
    shared.empty[threadIdx.x].init(kConsumerWarps * kPairBlocks);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();
  await_inputs();
  if (threadIdx.x < kWarpgroup) {
    cutlass::arch::warpgroup_reg_dealloc<kGathers ? 56 : 40>();
    if (kGathers || threadIdx.x == 0) produce(Producer<kGathers>(shared));
    __syncwarp();
  } else {
    cutlass::arch::warpgroup_reg_alloc<kGathers ? 224 : 232>();
    consume(Consumer(shared));
    cute::tma_store_wait<0>();
  }
  // A block must outlive its partner's last arrival on its barriers.
  cute::cluster_sync();
}

inline Grid pipeline_grid(const Gpu& gpu) {
  return {dim3(gpu.multiprocessors / kPairBlocks * kPairBlocks), kProductThreads, sizeof(Shared), kPairBlocks,
          /*starts_early=*/true};
}

}  // namespace tigon::sm90
