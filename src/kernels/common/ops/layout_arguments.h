// The attributes and the input that describe a layout to every op, checked.
#pragma once

#include "kernels/common/core/error.h"
#include "kernels/common/ops/op.h"
#include "kernels/common/sparsity/mask.h"

namespace blocksparse {

inline int64_t bounded_attribute(const Call& call, const char* name, int64_t limit) {
  const int64_t value = call.integer(name);
  require(1 <= value && value <= limit, name, " must be from 1 to ", limit, ", got ", value);
  return value;
}

inline int block_size_of(const Call& call) {
  const int64_t size = call.integer("block_size");
  require(size == 8 || size == 16 || size == 32 || size == 64,
          "block_size must be 8, 16, 32 or 64, got ", size);
  return size;
}

inline Axis axis_of(const Call& call, const char* length_attribute) {
  const int size = block_size_of(call),
            length = bounded_attribute(call, length_attribute, kMaxLength);
  return {length, size, static_cast<int>(ceil_div(length, size))};
}

inline MaskBits mask_bits_of(const Call& call) {
  const int size = block_size_of(call);
  if (!call.has("mask_bits")) return {nullptr, 0, size};
  const Shape shape = require_shape(call, "mask_bits", {kUnknown, size, size / 8},
                                    "[masks, block_size, block_size / 8]");
  return {call.data<uint8_t>("mask_bits"), shape[0], size};
}

}  // namespace blocksparse
