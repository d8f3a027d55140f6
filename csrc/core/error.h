#pragma once

#include <sstream>
#include <stdexcept>

namespace tigon {

// Python sees this as a ValueError.
template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) reject(parts...);
}

}  // namespace tigon
