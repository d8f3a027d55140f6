// Finds the tokens that several samples of a batch would compute alike.
#pragma once

#include "batch/packing.h"

namespace tigon {

// Arranges packed samples as a forest, and returns each token's row in it. A token takes the row of an
// earlier sample's token if the two samples have the same keys up to there. Rows are numbered in the order in
// which they first occur. A sample shares at most its first `limits[sample]` tokens.
Indices share_prefixes(Numbers keys, Numbers lengths, Numbers limits);

}  // namespace tigon
