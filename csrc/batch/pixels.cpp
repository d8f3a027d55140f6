#include "batch/pixels.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>
#include <vector>

#include "core/arithmetic.h"
#include "core/error.h"

// Baseline x86-64 has no vector multiply of 32-bit integers, so the loader picks a second build where it can.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define TIGON_WIDEST_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define TIGON_WIDEST_VECTORS
#endif

namespace tigon {
namespace {

static_assert(std::endian::native == std::endian::little, "red must be a Pixel's lowest byte");

// A vector fills one AVX2 or NEON register. GCC would compare wider ones lane by lane, and keep them in
// memory.
#ifdef __x86_64__
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
// A band is this many output rows, computed together. Its input rows stay in the cache, and few of them are
// shared with the next band.
constexpr int64_t kBandRows = 96;

using Lanes = int32_t __attribute__((vector_size(kLanes * sizeof(int32_t)), aligned(alignof(int32_t))));

// A pixel in each lane, or a weighted sum of pixels.
struct Colours {
  Lanes red, green, blue;

  static TIGON_INLINE Colours of(const Lanes& pixels) {
    return {pixels & 0xff, (pixels >> 8) & 0xff, (pixels >> 16) & 0xff};
  }

  static TIGON_INLINE Colours halves(int bits) {
    const Lanes half = Lanes{} + (1 << (bits - 1));
    return {half, half, half};
  }

  TIGON_INLINE void add(const Colours& other, int32_t weight) {
    red += other.red * weight;
    green += other.green * weight;
    blue += other.blue * weight;
  }

  TIGON_INLINE void round_into(Lanes& pixels, int bits) const {
    pixels = Lanes{};
    for (const Lanes* sum : {&blue, &green, &red}) {
      Lanes value = *sum >> bits;
      value = value < 0 ? 0 : value;
      pixels = (pixels << 8) | (value > 0xff ? 0xff : value);
    }
  }
};

// Keys' cubic with a = -0.5.
double cubic(double distance) {
  const double x = std::abs(distance);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

int fractional_bits(double largest_weight, Rounding rounding) {
  constexpr int kMaxBits = 22;  // With a byte, a sign and the overshoot, a sum then fills an int32.
  if (rounding == Rounding::pillow) return kMaxBits;
  int bits = 1;
  while (bits < kMaxBits && std::lround(std::ldexp(largest_weight, bits + 1)) <= INT16_MAX) ++bits;
  return bits;
}

// The filter along one axis: the window of inputs for each output, and their weights.
struct Filter {
  struct Window {
    int64_t first;
    int64_t count;
    int64_t offset;  // into `weights`
  };
  std::vector<Window> windows;
  std::vector<int32_t> weights;
  int bits;

  Filter(int64_t inputs, int64_t outputs, Rounding rounding) {
    const double scale = static_cast<double>(inputs) / static_cast<double>(outputs);
    const double filter_scale = larger(scale, 1.0);
    const double support = inputs == outputs ? 0.5 : 2 * filter_scale;
    const double inverse_scale = 1 / filter_scale;
    std::vector<double> exact;
    for (int64_t i = 0; i < outputs; ++i) {
      const double centre = (i + 0.5) * scale;
      const auto first = larger<int64_t>(std::floor(centre - support + 0.5), 0);
      const auto end = smaller<int64_t>(std::floor(centre + support + 0.5), inputs);
      windows.push_back({first, end - first, std::ssize(exact)});
      double sum = 0;
      for (int64_t at = first; at < end; ++at)
        sum += exact.emplace_back(cubic((at - centre + 0.5) * inverse_scale));
      for (double& weight : std::span(exact).last(end - first)) weight /= sum;
    }
    bits = fractional_bits(*std::max_element(exact.begin(), exact.end()), rounding);
    const double one = 1 << bits;
    weights.reserve(exact.size());
    for (const double weight : exact)
      weights.push_back(static_cast<int32_t>(weight * one + std::copysign(0.5, weight)));
  }
};

// Loads the pixel at the same offset of each lane's row.
template <size_t... kLane>
TIGON_INLINE Colours column_of(const std::array<const Pixel*, kLanes>& rows, int64_t at,
                               std::index_sequence<kLane...> /*lanes*/) {
  return Colours::of(Lanes{rows[kLane][at]...});
}

// Filters kLanes rows from `top` on, one in each lane, so that every lane shares each weight.
TIGON_WIDEST_VECTORS void filter_rows(const Image from, int64_t top, const Filter& filter, Colours* columns,
                                      Pixel* to, int64_t row_stride) {
  std::array<const Pixel*, kLanes> rows{};
  for (int lane = 0; lane < kLanes; ++lane) rows[lane] = from.row(smaller(top + lane, from.height - 1));
  for (int64_t x = 0; x < from.width; ++x)
    columns[x] = column_of(rows, x * from.column_stride, std::make_index_sequence<kLanes>{});
  const int bits = filter.bits;
  const int32_t* weights = filter.weights.data();
  for (const auto [first, count, offset] : filter.windows) {
    Colours sum = Colours::halves(bits);
    for (int64_t tap = 0; tap < count; ++tap) sum.add(columns[first + tap], weights[offset + tap]);
    Lanes pixels;
    sum.round_into(pixels, bits);
    for (int lane = 0; lane < kLanes; ++lane) to[lane * row_stride] = pixels[lane];
    ++to;
  }
}

// Makes one row from the weighted rows at `from`, which are padded to whole lanes.
TIGON_WIDEST_VECTORS void blend_rows(const Pixel* from, int64_t row_stride, std::span<const int32_t> weights,
                                     int bits, Pixel* to, int64_t width) {
  for (int64_t x = 0; x < width; x += kLanes) {
    Colours sum = Colours::halves(bits);
    Lanes pixels;
    for (int64_t tap = 0; tap < std::ssize(weights); ++tap) {
      memcpy(&pixels, from + tap * row_stride + x, sizeof(pixels));
      sum.add(Colours::of(pixels), weights[tap]);
    }
    sum.round_into(pixels, bits);
    if (x + kLanes <= width) {
      memcpy(to + x, &pixels, sizeof(pixels));
    } else {
      memcpy(to + x, &pixels, (width - x) * sizeof(Pixel));
    }
  }
}

// Writes one patch of one frame into its three channels.
TIGON_WIDEST_VECTORS void split_channels(const Pixel* from, int64_t row_stride, int64_t patch, uint8_t* to,
                                         int64_t channel_stride) {
  for (int64_t y = 0; y < patch; ++y, from += row_stride, to += patch) {
    for (int channel = 0; channel < kChannels; ++channel) {
#pragma omp simd simdlen(16)
      for (int64_t x = 0; x < patch; ++x) to[channel * channel_stride + x] = from[x] >> (8 * channel);
    }
  }
}

}  // namespace

Image upright(const Image& stored, int64_t orientation) {
  require(orientation >= 1 && orientation <= 8, "the orientation is ", orientation, ", but must be 1 to 8");
  Image view = stored;
  if (orientation >= 5) {
    std::swap(view.width, view.height);
    std::swap(view.column_stride, view.row_stride);
  }
  const int64_t flips = (orientation - 1) % 4;  // none, left to right, both, top to bottom
  if (flips == 1 || flips == 2) {
    view.origin += (view.width - 1) * view.column_stride;
    view.column_stride = -view.column_stride;
  }
  if (flips >= 2) {
    view.origin += (view.height - 1) * view.row_stride;
    view.row_stride = -view.row_stride;
  }
  return view;
}

void resize(const Image& from, Pixel* to, int64_t width, int64_t height, Rounding rounding) {
  const Filter across(from.width, width, rounding);
  const Filter down(from.height, height, rounding);
  const int64_t row_stride = round_up(width, kLanes);
  std::vector<Colours> columns(from.width);
  for (int64_t begin = 0; begin < height; begin += kBandRows) {
    const int64_t end = smaller(begin + kBandRows, height);
    const int64_t top = down.windows[begin].first;
    const int64_t rows = round_up(down.windows[end - 1].first + down.windows[end - 1].count - top, kLanes);
    std::vector<Pixel> resized_rows(rows * row_stride);
    for (int64_t y = 0; y < rows; y += kLanes)
      filter_rows(from, top + y, across, columns.data(), &resized_rows[y * row_stride], row_stride);
    for (int64_t y = begin; y < end; ++y) {
      const auto [first, count, offset] = down.windows[y];
      blend_rows(&resized_rows[(first - top) * row_stride], row_stride,
                 std::span(down.weights).subspan(offset, count), down.bits, to + y * width, width);
    }
  }
}

void cut_patches(std::span<const Image> frames, int64_t patch, int64_t merge, uint8_t* to) {
  const int64_t blocks_across = frames[0].width / (patch * merge);
  const int64_t patches = frames[0].width * frames[0].height / (patch * patch);
  const int64_t channel_stride = std::ssize(frames) * patch * patch;
  for (int64_t index = 0; index < patches; ++index) {
    const int64_t block = index / (merge * merge);
    const int64_t x = (block % blocks_across * merge + index % merge) * patch;
    const int64_t y = (block / blocks_across * merge + index / merge % merge) * patch;
    uint8_t* out = to + index * kChannels * channel_stride;
    for (const Image& frame : frames) {
      split_channels(frame.row(y) + x, frame.row_stride, patch, out, channel_stride);
      out += patch * patch;
    }
  }
}

}  // namespace tigon
