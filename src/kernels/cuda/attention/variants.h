// Which compiled variant of a fused kernel serves a call.
#pragma once

#include "kernels/common/attention/attention.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/primitives/copies.h"

namespace blocksparse::cuda {

// kCommon is the common case: 16 bits, heads up to 128, tensors that can be copied, and no option
// but masks, offsets, bounds and the soft cap. It is the same source, without the code for all
// else. kNoBiases leaves out only the biases, ALiBi among them, and takes positions for tokens.
enum class Options { kCommon, kNoBiases, kAll };

template <class Element, int kMostSize, Options kOptions, bool kIsOnHopper = false>
struct Variant {
  using T = Element;
  static constexpr int kSize = kMostSize;
  static constexpr bool kPlain = kOptions == Options::kCommon;
  static constexpr bool kPlainScores = kOptions != Options::kAll, kOnHopper = kIsOnHopper;
  // The kernels for Hopper, too, take only tensors that can be copied.
  static constexpr bool kCopies = kPlain || kOnHopper;
  using Access = std::conditional_t<kCopies, WideAccess<T>, AnyAccess>;
};

inline int64_t largest_size(const Attention& op) { return std::max(op.k.size, op.v.size); }

// Both call launch(a Variant, whether all of `tensors` can be copied).
template <class Launch>
void with_general_variant(const Attention& op, std::initializer_list<Dense> tensors,
                          const Stream& stream, Launch launch) {
  const int64_t size = largest_size(op);
  require(size <= 256, "on a GPU the head sizes must be at most 256, got ", size);
  with_product_type(op.q.elements.dtype, stream, [&](auto type) {
    using T = decltype(type);
    const bool copyable = are_copyable<T>(tensors);
    if (size <= 64) return launch(Variant<T, 64, Options::kAll>{}, copyable);
    if (size <= 128) return launch(Variant<T, 128, Options::kAll>{}, copyable);
    launch(Variant<T, 256, Options::kAll>{}, copyable);
  });
}

// With kOnHopper, only for a call that `hopper::takes`.
template <bool kOnHopper, class Launch>
void with_variant(const Attention& op, std::initializer_list<Dense> tensors, bool is_decoding,
                  const Stream& stream, Launch launch) {
  const bool has_options = is_decoding || op.scores.has_biases() || op.dropout_rate != 0 ||
                           op.q_segments || op.is_paged();
  const bool has_shifts = op.selection.is_given && !op.rows_are_positions;
  const bool needs_tokens = op.dropout_rate != 0 && (op.is_reordered() || has_shifts);
  with_general_variant(op, tensors, stream, [&](auto general, bool copyable) {
    using T = typename decltype(general)::T;
    constexpr int kSize = decltype(general)::kSize;
    if constexpr (sizeof(T) == 2 && kSize <= 128) {
      if (copyable && !has_options) {
        if (kSize == 128 && largest_size(op) <= 96)
          return launch(Variant<T, 96, Options::kCommon, kOnHopper>{}, true);
        return launch(Variant<T, kSize, Options::kCommon, kOnHopper>{}, true);
      }
      // At this size, the mere presence of the biases' code costs segments and dropout up to 12%.
      if (kSize == 64 && !op.scores.has_biases() && !needs_tokens)
        return launch(Variant<T, 64, Options::kNoBiases, kOnHopper>{}, copyable);
      launch(Variant<T, kSize, Options::kAll, kOnHopper>{}, copyable);
    } else if constexpr (!kOnHopper) {
      launch(general, copyable);
    }
  });
}

}  // namespace blocksparse::cuda
