// A thread block writes the entries of one group of a GroupTable, from marks in any order and with
// repeats.
//
// A bitmap of the marks' places along the line sorts them and joins the repeats. It covers a window
// at a time, so that its size is bounded.
#pragma once

#include "kernels/common/sparsity/group_table.h"
#include "kernels/common/sparsity/mask.h"
#include "kernels/cuda/primitives/lanes.h"

namespace blocksparse::cuda {

// Some queries of a member have a block.
struct Mark {
  uint32_t cross;  // kSpare if this is no mark
  int member;
  uint32_t pattern;
};

template <int kThreads>
class GroupListing {
 public:
  static BS_INLINE int window_words(int crosses) {
    constexpr int kMostWords = 2048;
    return crosses < 32 * kMostWords ? (crosses / 1024 + 1) * 32 : kMostWords;
  }
  // The bitmap, and for each of its words and its end the number of the next entry.
  static int shared_bytes(int crosses) {
    return (2 * window_words(crosses) + 1) * sizeof(uint32_t);
  }

  // `table` is of one head, and has room from `offset` on.
  BS_DEVICE GroupListing(const GroupTable& table, uint32_t offset, int crosses)
      : table_(table), offset_(offset), crosses_(crosses), words_(window_words(crosses)) {}

  // mark_at(n) gives each of `marks`; mask_id(cross, member, joined pattern) completes an entry.
  // The group's members are the lines from `first_line` on.
  template <class MarkAt, class MaskId>
  BS_DEVICE void write(int group, uint32_t first_line, uint32_t marks, MarkAt mark_at,
                       MaskId mask_id) const {
    uint32_t end = offset_;
    for (int first = 0; first < crosses_; first += 32 * words_) {
      const auto for_each_mark = [&](auto visit) {
        for (uint32_t n = thread_index(); n < marks; n += kThreads) {
          const Mark mark = mark_at(n);
          const uint32_t bit = mark.cross - first;
          if (bit < 32u * words_) visit(mark, bit / 32, 1u << bit % 32);
        }
        sync_threads();
      };
      for (int word = thread_index(); word < words_; word += kThreads)
        store_shared(bitmap(word), 0u);
      sync_threads();
      for_each_mark([&](Mark, int word, uint32_t bit) { or_shared(bitmap(word), bit); });
      if (warp_index() == 0) open_entries(first, end);
      sync_threads();
      end = load_shared<uint32_t>(before(words_));
      for_each_mark([&](Mark mark, int word, uint32_t bit) {
        const uint32_t entry = load_shared<uint32_t>(before(word)) +
                               count_bits(load_shared<uint32_t>(bitmap(word)) & (bit - 1));
        or_global(record(entry) + 2 + mark.member, mark.pattern);
      });
    }
    for (uint32_t entry = offset_ + thread_index(); entry < end; entry += kThreads)
      complete(entry, mask_id);
    const int field = thread_index();
    if (field < 2 + table_.members) {
      store_global<uint32_t>(record(group) + field, field == 0   ? offset_
                                                    : field == 1 ? end - offset_
                                                                 : first_line + field - 2);
    }
  }

 private:
  BS_DEVICE int bitmap(int word) const { return shared_address(word * sizeof(uint32_t)); }
  BS_DEVICE int before(int word) const { return bitmap(words_ + word); }
  BS_DEVICE uint32_t* record(uint32_t at) const { return const_cast<uint32_t*>(table_.record(at)); }

  // An entry with empty patterns for each bit of the window, from `end` on. For one warp.
  BS_DEVICE void open_entries(int first_cross, uint32_t end) const {
    for (int word = lane_index(); word < words_; word += 32) {
      uint32_t bits = load_shared<uint32_t>(bitmap(word));
      uint32_t entry = take_in_turn(end, count_bits(bits));
      store_shared(before(word), entry);
      for (; bits != 0; bits &= bits - 1, ++entry) {
        const int lowest = count_bits(~bits & (bits - 1));
        store_global<uint32_t>(record(entry), first_cross + 32 * word + lowest);
        for (int member = 0; member < table_.members; ++member)
          store_global(record(entry) + 2 + member, 0u);
      }
      sync_warp();
    }
    if (lane_index() == 0) store_shared(before(words_), end);
  }

  // From patterns to flags and mask ids.
  template <class MaskId>
  BS_DEVICE void complete(uint32_t entry, MaskId mask_id) const {
    uint32_t* fields = record(entry);
    uint32_t flags = 0;
    for (int member = 0; member < table_.members; ++member) {
      const uint32_t pattern = load_global<uint32_t>(fields + 2 + member);
      if (pattern == 0) continue;
      const uint32_t id = mask_id(load_global<uint32_t>(fields), member, pattern);
      flags |= (1u | (id != kFullBlock) << 8) << member;
      store_global(fields + 2 + member, id);
    }
    store_global(fields + 1, flags);
  }

  GroupTable table_;
  uint32_t offset_;
  int crosses_, words_;
};

}  // namespace blocksparse::cuda
