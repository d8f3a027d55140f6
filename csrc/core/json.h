// Reads and writes structs as JSON objects, so that they pass through operators by name. See core/fields.h.
//
// Reading is strict. A missing, unknown or repeated name is an error, and so is a value of the wrong type.
// Numbers are sizes and rates, so they may not be negative. Strings are names, so they have no escapes.
#pragma once

#include <algorithm>
#include <bitset>
#include <charconv>
#include <cmath>
#include <optional>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/fields.h"

namespace tigon {

class JsonReader {
 public:
  // Error messages refer to the whole text as `name`.
  JsonReader(std::string_view text, std::string_view name) : rest_(text), name_(name) {}

  template <class Value>
  Value read_all() {
    Value value{};
    read(value);
    skip_spaces();
    check(rest_.empty(), "is followed by other text");
    return value;
  }

 private:
  template <HasFields Struct>
  void read(Struct& value) {
    static constexpr auto kNames = field_names<Struct>();
    const std::string_view own_name = name_;
    std::bitset<kNames.size()> seen;
    read_items("{", "}", [&] {
      const size_t index = read_name(kNames, "has no field ");
      check(!seen[index] && accept(":"), "needs one value for ", kNames[index]);
      seen.set(index);
      name_ = kNames[index];
      size_t at = 0;
      std::apply([&](auto&... field) { ((at++ == index ? read(field) : void()), ...); }, value.fields());
      name_ = own_name;
    });
    for (size_t index = 0; index < kNames.size(); ++index)
      check(seen[index], "lacks the field ", kNames[index]);
  }

  template <class Value>
  void read(std::vector<Value>& values) {
    read_items("[", "]", [&] {
      Value value{};
      read(value);
      values.push_back(std::move(value));
    });
  }

  template <class Value>
  void read(std::optional<Value>& value) {
    if (!accept("null")) read(value.emplace());
  }

  void read(std::string& value) { value = read_quoted(); }

  template <class Value>
  void read(Value& value) {
    if constexpr (std::is_same_v<Value, bool>) {
      value = accept("true");
      check(value || accept("false"), "must be true or false");
    } else if constexpr (std::is_enum_v<Value>) {
      value = static_cast<Value>(read_name(names_of(value), "cannot be "));
    } else {
      skip_spaces();
      const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
      rest_.remove_prefix(end - rest_.data());
      check(error == std::errc() && value >= 0 && !rest_.starts_with('.'), "must be ",
            std::is_integral_v<Value> ? "an integer" : "a number", " that is not negative");
    }
  }

  template <class ReadItem>
  void read_items(std::string_view open, std::string_view close, const ReadItem& read_item) {
    check(accept(open), "must start with ", open);
    if (accept(close)) return;
    do read_item();
    while (accept(","));
    check(accept(close), "must end with ", close);
  }

  std::string_view read_quoted() {
    check(accept("\"") && rest_.find('"') != std::string_view::npos, "needs a name in quotes");
    const std::string_view name = rest_.substr(0, rest_.find('"'));
    rest_.remove_prefix(name.size() + 1);
    return name;
  }

  // Returns the name's index among `names`.
  template <size_t kCount>
  size_t read_name(const Names<kCount>& names, const char* error_prefix) {
    const std::string_view name = read_quoted();
    const size_t index = std::ranges::find(names, name) - names.begin();
    check(index < kCount, error_prefix, name);
    return index;
  }

  bool accept(std::string_view token) {
    skip_spaces();
    const bool is_next = rest_.starts_with(token);
    if (is_next) rest_.remove_prefix(token.size());
    return is_next;
  }

  void skip_spaces() {
    while (rest_.starts_with(' ') || rest_.starts_with('\n')) rest_.remove_prefix(1);
  }

  template <class... Parts>
  void check(bool condition, const Parts&... parts) const {
    if (!condition) reject("tigon: ", name_, " ", parts...);
  }

  std::string_view rest_;
  std::string_view name_;  // the name of the value that is being read
};

class JsonWriter {
 public:
  template <class Value>
  explicit JsonWriter(const Value& value) {
    write(value);
  }

  const std::string& text() const { return text_; }

 private:
  template <class Value>
  void write(const Value& value) {
    if constexpr (HasFields<Value>) {
      static constexpr auto kNames = field_names<Value>();
      write_object(kNames, value.fields());
    } else if constexpr (requires { typename Value::Index; }) {  // An array that an enum indexes.
      write_object(names_of(typename Value::Index{}), value.as_array());
    } else if constexpr (std::ranges::range<Value>) {
      text_ += '[';
      for (const auto& item : value) {
        separate();
        write(item);
      }
      text_ += ']';
    } else if constexpr (std::is_enum_v<Value>) {
      write_name(names_of(value)[static_cast<size_t>(value)]);
    } else if constexpr (std::is_same_v<Value, bool>) {
      text_ += value ? "true" : "false";
    } else if constexpr (std::is_integral_v<Value>) {
      text_ += std::to_string(value);
    } else {
      write_real(value);
    }
  }

  template <size_t kCount, class Tuple>
  void write_object(const Names<kCount>& names, const Tuple& values) {
    size_t index = 0;
    const auto write_field = [&](const auto& field) {
      separate();
      write_name(names[index++]);
      text_ += ':';
      write(field);
    };
    text_ += '{';
    std::apply([&](const auto&... field) { (write_field(field), ...); }, values);
    text_ += '}';
  }

  // Python reads back the same bits, and the exponent makes it read a float even if the value is whole.
  void write_real(double value) {
    if (!std::isfinite(value)) {
      text_ += std::isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity";
      return;
    }
    char digits[32];
    text_.append(digits, std::to_chars(digits, std::end(digits), value, std::chars_format::scientific).ptr);
  }

  void write_name(std::string_view name) { text_.append(1, '"').append(name).append(1, '"'); }

  void separate() {
    if (text_.back() != '[' && text_.back() != '{') text_ += ',';
  }

  std::string text_;
};

// Throws std::invalid_argument unless `text` has exactly the fields of a Value.
template <class Value>
Value from_json(std::string_view text, std::string_view name) {
  return JsonReader(text, name).read_all<Value>();
}

template <class Value>
std::string to_json(const Value& value) {
  return JsonWriter(value).text();
}

}  // namespace tigon
