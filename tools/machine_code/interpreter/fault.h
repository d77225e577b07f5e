// How the interpreter reports code that a GPU would refuse, or would run with undefined results.
#pragma once

#include <sstream>
#include <stdexcept>

namespace machine {

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void fault(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Fault(message.str());
}

}  // namespace machine
