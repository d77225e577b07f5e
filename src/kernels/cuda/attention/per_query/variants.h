// Which compiled variant of a kernel that gathers queries serves a call.
#pragma once

#include "kernels/common/attention/attention.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/primitives/copies.h"

namespace blocksparse::cuda::per_query {

template <class Element, int kMostSize>
struct Variant {
  using T = Element;
  static constexpr int kSize = kMostSize;
  static constexpr int kRowBytes = round_up(kSize * sizeof(T), kSpanBytes);  // in a tile
};

// Wider rows would not fit shared memory.
inline bool has_variant(const Attention& op, std::initializer_list<Dense> tensors) {
  constexpr int kMostRowBytes = 256;
  bool found = false;
  with_type(op.q.elements.dtype, [&](auto type) {
    found = std::max(op.k.size, op.v.size) * sizeof type <= kMostRowBytes && op.k.size % 8 == 0 &&
            op.v.size % 8 == 0 && are_copyable<decltype(type)>(tensors);
  });
  return found;
}

// Calls launch(a Variant), for a call that has one.
template <class Launch>
void with_variant(const Attention& op, const Stream& stream, Launch launch) {
  with_product_type(op.q.elements.dtype, stream, [&](auto type) {
    using T = decltype(type);
    if constexpr (sizeof(T) == 2) {
      const int64_t size = std::max(op.k.size, op.v.size);
      if (size <= 32) return launch(Variant<T, 32>{});
      if (size > 64) return launch(Variant<T, 128>{});
    }
    launch(Variant<T, 64>{});
  });
}

}  // namespace blocksparse::cuda::per_query
