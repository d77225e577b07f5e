// The rows of a sequence's tensors that lie in one block of the layout, in any order of the tokens.
#pragma once

#include <array>

#include "kernels/common/attention/sequence.h"
#include "kernels/cpu/micro/microkernels.h"
#include "kernels/cpu/runtime/prefetch.h"
#include "kernels/cpu/runtime/streaming.h"
#include "kernels/cpu/runtime/tile_cache.h"

namespace blocksparse::cpu {

// Calls visit(n) for each bit n that is set.
template <class Visit>
void for_each_bit(uint64_t bits, Visit visit) {
  for (; bits != 0; bits &= bits - 1) visit(__builtin_ctzll(bits));
}

// The units that have some of `count` lanes from `first` on, which starts one.
inline Units units_of(int first, int count) {
  return ((1u << ceil_div(count, kUnit)) - 1) << first / kUnit;
}

// As std::iota, but in whole units, which the compiler makes vectors of.
template <class T>
void count_up(T* to, int count, int first) {
  for (int unit = 0; unit < count; unit += kUnit) {
    for (int n = 0; n < kUnit; ++n) to[unit + n] = first + unit + n;
  }
}

// A 1 in each byte that is not 0.
inline uint64_t nonzero_bytes(uint64_t word) {
  constexpr uint64_t kOnes = 0x0101010101010101, kLowBits = 0x7f * kOnes;
  return (((word & kLowBits) + kLowBits) | word) >> 7 & kOnes;
}

// The units that have one of the `filled` lanes. The product moves byte n to bit n of the top byte.
inline Units units_with(uint64_t filled) {
  return nonzero_bytes(filled) * 0x0102040810204080 >> 56;
}

// One block of an order.
struct Slots {
  const uint32_t* tokens;
  uint64_t filled;  // a bit for each slot whose token has a row

  Slots(const Order& order, const Side& side, int start, int size)
      : tokens(order.tokens + start), filled(first_bits(size)) {
    const uint32_t rows = side.rows;
    uint32_t empty = 0;  // counting takes a few vector instructions, and mostly finds none
    for (const uint32_t* unit = tokens; unit < tokens + size; unit += kUnit) {
      for (int slot = 0; slot < kUnit; ++slot) empty += unit[slot] >= rows;
    }
    for (int slot = 0; empty > 0 && slot < size; ++slot)
      filled ^= uint64_t{tokens[slot] >= rows} << slot;
  }
  static Slots of_queries(const Attention& op, int start) {
    return {op.q_order, op.q_side, start, op.block_size()};
  }
  static Slots of_keys(const Attention& op, int start) {
    return {op.k_order, op.k_side, start, op.block_size()};
  }
};

// Calls visit(first slot, tokens) for runs of adjacent tokens that cover the slots in `filled`.
template <class Visit>
void for_each_token_run(const uint32_t* tokens, uint64_t filled, Visit visit) {
  while (filled != 0) {
    const int first = __builtin_ctzll(filled);
    int end = first + 1;
    while (end < 64 && (filled >> end & 1) && tokens[end] == tokens[end - 1] + 1) ++end;
    visit(first, Extent{static_cast<int>(tokens[first]), end - first, 0});
    filled &= ~first_bits(end);
  }
}

// Calls visit(first row of the block, keys) for runs of adjacent rows that cover the keys of the
// block at position `start`.
template <class Visit>
void for_each_key_run(const Sequence& sequence, int start, Visit visit) {
  if (sequence.op().is_reordered()) {
    const Slots slots = Slots::of_keys(sequence.op(), start);
    return for_each_token_run(slots.tokens, slots.filled, visit);
  }
  const Extent keys = sequence.keys.within(start, sequence.op().block_size());
  visit(keys.first - start, keys);
}

// Whether stores to a tensor's rows should stream.
inline bool is_streamed(const Attention& op, const Dense& dense) {
  const uint64_t places = reinterpret_cast<uintptr_t>(dense.elements.data) | dense.head_bytes;
  return kCanStream && op.is_reordered() && places % kCacheLine == 0 &&
         op.batch * dense.sample_bytes >= kLeastStreamedBytes;
}

inline Patch adjacent_keys(const Sequence& sequence, const Dense& dense, const Extent& keys) {
  return {sequence.key_at(dense, sequence.key_place(keys.first)), sequence.key_rows(dense).stride(),
          keys.count, dense.size};
}

// A row for each position of the block at `start`, of which those in `present` are to be used.
inline Patch key_patch(const Sequence& sequence, const Dense& dense, int start, uint64_t present) {
  static constexpr auto kCounting = [] {
    std::array<uint32_t, 2 * kGroupPositions> numbers{};  // 0 up to the middle
    for (int n = 0; n < kGroupPositions; ++n) numbers[kGroupPositions + n] = n;
    return numbers;
  }();
  const Attention& op = sequence.op();
  const Rows rows = sequence.key_rows(dense);
  if (op.is_reordered())
    return {
        rows.first, rows.stride(),         op.block_size(), rows.size, op.k_order.tokens + start,
        present,    is_streamed(op, dense)};
  const Extent keys = sequence.keys.within(start, op.block_size());
  const Patch adjacent = adjacent_keys(sequence, dense, keys);
  if (present == first_bits(keys.count)) return adjacent;
  return {adjacent.elements,
          adjacent.stride,
          op.block_size(),
          rows.size,
          &kCounting[kGroupPositions - (keys.first - start)],
          present};
}

// Asks for the rows of the block at position `start` to be prefetched.
inline void expect_keys(Lookahead& lookahead, const Sequence& sequence, const Dense& dense,
                        int start) {
  const Attention& op = sequence.op();
  if (!op.is_reordered())
    return expect(lookahead,
                  adjacent_keys(sequence, dense, sequence.keys.within(start, op.block_size())));
  const Slots slots = Slots::of_keys(op, start);
  expect(lookahead, sequence.key_rows(dense), slots.tokens, slots.filled);
}

// Of the block at position `start`, the keys that have a row.
inline uint64_t keys_in_block(const Sequence& sequence, int start) {
  if (sequence.op().is_reordered()) return Slots::of_keys(sequence.op(), start).filled;
  const Extent keys = sequence.keys.within(start, sequence.op().block_size());
  return keys.count == 0 ? 0 : first_bits(keys.count) << (keys.first - start);
}

// As Sequence::real_keys, for the block at position `start`.
inline uint64_t real_keys_in_block(const Sequence& sequence, int start) {
  const Attention& op = sequence.op();
  if (!op.is_reordered()) return sequence.real_keys(start, op.block_size());
  const Slots slots = Slots::of_keys(op, start);
  if (!op.key_mask) return slots.filled;
  const uint8_t* key_mask = op.key_mask + sequence.sample * op.k_side.rows;
  uint64_t real = 0;
  for_each_bit(slots.filled,
               [&](int slot) { real |= uint64_t{key_mask[slots.tokens[slot]] != 0} << slot; });
  return real;
}

}  // namespace blocksparse::cpu
