// The blocks that move a layer's rows, and compute nothing.
#pragma once

#include "layers/block.h"

namespace tigon {

Array copy_rows(const Call& call, const RowCopies& index, const Array& rows);
// The transpose of that: writes the sum of each row's copies to `sums`.
void sum_copies(const Call& call, const RowCopies& index, const Array& copies, const Array& sums);

// These two surround the delta rule in a batch with shared prefixes. The first lays the rows out as the
// sequences that fork from each other. The second keeps each row's result from the sequence that owns it.
std::unique_ptr<Block> make_expand_rows();
std::unique_ptr<Block> make_own_tokens();

// Drops the rows that nothing reads. Tokens no longer see each other after the mixer, so the others do not
// change.
std::unique_ptr<Block> make_select_rows();

}  // namespace tigon
