#pragma once

#include "core/access.h"
#include "kernels/attention/attention.h"
#include "kernels/cached_attention/cached_attention.h"

namespace tigon {

// A team's lanes share out a head's packs, and go through the keys one by one.
template <class A>
struct CachedHead {
  CachedAttention op;

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t item) const {
    constexpr int kPacks = ceil_div(kMaxHeadSize, A::width * Team::size);
    const int64_t row = item / op.heads();
    const int head = static_cast<int>(item % op.heads());
    const int group = op.heads() / op.key_heads();
    const int64_t own = head * op.head_size;
    const int64_t shared = head / group * op.head_size;
    const auto for_own_packs = [&](const auto& body) {
      TIGON_UNROLL
      for (int pack = 0; pack < kPacks; ++pack) {
        const int col = (pack * Team::size + team.lane()) * A::width;
        if (col >= op.head_size) break;
        body(pack, col);
      }
    };

    const Past past = op.past(row);
    const bool is_live = op.live[row] != 0;
    const int tokens = is_live && past.lies_within(op.cache.rows) ? past.length() + 1 : 0;
    Floats<A::width> query[kPacks]{};
    Floats<A::width> sums[kPacks]{};
    for_own_packs([&](int pack, int col) { query[pack] = A::load(op.q, row, own + col); });
    float largest = -INFINITY;
    float total = 0;
    for (int token = 0; token < tokens; ++token) {
      const bool is_new = token == past.length();
      const int64_t place = past.row(token);
      Floats<A::width> products{};
      for_own_packs([&](int pack, int col) {
        const auto key = is_new ? A::load(op.k, row, shared + col) : A::load(op.cache, place, shared + col);
        if (is_new && head % group == 0) A::store(op.cache, place, shared + col, key);
        for (int i = 0; i < A::width; ++i) products[i] += key[i] * query[pack][i];
      });
      float score = 0;
      for (int i = 0; i < A::width; ++i) score += products[i];
      score = op.scale * team.sum(score);
      const float before = largest;
      largest = maximum(largest, score);
      const float fading = exponential(before - largest);
      const float weight = exponential(score - largest);
      total = total * fading + weight;
      for_own_packs([&](int pack, int col) {
        const int64_t cached = op.k.cols + shared + col;
        const auto value = is_new ? A::load(op.v, row, shared + col) : A::load(op.cache, place, cached);
        if (is_new && head % group == 0) A::store(op.cache, place, cached, value);
        for (int i = 0; i < A::width; ++i) sums[pack][i] = sums[pack][i] * fading + weight * value[i];
      });
    }
    for_own_packs([&](int pack, int col) {
      for (int i = 0; i < A::width; ++i) sums[pack][i] = is_live ? sums[pack][i] / total : 0.0F;
      A::store(op.out, row, own + col, sums[pack]);
    });
  }
};

template <class Backend>
void run_loops(const CachedAttention& op, const Backend& backend) {
  constexpr int64_t kUsualLength = 64;
  with_access({op.q, op.k, op.v, op.cache, op.out}, [&]<class A>(A) {
    for_each_row(backend, op.q.rows * op.heads(), kUsualLength * op.head_size, CachedHead<A>{op});
  });
}

}  // namespace tigon
