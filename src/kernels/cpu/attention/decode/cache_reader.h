// Reads a span of keys and then its values, for some key heads, in the order in which they lie.
#pragma once

#include <algorithm>
#include <cstring>

#include "kernels/cpu/attention/decode/key_walk.h"
#include "kernels/cpu/runtime/executor.h"
#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {

class CacheReader {
  class Source;

 public:
  // The keys of a span, or its values.
  struct Stretch {
    const Source& source;
    const char* const* starts;
    int count;
  };

  CacheReader(const Attention& op, const DecodingKernels& kernels, Executor& executor)
      : keys_(op.k, kernels, executor), values_(op.v, kernels, executor) {}

  Stretch keys_of(const KeySpan& span) const { return {keys_, span.keys, rows_in(span)}; }
  Stretch values_of(const KeySpan& span) const { return {values_, span.values, rows_in(span)}; }
  // `starts` is filled up as in a KeySpan.
  Stretch values_at(const char* const* starts, int count) const { return {values_, starts, count}; }

  // Calls use(step, its first key in the span, head), for `heads` from the span's own on. It also
  // starts to prefetch the rows of the same tensor that come `then`.
  template <class Use>
  static void read(Stretch now, Stretch then, int heads, Use use) {
    const Source& source = now.source;
    const int end = round_up(now.count, kStepKeys);
    const int lead = kStepKeys * heads * source.bytes < kLeastLeadBytes ? 2 * kStepKeys : kStepKeys;
    for (int first = 0; first < now.count; first += kStepKeys) {
      const int count = std::min(kStepKeys, now.count - first), later = first + lead;
      Stream<kStepKeys> stream(later < end                ? now.starts + later
                               : later - end < then.count ? then.starts + (later - end)
                                                          : now.starts + first,
                               heads, source.dense);
      for (int head = 0; head < heads; ++head) {
        const RowList rows{now.starts + first, head * source.dense.head_bytes};
        use(CacheStep{source.readable(rows, count), stream.next(), source.dense.elements.dtype,
                      count, source.columns},
            first, head);
      }
    }
  }

  // The same with use(span, head), for the products that take a whole span.
  template <class Use>
  static void read_whole(Stretch now, Stretch then, int heads, float* room, Use use) {
    const Source& source = now.source;
    Stream<kSpanKeys> stream(then.count > 0 ? then.starts : now.starts, heads, source.dense);
    for (int head = 0; head < heads; ++head) {
      const RowList rows{now.starts, head * source.dense.head_bytes};
      use(CacheSpan{source.readable(rows, now.count), source.dense.elements.dtype, now.count,
                    source.dense.size, source.columns, room, stream.next()},
          head);
    }
  }

 private:
  static int rows_in(const KeySpan& span) { return span.is_guess ? kSpanKeys : span.count; }

  // k or v. Rows that the microkernels would read past are copied and padded.
  class Source {
   public:
    const Dense& dense;
    const int64_t bytes, columns;  // of a row in the tensor, and of a readable one

    Source(const Dense& dense, const DecodingKernels& kernels, Executor& executor)
        : dense(dense),
          bytes(dense.size * size_of(dense.elements.dtype)),
          columns(round_up(dense.size, kernels.columns)) {
      if (columns == dense.size) return;
      const int64_t padded = columns * size_of(dense.elements.dtype);
      char* room = executor.scratch<char>(kSpanKeys * padded);
      std::memset(room, 0, kSpanKeys * padded);
      for (int n = 0; n < kSpanKeys; ++n) copies_[n] = room + n * padded;
    }

    RowList readable(RowList rows, int count) const {
      if (columns == dense.size) return rows;
      for (int n = 0; n < count; ++n) std::memcpy(copies_[n], rows.starts[n] + rows.shift, bytes);
      return {copies_, 0};
    }

   private:
    char* copies_[kSpanKeys];
  };

  // The rows of kKeys keys in all heads, in the order of memory, which arrives fastest when
  // it is read upwards. The product of each head prefetches the next kKeys of them.
  template <int kKeys>
  class Stream {
   public:
    Stream(const char* const* starts, int heads, const Dense& dense)
        : key_(starts),
          head_bytes_(dense.head_bytes),
          heads_(heads),
          heads_are_inner_(dense.head_bytes < dense.row_bytes) {}

    BS_INLINE const char* const* next() {
      if (heads_ == 1) return key_;
      if (!heads_are_inner_) {
        const int64_t shift = head_++ * head_bytes_;
        _Pragma("GCC unroll 16") for (int n = 0; n < kKeys; ++n) rows_[n] = key_[n] + shift;
        return rows_;
      }
      _Pragma("GCC unroll 16") for (int n = 0; n < kKeys; ++n) {
        rows_[n] = *key_ + head_ * head_bytes_;
        if (++head_ == heads_) head_ = 0, ++key_;
      }
      return rows_;
    }

   private:
    const char* const* key_;
    int64_t head_bytes_;
    int heads_, head_ = 0;
    bool heads_are_inner_;
    const char* rows_[kKeys];
  };

  Source keys_, values_;
};

}  // namespace blocksparse::cpu
