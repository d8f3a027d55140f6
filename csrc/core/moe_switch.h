// The tuning switch of the expert GEMMs and of attention's backward schedule.
#pragma once

#include <cstdlib>

namespace tigon {

inline int tuning(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::atoi(value) : otherwise;
}

}  // namespace tigon
