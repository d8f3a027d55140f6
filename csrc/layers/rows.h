// The blocks that move a layer's rows, and compute nothing.
#pragma once

#include "layers/block.h"

namespace tigon {

// In a batch with shared prefixes, returns a copy of each row for each of its tokens.
Array copy_to_tokens(const Call& call, const LayerBatch& batch, const Array& rows);
// The transpose of that: writes the sum over each row's tokens to `sums`.
void sum_over_tokens(const Call& call, const LayerBatch& batch, const Array& tokens, const Array& sums);

// These two surround the delta rule in such a batch. The first copies each row to all its tokens,
// so that the recurrence sees whole samples. The second keeps the result of each row's first token.
std::unique_ptr<Block> make_expand_rows();
std::unique_ptr<Block> make_first_tokens();

// Drops the rows that nothing reads. Tokens no longer see each other after the mixer, so the others do not
// change.
std::unique_ptr<Block> make_select_rows();

}  // namespace tigon
