// The planner's operators. A struct comes as its fields in order, and a list of them end to end. See plan/.
#include <algorithm>
#include <array>
#include <bit>

#include "ops/call.h"
#include "plan/decoding.h"
#include "plan/fp8_extras.h"
#include "plan/search.h"

namespace tigon {
namespace {

using Integers = std::vector<int64_t>;
using Reals = std::vector<double>;

template <class Struct, class Field>
std::vector<Struct> list_of(const std::vector<Field>& fields, const char* name) {
  std::array<Field, sizeof(Struct) / sizeof(Field)> each{};
  require(
      fields.size() % each.size() == 0 && std::ranges::all_of(fields, [](Field field) { return field >= 0; }),
      "tigon.plan: ", name, " needs ", each.size(), " numbers each, none of them negative");
  std::vector<Struct> structs;
  for (auto field = fields.begin(); field != fields.end(); field += each.size()) {
    std::copy_n(field, each.size(), each.begin());
    structs.push_back(std::bit_cast<Struct>(each));
  }
  return structs;
}

template <class Struct, class Field>
Struct one_of(const std::vector<Field>& fields, const char* name) {
  const auto structs = list_of<Struct>(fields, name);
  require(structs.size() == 1, "tigon.plan: there must be one ", name, ", not ", structs.size());
  return structs[0];
}

std::optional<Recompute> level_of(std::optional<int64_t> level) {
  require(!level || (*level >= 0 && *level < kRecomputeLevels), "tigon.plan: level must be from 0 to ",
          kRecomputeLevels - 1);
  return level ? std::optional(static_cast<Recompute>(*level)) : std::nullopt;
}

StepShape step_of(const Integers& model, const Integers& load, const Integers& portion_in) {
  const auto portion = one_of<Portion>(portion_in, "portion");
  require(std::min({portion.sharing, portion.ways, portion.expert_ranks}) > 0,
          "tigon.plan: a portion needs at least one rank");
  return on_rank(one_of<StepShape>(model, "model"), one_of<Load>(load, "load"), portion);
}

// Returns the text layers' levels and then the vision blocks', whether they offload and keep states, and the
// peak bytes.
std::tuple<Integers, bool, bool, int64_t> plan_saving(const Integers& model, const Integers& load,
                                                      const Integers& portion, int64_t budget,
                                                      std::optional<int64_t> level,
                                                      std::optional<bool> offloads) {
  const StepShape step = step_of(model, load, portion);
  const Saving saving = choose_saving(step, {budget, level_of(level), offloads});
  Integers levels;
  for (const auto* stack : {&saving.text, &saving.vision}) {
    for (const Recompute each : *stack) levels.push_back(static_cast<int64_t>(each));
  }
  return {levels, saving.offloads, saving.keeps_states, peak_bytes(step, saving)};
}

int64_t plan_gathering(const Integers& model, const Integers& load, const Integers& portion, int64_t budget,
                       std::optional<int64_t> level, std::optional<bool> offloads, const Integers& gathered) {
  return static_cast<int64_t>(choose_gathering(step_of(model, load, portion),
                                               {budget, level_of(level), offloads},
                                               one_of<Gathered>(gathered, "gathered")));
}

// Returns the rows, the places for prompts, and the bytes.
Integers plan_decoding(const Integers& model, const Integers& demand_in, int64_t room) {
  const auto demand = one_of<Demand>(demand_in, "demand");
  require(std::min({demand.prompts, demand.generations, demand.expert_ranks}) > 0,
          "tigon.plan: there is nothing to decode");
  const Decoding decoding = size_decoding(one_of<StepShape>(model, "model"), demand, room);
  return {decoding.rows, decoding.places, decoding.bytes};
}

bool plan_fp8_copies(int64_t bytes, int64_t unused_bytes) { return fp8_may_hold(bytes, unused_bytes); }

Integers plan_fp8_runs(const Integers& bytes, int64_t unused_bytes) {
  return fp8_runs(Reals(bytes.begin(), bytes.end()), unused_bytes);
}

// `stages` has the layers of each layout's stages in turn, or nothing if the planner is to choose them.
std::vector<Layout> layouts_of(const Job& job, const Integers& sizes, const Integers& stages) {
  std::vector<Layout> layouts;
  auto next = stages.begin();
  for (const Sizes& each : list_of<Sizes>(sizes, "layouts")) {
    const int64_t count = each.pipeline * each.interleaved;
    require(std::min({count, each.sharing(), each.expert, each.shard, each.bank_shard}) > 0 &&
                job.data_ranks(each) > 0,
            "tigon.plan: a layout does not suit the cluster");
    Layout& layout = layouts.emplace_back(Layout{each});
    if (stages.empty()) continue;
    require(stages.end() - next >= count && *std::min_element(next, next + count) > 0 &&
                std::accumulate(next, next + count, int64_t{0}) == job.model.text.blocks,
            "tigon.plan: a layout's stages do not add up to the model");
    layout.stages.assign(next, next + count);
    next += count;
  }
  return layouts;
}

void append(const Choice& choice, Reals& numbers) {
  const Forecast& forecast = choice.forecast;
  const auto add = [&](auto... each) { (numbers.push_back(static_cast<double>(each)), ...); };
  add(choice.layout, choice.units, forecast.turns, choice.offloads_optimizer, forecast.saving.offloads,
      static_cast<int>(forecast.gathering), forecast.host_bytes, forecast.missing_bytes);
  for (int level = 0; level < kRecomputeLevels; ++level) {
    add(std::ranges::count(forecast.saving.text, static_cast<Recompute>(level)) +
        std::ranges::count(forecast.saving.vision, static_cast<Recompute>(level)));
  }
  numbers.insert(numbers.end(), forecast.bytes.begin(), forecast.bytes.end());
  numbers.insert(numbers.end(), forecast.seconds.begin(), forecast.seconds.end());
  numbers.insert(numbers.end(), choice.stages.begin(), choice.stages.end());
}

// Returns the choices end to end, each as `append` writes it.
Reals plan_search(const Integers& model, const Integers& is_recurrent, const Integers& weights,
                  const Integers& method, const Integers& rollouts, const Reals& cluster,
                  const Reals& reserves, double unevenness, std::optional<int64_t> level,
                  std::optional<bool> offloads_activations, std::optional<bool> offloads_optimizer,
                  const Integers& sizes, const Integers& stages, const Integers& micro_batches_in,
                  int64_t count) {
  const Job job{one_of<StepShape>(model, "model"),
                is_recurrent,
                list_of<Weights>(weights, "weights"),
                one_of<Method>(method, "method"),
                one_of<Rollouts>(rollouts, "rollouts"),
                one_of<Cluster>(cluster, "cluster"),
                one_of<Reserves>(reserves, "reserves"),
                unevenness,
                level_of(level),
                offloads_activations,
                offloads_optimizer};
  const int64_t layers = job.model.text.blocks;
  require(std::ssize(is_recurrent) == layers &&
              std::ranges::all_of(job.weights,
                                  [&](const auto& each) { return each.place < kFirstLayer + layers; }),
          "tigon.plan: the weights are not those of ", layers, " layers");
  const auto micro_batches = list_of<MicroBatch>(micro_batches_in, "micro-batches");
  require(std::ranges::all_of(micro_batches, [](const auto& each) { return each.units > 0; }),
          "tigon.plan: a micro-batch is empty");
  Reals numbers;
  for (const Choice& choice :
       search(job, layouts_of(job, sizes, stages), micro_batches, std::max<int64_t>(0, count)))
    append(choice, numbers);
  return numbers;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  const std::string step = "int[] model, int[] load, int[] portion, int budget, int? level, bool? offloads";
  define<plan_saving>(library, "plan_saving(" + step + ") -> (int[], bool, bool, int)");
  define<plan_gathering>(library, "plan_gathering(" + step + ", int[] gathered) -> int");
  define<plan_decoding>(library, "plan_decoding(int[] model, int[] demand, int room) -> int[]");
  define<plan_fp8_copies>(library, "plan_fp8_copies(int bytes, int unused_bytes) -> bool");
  define<plan_fp8_runs>(library, "plan_fp8_runs(int[] bytes, int unused_bytes) -> int[]");
  define<plan_search>(
      library,
      "plan_search(int[] model, int[] is_recurrent, int[] weights, int[] method, int[] rollouts, float[] "
      "cluster, "
      "float[] reserves, float unevenness, int? level, bool? offloads_activations, "
      "bool? offloads_optimizer, int[] sizes, int[] stages, int[] micro_batches, int count) -> float[]");
}

}  // namespace tigon
