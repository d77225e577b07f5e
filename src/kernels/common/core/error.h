// How the kernel library reports failure. Each binding turns an Error into its framework's own.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace blocksparse {

enum class ErrorCode {
  kBadValue,     // a shape, an attribute or a table entry
  kBadType,      // an operand's element type
  kUnsupported,  // sound arguments that this machine or this build cannot serve
  kOutOfMemory,
};

class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  ErrorCode code() const { return code_; }

 private:
  ErrorCode code_;
};

template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void fail(ErrorCode code, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(code, message.str());
}

template <class... Parts>
inline __attribute__((always_inline)) void require(bool condition, const Parts&... parts) {
  if (!condition) fail(ErrorCode::kBadValue, parts...);
}

}  // namespace blocksparse
