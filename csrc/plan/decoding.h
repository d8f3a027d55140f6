// How many sequences a rank decodes at once, the memory that they take, and how long that lasts.
#pragma once

#include "plan/holdings.h"

namespace tigon {

// What a rank has to decode.
struct Demand {
  int64_t prompts = 0;
  int64_t generations = 1;    // for each
  int64_t prompt_tokens = 0;  // of all
  int64_t longest_prompt = 0;
  int64_t new_tokens = 0;  // at most
  int64_t most_rows = 0;
  int64_t prefill_tokens = 0;  // in one pass, unless a single prompt has more
  int64_t expert_ranks = 1;
};

struct Decoding {
  int64_t rows = 1;
  int64_t places = 1;  // for prompts. With fewer than there are prompts, each is as long as the longest.
  int64_t bytes = 0;
};

// The most rows that fit in `room`, or else one. `model` has every block.
Decoding size_decoding(const StepShape& model, const Demand& demand, int64_t room);

// If every sequence runs to its last token.
double decoding_seconds(const Job& job, const Holdings& holdings, const Demand& demand,
                        const Decoding& decoding);

}  // namespace tigon
