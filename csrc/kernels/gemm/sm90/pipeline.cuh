// The warp-specialized pipeline that all Hopper GEMMs share. Blocks are persistent. One producer warpgroup
// fills four stages, and two consumer warpgroups each accumulate 64 x 256 of a tile. Every consumer warp runs
// the epilogue of its own 16 rows during the next tile's main loop. Where the tiles of a cluster's two blocks
// share an operand, each block multicasts half of it to both.
#pragma once

#include <tuple>

#include "kernels/gemm/sm90/staging.cuh"

namespace tigon::sm90 {

constexpr int kTileM = 128;
constexpr int kTileN = 256;
constexpr int kBox = kBoxCols;  // Operands arrive in square TMA boxes, and a stage spans one box in K.
constexpr int kBoxBytes = kBox * kBoxRowBytes;
constexpr int kStageSteps = kBox / kWgmmaK;
constexpr int kStages = 4;
constexpr int kClusterSize = 2;
constexpr int kConsumerWarps = 8;
constexpr int kGemmThreads = 3 * kWarpgroup;
constexpr int kAccumulators = kTileN / 2;  // for each consumer thread

// Returns how many of a tile's boxes start within the `remaining` rows or columns. The others are not loaded,
// because their results are never read, and TMA fills zeros more slowly than it loads data.
inline __device__ int boxes_within(int remaining, int tile) {
  return (max(0, min(remaining, tile)) + kBox - 1) / kBox;
}

struct Stage {
  char a[kTileM / kBox][kBoxBytes];
  char b[kTileN / kBox][kBoxBytes];
};

// Passes what the producer has looked up about a tile to the consumers, along with the tile's first stage.
// The consumers could look it up themselves, but no MMA would run meanwhile. A TileInfo must begin with an
// int, which is negative only after the last tile.
class TileInfoQueue {
 public:
  template <class TileInfo>
  __device__ __forceinline__ void write(const PipelineState<kStages>& state, const TileInfo& info) {
    static_assert(sizeof(TileInfo) <= sizeof(Slot));
    compiler_barrier();
    reinterpret_cast<TileInfo&>(slots_[state.phase][state.stage]) = info;
    compiler_barrier();
  }

  template <class TileInfo>
  __device__ __forceinline__ TileInfo read(const PipelineState<kStages>& state) const {
    compiler_barrier();
    const TileInfo info = reinterpret_cast<const TileInfo&>(slots_[state.phase][state.stage]);
    compiler_barrier();
    return info;
  }

 private:
  // CUTLASS's barriers do not tell the compiler that they order memory.
  static __device__ __forceinline__ void compiler_barrier() { asm volatile("" ::: "memory"); }

  struct alignas(16) Slot {
    char bytes[32];
  };
  Slot slots_[2][kStages];  // Each phase has its own slots, so one can be written before its stage is free.
};

// Every work item that a scheduler broadcasts fills at least one stage, and a producer looks at most two
// items ahead. So the pipeline keeps a cluster's producer threads within kStages + 3 items of each other.
constexpr int kWorkItemSlots = 2 * kStages;

struct SharedStorage {
  Stage stages[kStages];
  char staging_boxes[kConsumerWarps][2 * kStripBytes];
  TransactionBarrier staging_full[kConsumerWarps];
  TransactionBarrier full[kStages];
  Barrier empty[kStages];
  TileInfoQueue tile_infos;
  uint64_t work_items[kWorkItemSlots];  // each has the scheduler's round in its high half
};

inline __device__ SharedStorage& shared_storage() {
  extern __shared__ __align__(1024) char memory[];
  return *reinterpret_cast<SharedStorage*>(memory);
}

// One thread issues the TMA loads. If rows are gathered, its whole warpgroup runs this code to share the
// copies.
template <bool kGathers>
class Producer {
 public:
  __device__ explicit Producer(SharedStorage& shared) : shared_(shared) {}

  // Waits until the next stage is free. One thread then calls fill(stage, barrier), which must load exactly
  // `bytes` with TMA, and all threads call gather(stage).
  template <class Fill, class Gather>
  __device__ __forceinline__ void issue_loads(uint32_t bytes, const Fill& fill, const Gather& gather) {
    Stage& stage = shared_.stages[state_.stage];
    TransactionBarrier& full = shared_.full[state_.stage];
    shared_.empty[state_.stage].wait(state_.phase ^ 1);
    if constexpr (!kGathers) {
      full.arrive_and_expect_tx(bytes);
      fill(stage, full);
    } else {
      // A stage takes as long to issue as its slowest warp, so two warps share this work.
      if (threadIdx.x == 0) full.arrive_and_expect_tx(bytes);
      if (warp_ == 1 && cute::elect_one_sync()) fill(stage, full);
      __syncwarp();
      gather(stage);
      cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&full));
    }
    state_.advance();
  }

  template <class Fill>
  __device__ __forceinline__ void issue_loads(uint32_t bytes, const Fill& fill) {
    issue_loads(bytes, fill, [](Stage&) {});
  }

  __device__ __forceinline__ void commit_empty_stage() {
    issue_loads(0, [](Stage&, TransactionBarrier&) {});
  }

  // Attaches `info` to the stage that is filled next.
  template <class TileInfo>
  __device__ __forceinline__ void publish_tile_info(const TileInfo& info) {
    if (threadIdx.x < (kGathers ? 1 : kWarpSize)) shared_.tile_infos.write(state_, info);
  }

  __device__ __forceinline__ void publish_end() {
    publish_tile_info(-1);
    commit_empty_stage();
  }

 private:
  SharedStorage& shared_;
  PipelineState<kStages> state_;
  int warp_ = kGathers ? __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0) : 0;
};

template <bool kKMajor>
__device__ uint64_t operand_descriptor(const char* boxes, int step) {
  return smem_descriptor(boxes, kKMajor ? 16 : kBoxBytes) +
         step * kWgmmaK * (kKMajor ? 2 : kBoxRowBytes) / 16;
}

// Each flag says whether that operand is K-major. The MMA spans kBoxes of the stage's boxes of B.
template <bool kAKMajor, bool kBKMajor, int kBoxes = kTileN / kBox>
struct Bf16Mma {
  static constexpr gmma::Major kA = kAKMajor ? gmma::Major::K : gmma::Major::MN;
  static constexpr gmma::Major kB = kBKMajor ? gmma::Major::K : gmma::Major::MN;
  using Mma = std::tuple_element_t<
      kBoxes - 1,
      std::tuple<gmma::MMA_64x64x16_F32BF16BF16_SS<kA, kB>, gmma::MMA_64x128x16_F32BF16BF16_SS<kA, kB>,
                 gmma::MMA_64x192x16_F32BF16BF16_SS<kA, kB>, gmma::MMA_64x256x16_F32BF16BF16_SS<kA, kB>>>;

  int first_box = 0;

  template <int kCount>
  __device__ __forceinline__ void run(const Stage& stage, int strip, int step, bool accumulate,
                                      float (&acc)[kCount]) const {
    issue_wgmma<Mma>(operand_descriptor<kAKMajor>(stage.a[strip], step),
                     operand_descriptor<kBKMajor>(stage.b[first_box], step), accumulate, acc);
  }
};

// Issues a stage's first K steps as one wgmma group.
template <int kSteps = kStageSteps, class Step, int kCount>
__device__ __forceinline__ void issue_steps(const Step& mma, const Stage& stage, int strip, bool accumulate,
                                            float (&acc)[kCount]) {
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) mma.run(stage, strip, step, accumulate || step > 0, acc);
  cute::warpgroup_commit_batch();
}

// Issues one stage of a main loop. A Step whose stages differ overloads this.
template <class Step>
__device__ __forceinline__ void issue_stage(const Step& mma, const Stage& stage, int /*index*/, int strip,
                                            bool accumulate, float (&acc)[kAccumulators]) {
  issue_steps(mma, stage, strip, accumulate, acc);
}

template <class Epilogue>
concept RepeatedEpilogue = requires {
  Epilogue::kRepeats;
};

template <class Epilogue>
constexpr int kAllPieces = Epilogue::kPieces;
template <RepeatedEpilogue Epilogue>
constexpr int kAllPieces<Epilogue> = Epilogue::kRepeats* Epilogue::kPieces;

// One consumer warp's side of the pipeline. The epilogues are in epilogues.cuh.
class Consumer {
 public:
  __device__ explicit Consumer(SharedStorage& shared)
      : shared_(shared),
        warp_(__shfl_sync(kAllLanes, (threadIdx.x - kWarpgroup) / kWarpSize, 0)),
        staging_(shared.staging_boxes[warp_], shared.staging_full[warp_]) {}

  __device__ int first_row() const { return warp_ * kWarpRows; }

  // Reads the info that is attached to the next stage. Returns false after the last tile.
  template <class TileInfo>
  __device__ __forceinline__ bool read_tile_info(TileInfo& info) {
    wait_until_full();
    info = shared_.tile_infos.read<TileInfo>(state());
    return *reinterpret_cast<const int*>(&info) >= 0;
  }

  // Runs `steps` K steps, which overwrite `acc` unless `accumulate` is set, and overlaps them with the
  // previous tile's epilogue. Its pieces are spread over the whole loop, and the two warpgroups take turns,
  // so that one feeds the tensor cores while the other runs a piece. ptxas serializes all wgmmas if any wgmma
  // or wait may be skipped while others are in flight.
  template <class Step, bool kWholeStages, class Epilogue>
  __device__ __forceinline__ void mainloop(int steps, bool accumulate, float (&acc)[kAccumulators],
                                           Epilogue& epilogue, Step mma = {}) {
    constexpr int kPieces = kAllPieces<Epilogue>;
    const int stages = steps / kStageSteps;
    if (stages < min(2, kPieces)) finish_epilogue(epilogue);
    if (stages > 0) {
      int piece = has_pending_epilogue_ ? 0 : kPieces;
      int credit = -strip() * stages / 2;  // A stage earns kPieces, and a piece costs `stages`.
      fence_registers(acc);
#pragma unroll 1
      for (int index = 0; index < stages; ++index) {
        issue_stage(mma, wait_until_full(), index, strip(), accumulate, acc);
        cute::warpgroup_wait<1>();
        if (index > 0) release_previous();
        ++position_;
        accumulate = true;
#pragma unroll 1
        for (credit += kPieces; credit > 0 && piece < kPieces; credit -= stages) run_piece(epilogue, piece++);
      }
      cute::warpgroup_wait<0>();
      fence_registers(acc);
      release_previous();
    }
    has_pending_epilogue_ = false;
    if constexpr (!kWholeStages) mainloop_tail<Step>(steps % kStageSteps, accumulate, acc);
  }

  // Calls body(stage, strip) on the next stage. The body must wait for the wgmmas that it issues.
  template <class Body>
  __device__ __forceinline__ void consume_stage(const Body& body) {
    body(wait_until_full(), strip());
    ++position_;
    release_previous();
  }

  // Hands the accumulators to the epilogue. The whole warpgroup must call this, after `mainloop`.
  template <class Epilogue>
  __device__ __forceinline__ void begin_epilogue(Epilogue& epilogue, const float (&acc)[kAccumulators],
                                                 TileCoord strip) {
    epilogue.begin(staging_, acc, strip);
    has_pending_epilogue_ = true;
  }

  // Runs the pending epilogue, if there is one, without overlapping it with MMAs.
  template <class Epilogue>
  __device__ __forceinline__ void finish_epilogue(Epilogue& epilogue) {
#pragma unroll 1
    for (int repeat = 0; has_pending_epilogue_ && repeat * Epilogue::kPieces < kAllPieces<Epilogue>;
         ++repeat) {
#pragma unroll
      for (int piece = 0; piece < Epilogue::kPieces; ++piece) run_piece(epilogue, repeat, piece);
    }
    has_pending_epilogue_ = false;
  }

  __device__ __forceinline__ void skip_stages(int stages) {
#pragma unroll 1
    for (; stages > 0; --stages) consume_stage([](const Stage&, int) { __syncwarp(); });
  }

 private:
  // Returns which of the stage's boxes of A this warpgroup multiplies.
  __device__ int strip() const { return warp_ / 4; }

  template <class Epilogue>
  __device__ __forceinline__ void run_piece(Epilogue& epilogue, unsigned index) {
    if constexpr (RepeatedEpilogue<Epilogue>) {
      run_piece(epilogue, index / Epilogue::kPieces, index % Epilogue::kPieces);
    } else {
      run_piece(epilogue, 0, index);
    }
  }

  // Finds the piece by bisection.
  template <class Epilogue, int kFirst = 0, int kCount = Epilogue::kPieces>
  __device__ __forceinline__ void run_piece(Epilogue& epilogue, int repeat, int piece) {
    if constexpr (kCount > 1) {
      if (piece < kFirst + kCount / 2)
        return run_piece<Epilogue, kFirst, kCount / 2>(epilogue, repeat, piece);
      run_piece<Epilogue, kFirst + kCount / 2, kCount - kCount / 2>(epilogue, repeat, piece);
    } else if constexpr (RepeatedEpilogue<Epilogue>) {
      epilogue.template run<kFirst>(staging_, repeat);
    } else if constexpr (kCount == 1) {
      epilogue.template run<kFirst>(staging_);
    }
    if constexpr (kCount == 1) __syncwarp();
  }

  template <class Step>
  __device__ __forceinline__ void mainloop_tail(int steps, bool accumulate, float (&acc)[kAccumulators]) {
    if (!accumulate) {
#pragma unroll
      for (int i = 0; i < kAccumulators; ++i) acc[i] = 0.0F;
    }
    if (steps == 0) return;
    consume_stage([&](const Stage& stage, int strip) TIGON_INLINE_LAMBDA {
      fence_registers(acc);
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        cute::warpgroup_arrive();
        Step{}.run(stage, strip, step, true, acc);
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<0>();
        fence_registers(acc);
      }
    });
  }

  __device__ PipelineState<kStages> state() const {
    return {static_cast<int>(position_ % kStages), position_ / kStages % 2};
  }

  __device__ Stage& wait_until_full() {
    // A reduction's result is known to be uniform, so the descriptors are computed once a warp.
    const uint32_t stage = __reduce_max_sync(kAllLanes, position_ % kStages);
    shared_.full[state().stage].wait(state().phase);
    return shared_.stages[stage];
  }

  __device__ void release_previous() {
    shared_.empty[(position_ - 1) % kStages].arrive(WarpTeam::lane(), WarpTeam::lane() < kClusterSize);
  }

  SharedStorage& shared_;
  int warp_;
  StagingBuffer staging_;
  uint32_t position_ = 0;  // counts the stages consumed, in one register
  bool has_pending_epilogue_ = false;
};

// The body of a GEMM kernel. With several producer warps, the first thread of each loads its own part of
// every stage. With kWholeWarp, all lanes run `produce`, which must elect the one that loads.
template <bool kGathers, int kProducerWarps = 1, bool kWholeWarp = false, class Produce, class Consume>
__device__ __forceinline__ void run_pipeline(const Produce& produce, const Consume& consume) {
  static_assert(kProducerWarps == 1 || kProducerWarps == kWarpgroup / kWarpSize);
  constexpr int kRegisters = 3 * 168;  // the sum over one thread of each warpgroup
  constexpr int kProducerRegisters = kProducerWarps == 1 ? 40 : 72;
  SharedStorage& shared = shared_storage();
  if (threadIdx.x < kWorkItemSlots) shared.work_items[threadIdx.x] = 0;
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].init(kGathers ? 1 + kWarpgroup : kProducerWarps);
    shared.empty[threadIdx.x].init(kConsumerWarps * kClusterSize);
  }
  if (threadIdx.x < kConsumerWarps) {
    shared.staging_full[threadIdx.x].init(1);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();
  // In this order, the next kernel may assume that every kernel before this one has finished.
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
  if (threadIdx.x < kWarpgroup) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    // With an election, ptxas knows that one thread issues each TMA load, and wraps no loop around it.
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
    if (kGathers || (warp < kProducerWarps && (kWholeWarp || cute::elect_one_sync())))
      produce(Producer<kGathers>(shared));
    __syncwarp();
  } else {
    cutlass::arch::warpgroup_reg_alloc<(kRegisters - kProducerRegisters) / 2>();
    consume(Consumer(shared));
    cute::tma_store_wait<0>();
  }
  // A block must not exit before the other block of its cluster has last arrived on its barriers.
  cute::cluster_sync();
}

}  // namespace tigon::sm90
