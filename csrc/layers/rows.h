// The blocks that move a layer's rows, and compute nothing.
#pragma once

#include "layers/block.h"

namespace tigon {

// These two surround the mixer of a batch with shared prefixes. The first copies each row to all its tokens,
// so that the mixer sees whole samples. The second keeps the result of each row's first token.
std::unique_ptr<Block> make_expand_rows();
std::unique_ptr<Block> make_first_tokens();

// Drops the rows that nothing reads. Tokens no longer see each other after the mixer, so the others do not
// change.
std::unique_ptr<Block> make_select_rows();

}  // namespace tigon
