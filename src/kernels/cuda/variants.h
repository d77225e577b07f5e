// Which compiled variant of a fused kernel serves a call.
#pragma once

#include "kernels/common/attention.h"
#include "kernels/cuda/copies.h"
#include "kernels/cuda/launch.h"

namespace blocksparse::cuda {

// kPlain is the common case: 16 bits, heads up to 128, tensors that can be copied, and no option
// but masks, offsets and bounds. It is the same source, without the code for all else.
// kPlainScores leaves out only what changes a score, and takes positions for tokens.
template <class Element, int kMostSize, bool kIsPlain, bool kHasPlainScores = kIsPlain>
struct Variant {
  using T = Element;
  static constexpr int kSize = kMostSize;
  static constexpr bool kPlain = kIsPlain, kPlainScores = kHasPlainScores;
  using Access = std::conditional_t<kPlain, WideAccess<T>, AnyAccess>;
};

// Both call launch(a Variant, whether all of `tensors` can be copied).
template <class Launch>
void with_general_variant(const Attention& op, std::initializer_list<Dense> tensors,
                          const Stream& stream, Launch launch) {
  const int64_t size = std::max(op.k.size, op.v.size);
  require(size <= 256, "on a GPU the head sizes must be at most 256, got ", size);
  with_product_type(op.q.elements.dtype, stream, [&](auto type) {
    using T = decltype(type);
    const bool copyable = are_copyable<T>(tensors);
    if (size <= 64) return launch(Variant<T, 64, false>{}, copyable);
    if (size <= 128) return launch(Variant<T, 128, false>{}, copyable);
    launch(Variant<T, 256, false>{}, copyable);
  });
}

template <class Launch>
void with_variant(const Attention& op, std::initializer_list<Dense> tensors, bool is_decoding,
                  const Stream& stream, Launch launch) {
  const bool has_options = is_decoding || !op.scores.is_plain() || op.dropout_rate != 0 ||
                           op.q_segments || op.is_paged();
  const bool has_shifts = op.selection.is_given && !op.rows_are_positions;
  const bool needs_tokens = op.dropout_rate != 0 && (op.is_reordered() || has_shifts);
  with_general_variant(op, tensors, stream, [&](auto general, bool copyable) {
    using General = decltype(general);
    using T = typename General::T;
    if constexpr (sizeof(T) == 2 && General::kSize <= 128) {
      if (copyable && !has_options) return launch(Variant<T, General::kSize, true>{}, true);
    }
    // At this size, the mere presence of the biases' code costs segments and dropout up to 12%.
    if constexpr (sizeof(T) == 2 && General::kSize == 64) {
      if (op.scores.is_plain() && !needs_tokens)
        return launch(Variant<T, 64, false, true>{}, copyable);
    }
    launch(general, copyable);
  });
}

}  // namespace blocksparse::cuda
