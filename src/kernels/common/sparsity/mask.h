// Which positions of a live block a softmax sees. One word is one query; bit c is key column c.
#pragma once

#include "kernels/common/sparsity/layout.h"

namespace blocksparse {

// The mask id of a block that hides nothing. Any other id n means mask_bits[n - 1].
constexpr uint32_t kFullBlock = 0;

BS_INLINE uint64_t first_bits(int64_t count) {
  return count <= 0 ? 0 : count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
}

// A bit for each of eight bytes: is it not 0?
BS_INLINE uint32_t flags_of_bytes(uint64_t bytes) {
  constexpr uint64_t kLowBits = 0x7f7f7f7f7f7f7f7f;
  const uint64_t top_bits = (((bytes & kLowBits) + kLowBits) | bytes) & ~kLowBits;
  return top_bits * 0x0002040810204081 >> 56;  // shifted copies, which meet in the top byte
}

// The distinct element masks of a layout.
struct MaskBits {
  const uint8_t* bytes;  // [count, block_size, block_size / 8], least significant bit first
  int64_t count;
  int block_size;

  // The byte that holds a query's bit for a key, in any block but a full one.
  BS_INLINE const uint8_t* byte(uint32_t id, int query, int key) const {
    const uint32_t row_bytes = block_size / 8u, last = block_size - 1;
    return bytes + uint64_t{id - 1} * (block_size * row_bytes) +
           ((query & last) * row_bytes + (key & last) / 8);
  }

  // Of `width` keys from `key` on, both multiples of 8 and within one block, those that `query`
  // sees.
  BS_INLINE uint64_t word(uint32_t id, int query, int key, int width) const {
    if (id == kFullBlock) return first_bits(width);
    const uint8_t* first = byte(id, query, key);
    uint64_t word = 0;
    for (int i = 0; i < width / 8; ++i) word |= uint64_t{first[i]} << (8 * i);
    return word;
  }
};

// Of `width` keys from position `key` on, those that exist and that `key_mask`, if any, leaves.
BS_INLINE uint64_t real_keys_of(const uint8_t* key_mask, int k_len, int64_t sample, int key,
                                int width) {
  const int existing = k_len - key < width ? k_len - key : width;
  if (!key_mask) return first_bits(existing);
  uint64_t word = 0;
  for (int c = 0; c < existing; ++c) word |= uint64_t{key_mask[sample * k_len + key + c] != 0} << c;
  return word;
}

// What the chain's softmax hides. Any pointer may be null, and then hides nothing.
struct Masks {
  const uint32_t* ids;  // [lut_heads, blocks]
  MaskBits bits;
  const uint8_t* key_mask;  // [batch, k_len], non-zero where a key is real
  const int64_t* autoregress_at_key;

  BS_INLINE uint32_t id(const Layout& layout, int64_t head, int64_t block) const {
    return ids ? ids[layout.lut_head(head) * layout.blocks + block] : kFullBlock;
  }

  BS_INLINE uint64_t real_keys(const Layout& layout, int64_t sample, int key, int width) const {
    return real_keys_of(key_mask, layout.keys.length, sample, key, width);
  }

  // Of `width` keys from position `key` on, all in one block whose mask is `mask_id`, those that
  // the query at position `query` may see. `key` and `width` are multiples of 8.
  BS_INLINE uint64_t allowed_keys(const Layout& layout, uint32_t mask_id, int query, int key,
                                  int width) const {
    if (query >= layout.queries.length) return 0;
    uint64_t word = bits.word(mask_id, query, key, width);
    if (autoregress_at_key) {
      word &= first_bits(clamp(*autoregress_at_key, query + 1, kMaxLength) - key);
    }
    return word;
  }
};

}  // namespace blocksparse
