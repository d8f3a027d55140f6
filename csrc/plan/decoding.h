// How many sequences a rank decodes at once, the memory that they take, and how long decoding lasts.
#pragma once

#include "plan/parameters.h"

namespace tigon {

// What a rank has to decode.
struct DecodeRequest {
  int64_t prompts = 0;
  int64_t generations = 1;    // for each prompt
  int64_t prompt_tokens = 0;  // in all prompts together
  int64_t max_prompt_tokens = 0;
  int64_t max_new_tokens = 0;
  int64_t max_rows = 0;
  int64_t prefill_tokens = 0;  // in one pass, unless a single prompt has more
  int64_t expert_ranks = 1;

  TIGON_FIELDS(prompts, generations, prompt_tokens, max_prompt_tokens, max_new_tokens, max_rows,
               prefill_tokens, expert_ranks)
};

struct DecodePlan {
  int64_t rows = 1;  // the sequences that are decoded at once
  // The prompts that the KV cache holds. With fewer slots than prompts, each is as long as the longest
  // prompt.
  int64_t prompt_slots = 1;
  int64_t bytes = 0;

  TIGON_FIELDS(rows, prompt_slots, bytes)
};

// The plan with the most rows that fits the budget, or else with one row. `model` has every block.
DecodePlan size_decoding(const StepShape& model, const DecodeRequest& request, int64_t memory_budget);

// The time to decode all prompts, if every sequence runs to `max_new_tokens`.
double decoding_seconds(const Job& job, const RankParameters& parameters, const DecodeRequest& request,
                        const DecodePlan& decoding);

}  // namespace tigon
