// Errors, whose message is made of texts and numbers.
#pragma once

#include <stdexcept>
#include <string>
#include <type_traits>

namespace lit_shift::deploy {

template <class Part>
std::string as_text(const Part& part) {
  if constexpr (std::is_arithmetic_v<Part>) return std::to_string(part);
  else return std::string(part);
}

template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void fail(const Parts&... parts) {
  std::string message;
  ((message += as_text(parts)), ...);
  throw std::invalid_argument(message);
}

template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail(parts...);
}

}  // namespace lit_shift::deploy
