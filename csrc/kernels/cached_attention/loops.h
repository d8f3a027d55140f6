#pragma once

#include "core/access.h"
#include "kernels/attention/attention.h"
#include "kernels/cached_attention/cached_attention.h"

namespace tigon {

// Decode attention for one head of one row, without tensor cores. The team's lanes divide the head dimension,
// and loop over the keys with an online softmax.
template <class A>
struct DecodeAttentionHead {
  CachedAttention op;

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t item) const {
    constexpr int kPacks = ceil_div(kMaxHeadDim, A::width * Team::size);
    const int64_t row = item / op.heads();
    const int head = static_cast<int>(item % op.heads());
    const int group = op.heads() / op.kv_heads();
    const int64_t q_col = head * op.head_dim;
    const int64_t kv_col = head / group * op.head_dim;
    const auto for_each_own_pack = [&](const auto& body) {
      TIGON_UNROLL
      for (int pack = 0; pack < kPacks; ++pack) {
        const int col = (pack * Team::size + team.lane()) * A::width;
        if (col >= op.head_dim) break;
        body(pack, col);
      }
    };

    const CacheRange range = op.range(row);
    const bool is_active = op.active[row] != 0;
    const int tokens = is_active && range.lies_within(op.cache.rows) ? range.length() + 1 : 0;
    Floats<A::width> query[kPacks]{};
    Floats<A::width> acc[kPacks]{};
    for_each_own_pack([&](int pack, int col) { query[pack] = A::load(op.q, row, q_col + col); });
    float row_max = -INFINITY;
    float row_sum = 0;
    for (int token = 0; token < tokens; ++token) {
      const bool is_new = token == range.length();
      const int64_t cache_row = range.row(token);
      Floats<A::width> partial_dots{};
      for_each_own_pack([&](int pack, int col) {
        const auto key =
            is_new ? A::load(op.k, row, kv_col + col) : A::load(op.cache, cache_row, kv_col + col);
        if (is_new && head % group == 0) A::store(op.cache, cache_row, kv_col + col, key);
        for (int i = 0; i < A::width; ++i) partial_dots[i] += key[i] * query[pack][i];
      });
      float score = 0;
      for (int i = 0; i < A::width; ++i) score += partial_dots[i];
      score = op.scale * team.sum(score);
      const float old_max = row_max;
      row_max = maximum(row_max, score);
      const float rescale = exponential(old_max - row_max);
      const float p = exponential(score - row_max);
      row_sum = row_sum * rescale + p;
      for_each_own_pack([&](int pack, int col) {
        const int64_t v_col = op.k.cols + kv_col + col;
        const auto value = is_new ? A::load(op.v, row, kv_col + col) : A::load(op.cache, cache_row, v_col);
        if (is_new && head % group == 0) A::store(op.cache, cache_row, v_col, value);
        for (int i = 0; i < A::width; ++i) acc[pack][i] = acc[pack][i] * rescale + p * value[i];
      });
    }
    for_each_own_pack([&](int pack, int col) {
      for (int i = 0; i < A::width; ++i) acc[pack][i] = is_active ? acc[pack][i] / row_sum : 0.0F;
      A::store(op.out, row, q_col + col, acc[pack]);
    });
  }
};

template <class Backend>
void run_loops(const CachedAttention& op, const Backend& backend) {
  constexpr int64_t kTypicalSeqlen = 64;
  with_access({op.q, op.k, op.v, op.cache, op.out}, [&]<class A>(A) {
    for_each_row(backend, op.q.rows * op.heads(), kTypicalSeqlen * op.head_dim, DecodeAttentionHead<A>{op});
  });
}

}  // namespace tigon
