#pragma once

#include "core/access.h"
#include "kernels/address/address.h"

namespace tigon {

struct AddressOne {
  Address op;

  TIGON_INLINE void operator()(int64_t token, int64_t peer) const {
    const int64_t visit = token * op.peers + peer;
    float* ticket = op.tickets + visit * 2 * op.top_k;
    int served = 0;
    for (int64_t k = 0; k < op.top_k; ++k) {
      const int64_t expert = op.chosen[token * op.top_k + k] - op.first_expert - peer * op.experts;
      const bool is_there = peer != op.own && expert >= 0 && expert < op.experts;
      ticket[k] = op.weights[token * op.top_k + k];
      ticket[op.top_k + k] = is_there ? static_cast<float>(expert + 1) : 0.0F;
      served += is_there ? 1 : 0;
    }
    const int64_t wave = token * op.waves / op.tokens;
    op.parcels[visit] = served > 0 ? static_cast<int32_t>(wave * op.peers + peer) : -1;
    for (int64_t each = 0; each < op.waves; ++each) {
      float* tally = op.tallies + (visit * op.waves + each) * 2;
      tally[0] = each == wave && served > 0 ? 1.0F : 0.0F;
      tally[1] = each == wave ? static_cast<float>(served) : 0.0F;
    }
  }
};

template <class Backend>
void run_loops(const Address& op, const Backend& backend) {
  for_each_pack<1>(backend, op.tokens, op.peers, AddressOne{op});
}

}  // namespace tigon
