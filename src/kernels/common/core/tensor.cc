#include "kernels/common/core/tensor.h"

#include <iterator>

#include "kernels/common/core/error.h"

namespace blocksparse {
namespace {

// In the order of DType.
constexpr const char* kNames[] = {"float32", "bfloat16", "float16", "bool",
                                  "uint8",   "uint32",   "int64"};

}  // namespace

int64_t Tensor::size() const {
  uint64_t product = 1;  // unsigned: an empty tensor's other dimensions may overflow
  for (int64_t dimension : shape) product *= dimension;
  return product;
}

int64_t Tensor::span() const {
  if (strides.empty() || size() == 0) return size();
  int64_t last = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) last += (shape[axis] - 1) * strides[axis];
  return last + 1;
}

const char* dtype_name(DType dtype) { return kNames[static_cast<int>(dtype)]; }

DType dtype_named(std::string_view name) {
  for (size_t i = 0; i < std::size(kNames); ++i) {
    if (name == kNames[i]) return static_cast<DType>(i);
  }
  fail(ErrorCode::kBadType, "no kernel takes ", name,
       "; values must be float32, bfloat16 or float16");
}

std::string to_string(const Shape& shape) {
  std::string text;
  for (int64_t dimension : shape) {
    if (!text.empty()) text += ", ";
    text += dimension == kUnknown ? "?" : std::to_string(dimension);
  }
  return "[" + text + "]";
}

}  // namespace blocksparse
