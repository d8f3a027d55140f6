// Gives a struct's members, and an enum's values, the names by which core/json.h reads and writes them.
#pragma once

#include <array>
#include <string_view>
#include <tuple>

// This macro goes inside a struct, after the members that it lists. Members that it does not list keep their
// defaults when the struct is read.
#define TIGON_FIELDS(...)                                       \
  static constexpr std::string_view kFieldNames = #__VA_ARGS__; \
  auto fields() { return std::tie(__VA_ARGS__); }               \
  auto fields() const { return std::tie(__VA_ARGS__); }

namespace tigon {

template <class Struct>
concept HasFields = requires {
  Struct::kFieldNames;
};

// An enum's values are named by an overload of `names_of` beside it, which returns their Names in order.
template <size_t kCount>
using Names = std::array<std::string_view, kCount>;

template <HasFields Struct>
constexpr auto field_names() {
  Names<std::tuple_size_v<decltype(std::declval<Struct>().fields())>> names;
  std::string_view rest = Struct::kFieldNames;
  for (std::string_view& name : names) {
    rest.remove_prefix(rest.find_first_not_of(", "));
    name = rest.substr(0, rest.find(','));
    rest.remove_prefix(name.size());
  }
  return names;
}

}  // namespace tigon
