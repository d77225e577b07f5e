// A view of a tensor that a framework owns.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kernels/common/core/types.h"

namespace blocksparse {

// A dimension that is not known yet, while a framework traces a graph.
constexpr int64_t kUnknown = -1;

using Shape = std::vector<int64_t>;

struct Tensor {
  DType dtype;
  Shape shape;
  void* data = nullptr;  // null while only shapes are inferred
  Shape strides = {};    // in elements; none if it is contiguous and row-major
  // Its one element is in the host's memory, whatever the device, and goes to the kernels by value.
  bool is_number = false;

  Elements elements() const { return {data, dtype}; }
  int64_t size() const;
  int64_t span() const;  // the elements of memory from its first to its last
};

// Names are NumPy's: "float32", "bfloat16", "bool" and so on.
const char* dtype_name(DType dtype);
DType dtype_named(std::string_view name);

// For messages: "[2, ?, 64]".
std::string to_string(const Shape& shape);

}  // namespace blocksparse
