// Which positions of a live block a softmax sees. One word is one query; bit c is key column c.
#pragma once

#include "kernels/common/layout.h"

namespace blocksparse {

// The mask id of a block that hides nothing. Any other id n means mask_bits[n - 1].
constexpr uint32_t kFullBlock = 0;

BS_INLINE uint64_t first_bits(int64_t count) {
  return count <= 0 ? 0 : count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
}

// Any pointer may be null, and then hides nothing.
struct Masks {
  const uint32_t* ids;  // [lut_heads, blocks]
  const uint8_t* bits;  // [count, block_size, block_size / 8], least significant bit first
  int64_t count;
  const uint8_t* key_mask;  // [batch, k_len], non-zero where a key is real
  const int64_t* autoregress_at_key;

  BS_INLINE uint32_t id(const Layout& layout, int64_t head, int64_t block) const {
    return ids ? ids[layout.lut_head(head) * layout.blocks + block] : kFullBlock;
  }

  // Of `width` keys from position `key` on, those that exist and are real.
  BS_INLINE uint64_t real_keys(const Layout& layout, int64_t sample, int key, int width) const {
    const int existing = static_cast<int>(clamp(layout.keys.length - key, 0, width));
    if (!key_mask) return first_bits(existing);
    const uint8_t* real = key_mask + sample * layout.keys.length + key;
    uint64_t word = 0;
    for (int c = 0; c < existing; ++c) word |= uint64_t{real[c] != 0} << c;
    return word;
  }

  // Of `width` keys from position `key` on, all in one block whose mask is `mask_id`, those that
  // the query at position `query` may see. `key` and `width` are multiples of 8.
  BS_INLINE uint64_t allowed_keys(const Layout& layout, uint32_t mask_id, int query, int key,
                                  int width) const {
    if (query >= layout.queries.length) return 0;
    uint64_t word = first_bits(width);
    if (mask_id != kFullBlock) {
      const int size = layout.block_size;
      const int64_t row = int64_t{mask_id - 1} * size + (query & (size - 1));
      const uint8_t* bytes = bits + (row * size + (key & (size - 1))) / 8;
      word = 0;
      for (int i = 0; i < width / 8; ++i) word |= uint64_t{bytes[i]} << (8 * i);
    }
    if (autoregress_at_key) {
      word &= first_bits(clamp(*autoregress_at_key, query + 1, kMaxLength) - key);
    }
    return word;
  }
};

}  // namespace blocksparse
