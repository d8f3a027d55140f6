// The epilogues of the Hopper GEMMs. Each warp runs one on its 16 x 256 strip of a tile, in chunks of 64
// columns.
//
// `begin` rounds the accumulators to bf16, which frees their registers for the next tile. The pipeline then
// calls run<0> to run<kPieces - 1>, spread over the next tile's stages. A piece is short enough to hide
// behind one stage's MMAs.
//
// An epilogue with much arithmetic would overflow the instruction cache if each chunk had its own code. So it
// declares kRepeats, and its pieces are run that many times, with the chunk's index as an argument.
#pragma once

#include "kernels/activation/curve.h"
#include "kernels/gemm/sm90/pipeline.cuh"

namespace tigon::sm90 {

constexpr int kChunks = kTileN / kBox;
constexpr int kPairs = kBox / 4;  // the bf16 pairs that a thread holds of one chunk
constexpr int kNoRow = -1;        // marks a warp whose rows are outside the output

struct Results {
  CUtensorMap out;
  CUtensorMap activated;
  CUtensorMap aux;  // an input with the shape of `out`
  int width;        // the width of `activated`, or of `out` if there is no activation
  bool has_out;
  bool has_activated;
  bool has_aux;
  bool accumulates;

  static Results of(const Matrix& out, const Matrix& activated, const Matrix& aux, int64_t width) {
    const auto map = [](const Matrix& matrix) {
      return matrix.present() ? tensor_map(matrix, 1, kWarpRows) : CUtensorMap{};
    };
    return {map(out),      map(activated),      map(aux),     static_cast<int>(width),
            out.present(), activated.present(), aux.present()};
  }
};

// A warp's accumulators, rounded to bf16, which stay in registers until the epilogue has stored them.
struct RoundedStrip {
  const Results& results;
  TileCoord coord;
  uint32_t pairs[kAccumulators / 2];

  __device__ TileCoord at(int chunk, int part = 0) const {
    return {coord.col + chunk * kBox + part * results.width, coord.row, coord.batch};
  }
  __device__ bool has(int chunk) const {
    return coord.row != kNoRow && chunk < coord.chunks && coord.col + chunk * kBox < results.width;
  }
  __device__ __forceinline__ void round_from(const float (&acc)[kAccumulators], TileCoord origin) {
    sm90::narrow(acc, pairs);
    coord = origin;
  }
  // Moves the next chunks' pairs to the front, because registers cannot be indexed at run time.
  template <int kCount>
  __device__ __forceinline__ void pop_chunks() {
    const uint32_t zero = coord.row >> 31;  // ptxas would spill if it saw plain copies.
#pragma unroll
    for (int i = kCount * kPairs; i < kAccumulators / 2; ++i) pairs[i - kCount * kPairs] = pairs[i] | zero;
  }
};

// Computes out (+)= acc.
struct Store : RoundedStrip {
  static constexpr int kPieces = kChunks;

  __device__ __forceinline__ void begin(StagingBuffer&, const float (&acc)[kAccumulators], TileCoord origin) {
    round_from(acc, origin);
  }

  template <int kPiece>
  __device__ __forceinline__ void run(StagingBuffer& staging) {
    if (has(kPiece))
      staging.store_packed(results.out, at(kPiece), pairs + kPiece * kPairs,
                           results.accumulates || coord.accumulate);
  }
};

// Computes out = acc + aux, if there is an aux. Its chunks are loaded two at a time, and the sum is formed in
// place in the staging buffer.
struct StoreWithResidual : Store {
  static constexpr int kPieces = 7;

  __device__ __forceinline__ void begin(StagingBuffer& staging, const float (&acc)[kAccumulators],
                                        TileCoord origin) {
    round_from(acc, origin);
    if (!results.has_aux) return;
    if (has(0)) staging.fetch<2>(results.aux, at(0), kBox);
    if (has(2)) StagingBuffer::prefetch<2>(results.aux, at(2), kBox);
  }

  template <int kPiece>
  __device__ __forceinline__ void run(StagingBuffer& staging) {
    if constexpr (kPiece == 3) {
      if (results.has_aux && has(2)) staging.fetch<2>(results.aux, at(2), kBox);
    } else if constexpr (kPiece % 4 != 0) {
      constexpr int kChunk = kPiece / 4 * 2 + kPiece % 4 - 1;
      if (!results.has_aux) return Store::run<kChunk>(staging);
      if (!has(kChunk)) return;
      if (kChunk % 2 == 0) staging.wait_for_fetch();
#pragma unroll
      for (int col = 0; col < kBox; col += 16) {
        uint32_t aux[4];
        staging.read_fragment(kChunk % 2, col, aux);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(aux[i]) : "r"(pairs[kChunk * kPairs + col / 4 + i]));
        staging.write_fragment(kChunk % 2, col, aux);
      }
      staging.store(kChunk % 2, results.out, at(kChunk));
    }
  }
};

// A Scales policy supplies the factors that scale the activations of a thread's two rows, and takes their
// gradients. This default scales by 1.
struct Unscaled {
  __device__ void load(int /*row*/) {}
  __device__ float operator[](int /*half*/) const { return 1.0F; }
  __device__ void add_gradient(int /*half*/, float /*partial_sum*/) {}
  __device__ void store_gradients(TileCoord /*strip*/) {}
};

// An Observer policy sees each pair of results in a thread's two rows, as FP8 needs for its amax. This
// default does nothing.
struct NoObserver {
  __device__ void observe(int /*half*/, uint32_t /*pair*/) {}
  __device__ void flush(TileCoord /*strip*/) {}
};

// Computes out = acc and activated = scales * activation(out). A gated tile interleaves chunks of gate and
// up, so that one thread holds both.
template <Activation kKind, class Scales = Unscaled, class Observer = NoObserver>
struct ActivationEpilogue : RoundedStrip {
  static constexpr int kParts = is_gated(kKind) ? 2 : 1;
  static constexpr int kRepeats = kChunks / kParts;
  static constexpr int kPieces = kParts + 2;
  Scales scales;
  Observer observer;  // observes `activated`

  __device__ __forceinline__ void begin(StagingBuffer&, const float (&acc)[kAccumulators], TileCoord origin) {
    round_from(acc, origin);
    if (has(0)) scales.load(coord.row);
  }

  template <int kPiece>
  __device__ __forceinline__ void run(StagingBuffer& staging, int chunk) {
    if (!has(chunk)) return;
    if constexpr (kPiece < kParts) {
      if (results.has_out) staging.store_packed(results.out, at(chunk, kPiece), pairs + kPiece * kPairs);
    } else {
      constexpr int kFirst = (kPiece - kParts) * kPairs / 2;
#pragma unroll
      for (int pair = kFirst; pair < kFirst + kPairs / 2; ++pair) {
        float y[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          y[i] = scales[pair % 2] * evaluate_activation<kKind>(sm90::widen(pairs + pair, i)).value;
          if constexpr (is_gated(kKind)) y[i] *= sm90::widen(pairs + kPairs + pair, i);
        }
        pairs[pair] = narrow_pair(y[0], y[1]);
        observer.observe(pair % 2, pairs[pair]);
      }
    }
    if constexpr (kPiece == kPieces - 1) {
      staging.store_packed(results.activated, at(chunk), pairs);
      pop_chunks<kParts>();
      if (chunk + 1 == kRepeats || !has(chunk + 1)) observer.flush(coord);
    }
  }
};

// The accumulators are the gradient of `activated`, and `aux` is the activation's input. Each repeat fetches
// two boxes of `aux`, which are one chunk's gate and up or else two chunks, and replaces them by their
// gradients in place in the staging buffer.
//
// A warp that waits for TMA stalls its whole cluster's pipeline, so empty pieces follow the fetch and, where
// there is room, the stores.
template <Activation kKind, class Scales = Unscaled, class Observer = NoObserver>
struct ActivationGradEpilogue : RoundedStrip {
  static constexpr int kParts = is_gated(kKind) ? 2 : 1;
  static constexpr int kRepeatChunks = 2 / kParts;
  static constexpr int kRepeats = kChunks / kRepeatChunks;
  static constexpr int kPieces = 8;
  static constexpr int kFirstGradientPiece = 3;  // Each chunk takes two.
  static constexpr int kLastPiece = is_gated(kKind) ? 6 : 7;
  Scales scales;
  Observer observer;  // observes `out`

  __device__ __forceinline__ void begin(StagingBuffer&, const float (&acc)[kAccumulators], TileCoord origin) {
    round_from(acc, origin);
    if (!has(0)) return;
    scales.load(coord.row);
    StagingBuffer::prefetch<2>(results.aux, at(0), box_spacing());
  }

  template <int kPiece>
  __device__ __forceinline__ void run(StagingBuffer& staging, int repeat) {
    constexpr int kStep = kPiece - kFirstGradientPiece;
    const int first = repeat * kRepeatChunks;
    const int next = first + kRepeatChunks;
    if (!has(first)) return;
    if constexpr (kPiece == 0) {
      staging.fetch<2>(results.aux, at(first), box_spacing());
      if (has(next)) StagingBuffer::prefetch<2>(results.aux, at(next), box_spacing());
    } else if constexpr (kStep >= 0 && kStep < 2 * kRepeatChunks) {
      constexpr int kChunk = kStep / 2;
      if constexpr (kStep == 0) staging.wait_for_fetch();
      if (!has(first + kChunk)) return;
#pragma unroll
      for (int col = 0; col < kBox / 2; col += 16)
        compute_gradients(staging, kChunk, kStep % 2 * kBox / 2 + col);
      if constexpr (kStep % 2 == 1) {
#pragma unroll
        for (int part = 0; part < kParts; ++part)
          staging.store(kChunk + part, results.out, at(first + kChunk, part));
      }
    } else if constexpr (kPiece == kLastPiece) {
#pragma unroll
      for (int chunk = 0; chunk < kRepeatChunks; ++chunk) {
        if (results.has_activated && has(first + chunk))
          staging.store_packed(results.activated, at(first + chunk), pairs + chunk * kPairs);
      }
      pop_chunks<kRepeatChunks>();
      if (has(next)) return;
      scales.store_gradients(coord);
      observer.flush(coord);
    }
  }

  __device__ int box_spacing() const { return is_gated(kKind) ? results.width : kBox; }

  // Processes 16 columns of one of the repeat's chunks. The activation's output replaces its gradient in the
  // registers.
  __device__ __forceinline__ void compute_gradients(StagingBuffer& staging, int chunk, int col) {
    uint32_t aux[kParts][4];
#pragma unroll
    for (int part = 0; part < kParts; ++part) staging.read_fragment(chunk + part, col, aux[part]);
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      uint32_t& packed = pairs[chunk * kPairs + col / 4 + pair];
      const float scale = scales[pair % 2];
      float y[2];
      float grad_x[2];
      float grad_up[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float g = sm90::widen(&packed, i);
        const ValueAndDerivative f = evaluate_activation<kKind>(sm90::widen(aux[0] + pair, i));
        const float up = is_gated(kKind) ? sm90::widen(aux[kParts - 1] + pair, i) : 1.0F;
        scales.add_gradient(pair % 2, g * (f.value * up));
        y[i] = scale * (f.value * up);
        const GatedGradients gradients = gated_gradients(scale * g, f, up);
        grad_x[i] = gradients.x;
        grad_up[i] = gradients.up;
      }
      aux[0][pair] = narrow_pair(grad_x[0], grad_x[1]);
      if constexpr (is_gated(kKind)) aux[1][pair] = narrow_pair(grad_up[0], grad_up[1]);
      packed = narrow_pair(y[0], y[1]);
#pragma unroll
      for (int part = 0; part < kParts; ++part) observer.observe(pair % 2, aux[part][pair]);
    }
#pragma unroll
    for (int part = 0; part < kParts; ++part) staging.write_fragment(chunk + part, col, aux[part]);
  }
};

}  // namespace tigon::sm90
