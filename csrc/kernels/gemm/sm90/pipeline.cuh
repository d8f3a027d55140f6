// What the Hopper products share. Blocks are persistent. One warpgroup feeds a four-stage pipeline, and two
// each multiply 64 x 256 of a tile. Every warp finishes its own 16 rows, while the next tile is multiplied.
// Blocks come in pairs whose tiles share an operand, and each loads half of it for both.
#pragma once

#include "kernels/gemm/sm90/staging.cuh"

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

// How many of a tile's boxes start within `room`. The others are left unloaded, since nothing reads what
// comes of them, and the copy engine is slower to make zeros than to bring values.
inline __device__ int boxes_within(int room, int tile) { return (max(0, min(room, tile)) + kBox - 1) / kBox; }

struct Stage {
  char a[kTileM / kBox][kBoxBytes];
  char b[kTileN / kBox][kBoxBytes];
};

// What the producer has looked up about a tile. The consumers could look it up too, but no product would run
// meanwhile. A note travels with the tile's first stage. It starts with an int, which only at the end is
// negative.
class Notes {
 public:
  template <class Note>
  __device__ __forceinline__ void write(const PipelineState<kStages>& cursor, const Note& note) {
    static_assert(sizeof(Note) <= sizeof(Slot));
    keep_order();
    reinterpret_cast<Note&>(slots_[cursor.phase][cursor.stage]) = note;
    keep_order();
  }

  template <class Note>
  __device__ __forceinline__ Note read(const PipelineState<kStages>& cursor) const {
    keep_order();
    const Note note = reinterpret_cast<const Note&>(slots_[cursor.phase][cursor.stage]);
    keep_order();
    return note;
  }

 private:
  // CUTLASS's barriers do not tell the compiler that they order memory.
  static __device__ __forceinline__ void keep_order() { asm volatile("" ::: "memory"); }

  struct alignas(16) Slot {
    char bytes[32];
  };
  Slot slots_[2][kStages];  // Two turns of the ring, so that one can be written before its stage is free.
};

struct Shared {
  Stage stages[kStages];
  char outgoing[kConsumerWarps][2 * kStripBytes];
  TransferBarrier arrived[kConsumerWarps];
  TransferBarrier full[kStages];
  Barrier empty[kStages];
  Notes notes;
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

  __device__ __forceinline__ void send_nothing() {
    send(0, [](Stage&, TransferBarrier&) {});
  }

  // For the stage that is sent next.
  template <class Note>
  __device__ __forceinline__ void announce(const Note& note) {
    if (threadIdx.x == 0) shared_.notes.write(cursor_, note);
  }

  __device__ __forceinline__ void announce_end() {
    announce(-1);
    send_nothing();
  }

 private:
  Shared& shared_;
  PipelineState<kStages> cursor_;
};

// One step of a product, 32 bytes deep.
template <class Mma>
__device__ __forceinline__ void issue(uint64_t a, uint64_t b, bool adds, float (&sums)[kSums]) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) TIGON_INLINE_LAMBDA {
    Mma::fma(a, b, sums[kIndex]..., adds ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
  }
  (std::make_index_sequence<kSums>{});
}

template <bool kKLast>
__device__ uint64_t slice(const char* boxes, int step) {
  return smem_descriptor(boxes, kKLast ? 16 : kBoxBytes) + step * kStep * (kKLast ? 2 : kBoxRowBytes) / 16;
}

// Each flag says whether that operand is stored with K last.
template <bool kAKLast, bool kBKLast>
struct Bf16Step {
  static __device__ __forceinline__ void run(const Stage& stage, int strip, int step, bool adds,
                                             float (&sums)[kSums]) {
    using Mma = gmma::MMA_64x256x16_F32BF16BF16_SS<kAKLast ? gmma::Major::K : gmma::Major::MN,
                                                   kBKLast ? gmma::Major::K : gmma::Major::MN>;
    issue<Mma>(slice<kAKLast>(stage.a[strip], step), slice<kBKLast>(stage.b[0], step), adds, sums);
  }
};

// One warp's end of the pipeline. The epilogues are in sm90_epilogues.cuh.
class Consumer {
 public:
  __device__ explicit Consumer(Shared& shared)
      : shared_(shared),
        warp_(__shfl_sync(kAllLanes, (threadIdx.x - kWarpgroup) / kWarpSize, 0)),
        outbox_(shared.outgoing[warp_], shared.arrived[warp_]) {}

  __device__ int first_row() const { return warp_ * kWarpRows; }

  // Of the next stage. False at the end.
  template <class Note>
  __device__ __forceinline__ bool read_note(Note& note) {
    await();
    note = shared_.notes.read<Note>(cursor_);
    return *reinterpret_cast<const int*>(&note) >= 0;
  }

  // Multiplies `steps` steps into the sums, or if it `adds`, onto them, and meanwhile finishes the tile that
  // the epilogue holds.
  // ptxas serialises all products if one of them, or a wait, may be skipped while others are in flight.
  template <class Step, bool kWholeStages, class Epilogue>
  __device__ __forceinline__ void multiply(int steps, bool adds, float (&sums)[kSums], Epilogue& epilogue) {
    int stages = steps / kStageSteps;
    int in_flight = -1;
    const auto start_stage = [&]() TIGON_INLINE_LAMBDA {
      const Stage& stage = await();
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kStageSteps; ++step)
        Step::run(stage, warp_ / 4, step, adds || step > 0, sums);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (in_flight >= 0) release(in_flight);
      in_flight = cursor_.stage;
      cursor_.advance();
      adds = true;
    };
    const auto drain = [&] {
      cute::warpgroup_wait<0>();
      fence_registers(sums);
      release(in_flight);
      in_flight = -1;
    };

    if (Epilogue::kPieces > 0 && holds_ && stages >= Epilogue::kPieces) {
      fence_registers(sums);
      for_each_piece(epilogue, start_stage);
      drain();
      stages -= Epilogue::kPieces;
    } else {
      finish(epilogue);
    }
    holds_ = false;
    if (stages > 0) {
      fence_registers(sums);
#pragma unroll 1
      for (; stages > 0; --stages) start_stage();
      drain();
    }
    if constexpr (!kWholeStages) multiply_part<Step>(steps % kStageSteps, adds, sums);
  }

  // For the whole warpgroup, after `multiply`.
  template <class Epilogue>
  __device__ __forceinline__ void hold(Epilogue& epilogue, const float (&sums)[kSums], Corner strip) {
    epilogue.hold(outbox_, sums, strip);
    holds_ = true;
  }

  // Finishes the tile that is held, with no products beside it.
  template <class Epilogue>
  __device__ __forceinline__ void finish(Epilogue& epilogue) {
    if (holds_) for_each_piece(epilogue, [] {});
  }

  __device__ __forceinline__ void skip(int stages) {
#pragma unroll 1
    for (; stages > 0; --stages, cursor_.advance()) {
      await();
      __syncwarp();
      release(cursor_.stage);
    }
  }

 private:
  template <int kPiece = 0, class Epilogue, class Before>
  __device__ __forceinline__ void for_each_piece(Epilogue& epilogue, const Before& before) {
    if constexpr (kPiece < Epilogue::kPieces) {
      before();
      epilogue.template run<kPiece>(outbox_);
      __syncwarp();
      for_each_piece<kPiece + 1>(epilogue, before);
    }
  }

  template <class Step>
  __device__ __forceinline__ void multiply_part(int steps, bool adds, float (&sums)[kSums]) {
    if (!adds) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] = 0.0F;
    }
    if (steps == 0) return;
    const Stage& stage = await();
    fence_registers(sums);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      cute::warpgroup_arrive();
      Step::run(stage, warp_ / 4, step, true, sums);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      fence_registers(sums);
    }
    release(cursor_.stage);
    cursor_.advance();
  }

  __device__ Stage& await() {
    shared_.full[cursor_.stage].wait(cursor_.phase);
    return shared_.stages[cursor_.stage];
  }

  __device__ void release(int stage) {
    shared_.empty[stage].arrive(WarpTeam::lane(), WarpTeam::lane() < kPairBlocks);
  }

  Shared& shared_;
  int warp_;
  Outbox outbox_;
  PipelineState<kStages> cursor_;
  bool holds_ = false;
};

// A kernel's body. With several senders, the first thread of so many warps sends its own part of every stage.
template <bool kGathers, int kSenders = 1, class Produce, class Consume>
__device__ __forceinline__ void run_pipeline(const Produce& produce, const Consume& consume) {
  static_assert(kSenders == 1 || kSenders == kWarpgroup / kWarpSize);
  constexpr int kRegisters = 3 * 168;  // of one thread in each warpgroup
  constexpr int kProducerRegisters = kSenders == 1 ? 40 : 72;
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].init(kGathers ? 1 + kWarpgroup : kSenders);
    shared.empty[threadIdx.x].init(kConsumerWarps * kPairBlocks);
  }
  if (threadIdx.x < kConsumerWarps) {
    shared.arrived[threadIdx.x].init(1);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();
  wait_for_previous_kernel();
  if (threadIdx.x < kWarpgroup) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    const bool sends = kSenders == 1 ? threadIdx.x == 0 : WarpTeam::lane() == 0;
    if (kGathers || sends) produce(Producer<kGathers>(shared));
    __syncwarp();
  } else {
    cutlass::arch::warpgroup_reg_alloc<(kRegisters - kProducerRegisters) / 2>();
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
