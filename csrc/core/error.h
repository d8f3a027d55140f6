#pragma once

#include <sstream>
#include <stdexcept>

namespace tigon {

// Throws an error about invalid input, which Python sees as a ValueError.
template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) reject(parts...);
}

}  // namespace tigon
