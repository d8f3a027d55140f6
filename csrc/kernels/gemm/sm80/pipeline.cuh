// The main loop of the grouped GEMMs for sm_80 and later. One persistent block on each SM runs tiles of 128 x
// 256 through four cp.async stages, and each of its eight warps accumulates 64 x 64. Smaller tiles would be
// bound by L2 bandwidth, and smaller warp tiles by shared memory bandwidth.
//
// An epilogue provides:
//   Shared                         the shared memory that it needs
//   prefetch(tile)                 called a few stages before the tile ends
//   run(shared, warp_tile, acc)    called by every warp, even one that lies outside the output
#pragma once

#include "kernels/gemm/sm80/producers.cuh"

namespace tigon::sm80 {

constexpr int kStages = 4;
constexpr int kWarpsN = kTileN / kWarpTile;
constexpr int kABytes = kTileM * kTileK * kElementBytes;
constexpr int kStageBytes = (kTileM + kTileN) * kTileK * kElementBytes;
constexpr int kSharedBytes = kPortableCapabilities.shared_bytes;

// A thread's accumulators, indexed by block of 16 rows, by block of 8 columns, and then in mma's layout.
using Accumulators = float[kAtoms][2 * kAtoms][4];

// Shows the compiler that all lanes have the same value, so that it can use uniform registers and branches.
inline __device__ int uniform(int value) { return __reduce_max_sync(kAllLanes, value); }

struct WarpTile {
  Tile tile;
  unsigned thread = opaque_thread_idx();

  // Warps are assigned to the SM's four schedulers round-robin. This mapping puts the warps of one row, and
  // those of one column, on different schedulers, so a tile that is only partly inside the output takes less
  // time.
  static __device__ int warp_m(unsigned thread) { return thread / kWarpSize / kWarpsN; }
  static __device__ int warp_n(unsigned thread) { return (thread / kWarpSize + warp_m(thread)) % kWarpsN; }

  __device__ int m() const { return tile.m + warp_m(thread) * kWarpTile; }
  __device__ int n() const { return tile.n + warp_n(thread) * kWarpTile; }
  __device__ bool is_inside(const Problem& problem) const {
    return __all_sync(kAllLanes, m() < tile.m_end && n() < problem.n);
  }

  // In the epilogue, a thread has eight rows. In each row, it has one vector of 8 columns in each half of the
  // warp's 64 columns.
  __device__ int thread_row(int row) const { return row * 8 + thread % kWarpSize / 4; }
  __device__ int thread_col(int half) const { return half * kWarpTile / 2 + thread % 4 * kVector; }
};

template <class T, class Producer, class Epilogue>
class Pipeline {
  using Scratch = typename Epilogue::Shared;
  static constexpr int kMaxListedTiles =
      (kSharedBytes - kStages * kStageBytes - sizeof(Scratch)) / sizeof(Tile) - 1;
  static_assert(kMaxListedTiles < kThreads);

  struct Shared {
    char stages[kStages][kStageBytes];
    Tile tiles[kMaxListedTiles + 1];
    Scratch scratch;
  };
  static_assert(sizeof(Shared) <= kSharedBytes);

  // A warp's operand fragments for 16 elements of K.
  struct Fragments {
    uint32_t a[kAtoms][4];
    uint32_t b[kAtoms][4];
  };

 public:
  // Each thread looks up one tile and lists it in shared memory, so that the main loop never stalls to search
  // the groups.
  static __device__ __forceinline__ void run(const Problem& problem, const Epilogue& epilogue) {
    extern __shared__ __align__(128) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    for (int first = 0, count = kMaxListedTiles; count == kMaxListedTiles; first += kMaxListedTiles) {
      Tile tile;
      const bool found = threadIdx.x < kMaxListedTiles &&
                         StaticTileScheduler<kTileM, kTileN>(problem).next(tile, first + threadIdx.x + 1);
      if (threadIdx.x <= kMaxListedTiles)
        shared.tiles[threadIdx.x] = found ? tile : Tile{.m = problem.m, .n = problem.n};
      count = __syncthreads_count(found);
      if (count > 0) Pipeline(problem, epilogue, shared, count).run_tiles();
    }
  }

 private:
  __device__ __forceinline__ Pipeline(const Problem& problem, const Epilogue& epilogue, Shared& shared,
                                      int count)
      : problem_(problem),
        epilogue_(epilogue),
        shared_(shared),
        tiles_{shared.tiles, count},
        producer_(tiles_) {}

  __device__ __forceinline__ void run_tiles() {
    producer_.prefetch_indices(problem_, tiles_);
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) {
      open_segment();
      rotate_stages();
      copy_stage();
    }
#pragma unroll 1
    for (int index = 0; index < tiles_.count; ++index) {
      const Tile& tile = shared_.tiles[index];
      const int steps = uniform(Producer::stages_of(problem_, tile));
      Accumulators acc = {};
      if (WarpTile{tile}.is_inside(problem_)) {
        mainloop(acc, steps, Producer::has_half_stage(tile));
      } else {
#pragma unroll 1
        for (int step = 0; step < steps; ++step) {
          open_segment();
          begin_step();
          copy_stage();
        }
      }
      epilogue_.run(shared_.scratch, WarpTile{tile}, acc);
      __syncwarp();
    }
    wait_for_copies<0>();
    __syncthreads();
  }

  // Each K slice of a stage is loaded into registers during the MMAs of the previous slice. So a step begins
  // with the previous step's remaining MMAs, which hide the latency of its first fragment loads.
  __device__ __forceinline__ void mainloop(Accumulators& acc, int steps, bool has_half_stage) {
    static_assert(kTileK == 2 * kAtom);
    Fragments fragments[2];
    const auto step = [&](bool is_first) {
      begin_step();
#pragma unroll
      for (int slice = 0; slice < 2; ++slice) {
#pragma unroll
        for (int atom = 0; atom < kAtoms; ++atom) {
          if (atom < kAtoms / 2) {
            load(fragments[slice], 2 * atom, slice);
            load(fragments[slice], 2 * atom + 1, slice);
          }
          if (slice == 1 || !is_first) mma_row(acc, fragments[1 - slice], atom);
          // Fragment loads would queue behind the copies, so the copies come last.
          if (slice == 1 && atom > 0) {
            copy(2 * atom - 2);
            copy(2 * atom - 1);
          }
        }
      }
      end_copies();
    };
    open_segment();
    step(true);
    --stages_left_;
    // The inner loop has no branch, so that MMAs can hide all of its other instructions.
#pragma unroll 1
    for (int left = steps - 1; left > 0;) {
      open_segment();
      const int count = uniform(smaller(left, stages_left_));
      left -= count;
      stages_left_ -= count;
#pragma unroll Producer::kUnroll
      for (int i = 0; i < count; ++i) step(false);
    }
    if (__all_sync(kAllLanes, has_half_stage)) return;
#pragma unroll
    for (int atom = 0; atom < kAtoms; ++atom) mma_row(acc, fragments[1], atom);
  }

  __device__ __forceinline__ void load(Fragments& fragments, int atom, int slice) const {
    reader_a_.load(fragments.a[atom], read_stage_, atom, slice);
    reader_b_.load(fragments.b[atom], read_stage_ + kABytes, atom, slice);
  }

  // The MMAs run in serpentine order, so that each reuses an operand of the one before it.
  static __device__ __forceinline__ void mma_row(Accumulators& acc, const Fragments& fragments, int i) {
#pragma unroll
    for (int position = 0; position < 2 * kAtoms; ++position) {
      const int j = i % 2 == 0 ? position : 2 * kAtoms - 1 - position;
      const uint32_t* b = fragments.b[j / 2] + j % 2 * 2;
      mma<T>(acc[i][j], fragments.a[i], b[0], b[1]);
    }
  }

  // After the barrier, the next stage has arrived, and every warp has read the stage that is overwritten
  // next.
  __device__ __forceinline__ void begin_step() {
    rotate_stages();
    wait_for_copies<kStages - 2>();
    // Warps outside the output arrive from a separate loop, which __syncthreads does not allow.
    __barrier_sync(0);
  }

  __device__ __forceinline__ void rotate_stages() {
    const uint32_t first = shared_address(shared_.stages);
    write_stage_ = read_stage_;
    read_stage_ = read_stage_ == first + (kStages - 1) * kStageBytes ? first : read_stage_ + kStageBytes;
  }

  // Advances the producer if it has finished its segment. There are two branches because within one, the
  // compiler would load the indices into temporary registers, and stall on them at once in order to move
  // them.
  __device__ __forceinline__ void open_segment() {
    const bool opens = stages_left_ == 0;
    if (opens)
      stages_left_ = producer_.open(problem_, tiles_, [&](const Tile& tile) { epilogue_.prefetch(tile); });
    if (__any_sync(kAllLanes, opens)) producer_.prefetch_indices(problem_, tiles_);
  }

  static constexpr int kPassesA = Producer::LoaderA::kPasses;
  static constexpr int kPasses = kPassesA + Producer::LoaderB::kPasses;
  static_assert(kPasses == 2 * (kAtoms - 1));

  __device__ __forceinline__ void copy(int pass) const {
    pass < kPassesA ? producer_.a.copy(write_stage_, pass)
                    : producer_.b.copy(write_stage_ + kABytes, pass - kPassesA);
  }

  __device__ __forceinline__ void end_copies() {
    commit_copies();
    producer_.a.advance();
    producer_.b.advance();
  }

  __device__ __forceinline__ void copy_stage() {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) copy(pass);
    end_copies();
    --stages_left_;
  }

  const Problem& problem_;
  const Epilogue& epilogue_;
  Shared& shared_;
  const TileList tiles_;
  Producer producer_;
  const FragmentReader<kTileM, Producer::kAKMajor, true> reader_a_{WarpTile::warp_m(threadIdx.x) * kWarpTile};
  const FragmentReader<kTileN, Producer::kBKMajor, false> reader_b_{WarpTile::warp_n(threadIdx.x) *
                                                                    kWarpTile};
  uint32_t read_stage_ = shared_address(shared_.stages);
  uint32_t write_stage_ = 0;
  int stages_left_ = 0;  // the stages that remain in the producer's segment
};

inline Grid pipeline_grid(const Gpu& gpu) { return {dim3(gpu.multiprocessors), kThreads, kSharedBytes}; }

}  // namespace tigon::sm80
