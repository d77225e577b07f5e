// Reads a span of keys and then its values, for some key heads, in the order in which they lie.
#pragma once

#include <algorithm>
#include <cstring>

#include "kernels/cpu/attention/decode/key_walk.h"
#include "kernels/cpu/runtime/executor.h"
#include "kernels/cpu/runtime/prefetch.h"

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

  Stretch keys_of(const KeySpan& span) const { return {keys_, span.keys, span.count}; }
  // `starts` is filled up as in a KeySpan.
  Stretch values_at(const char* const* starts, int count) const { return {values_, starts, count}; }

  // Calls use(step, its first key in the span, head), for `heads` from the span's own on. It also
  // starts to prefetch the rows that come `then`.
  template <class Use>
  static void read(Stretch now, Stretch then, int heads, Use use) {
    const Source& source = now.source;
    // While one chunk of keys is read, the next is prefetched.
    const int chunk =
        kStreamRows * heads * source.bytes >= kLeastStreamBytes ? kStepKeys : kSpanKeys;
    for (int first = 0; first < now.count; first += kStepKeys) {
      const int count = std::min(kStepKeys, now.count - first);
      const int into_chunk = first % chunk, next_chunk = first - into_chunk + chunk;
      const bool is_last = next_chunk >= now.count;
      Streams streams(is_last ? then : now, (is_last ? 0 : next_chunk) + into_chunk / kStreams,
                      chunk, heads);
      for (int head = 0; head < heads; ++head) {
        const RowList rows{now.starts + first, head * source.dense.head_bytes};
        CacheStep step{
            source.readable(rows, count), {}, source.dense.elements.dtype, count, source.columns};
        std::fill_n(step.upcoming, kStreams, rows.starts[0] + rows.shift);
        streams.advance(step.upcoming);
        use(step, first, head);
      }
    }
  }

 private:
  // k or v. Rows that the microkernels would read past are copied, a step at a time, and padded.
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
      char* room = executor.scratch<char>(kStepKeys * padded);
      std::memset(room, 0, kStepKeys * padded);
      for (int n = 0; n < kStepKeys; ++n) copies_[n] = room + n * padded;
    }

    RowList readable(RowList rows, int count) const {
      if (columns == dense.size) return rows;
      for (int n = 0; n < count; ++n) std::memcpy(copies_[n], rows.starts[n] + rows.shift, bytes);
      return {copies_, 0};
    }

   private:
    char* copies_[kStepKeys] = {};
  };

  // Finds what each product prefetches. It cuts the rows of `chunk` keys, in all heads, into
  // kStreams equal streams, and moves along them.
  class Streams {
   public:
    // `key` is where the first stream starts, or has got to.
    Streams(const Stretch& stretch, int key, int chunk, int heads)
        : starts_(stretch.starts),
          head_bytes_(stretch.source.dense.head_bytes),
          bytes_(stretch.source.bytes),
          count_(stretch.count),
          apart_(chunk / kStreams),
          heads_(heads),
          key_(key) {}

    // Sets where each stream goes on. An entry stays as it is if its stream has ended, or if there
    // are gaps between its rows; such rows are prefetched right here.
    BS_INLINE void advance(const char* (&upcoming)[kStreams]) {
      RowList rows[kStreamRows];
      const int first = key_;
      for (RowList& row : rows) {
        row = {starts_ + key_, head_ * head_bytes_};
        if (++head_ == heads_) head_ = 0, ++key_;
      }
      for (int stream = 0; stream < kStreams && first + stream * apart_ < count_; ++stream) {
        const auto start = [&](RowList row) { return row.starts[stream * apart_] + row.shift; };
        if (start(rows[kStreamRows - 1]) - start(rows[0]) == (kStreamRows - 1) * bytes_) {
          upcoming[stream] = start(rows[0]);
          continue;
        }
        for (const RowList row : rows) prefetch_row(start(row), 0, bytes_);
      }
    }

   private:
    const char* const* starts_;
    int64_t head_bytes_, bytes_;
    int count_, apart_, heads_, key_, head_ = 0;
  };

  Source keys_, values_;
};

}  // namespace blocksparse::cpu
