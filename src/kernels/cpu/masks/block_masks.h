// Which positions of a table's block a query sees, whoever has made the table.
#pragma once

#include <algorithm>
#include <cstring>

#include "kernels/common/attention/sequence.h"

namespace blocksparse::cpu {

// The tables that the CPU makes store no mask for the causal diagonal, so that their rows can share
// entries. A block's mask id alone therefore does not tell whether it is full. `key` is always the
// first position of the block.
class BlockMasks {
 public:
  explicit BlockMasks(const Sequence& sequence)
      : bits_(sequence.op().masks),
        choosers_(sequence.op().selection.choosers),
        size_(sequence.op().block_size()),
        lead_(sequence.causal_lead()) {}

  // Whether the block's queries from `query` on see all of it.
  bool is_full(uint32_t id, int query, int key) const {
    return id == kFullBlock && !is_cut(query, key);
  }

  // The keys that `query` sees.
  uint64_t word(uint32_t id, int query, int key) const {
    return stored_word(id, query) & first_bits(query + lead_ - key);
  }
  // The same, if there were no causal rule.
  uint64_t stored_word(uint32_t id, int query) const {
    if (id == kFullBlock || !choosers_) return bits_.word(id, query, 0, size_);
    return choosers_[id] >> (query & (size_ - 1)) & 1 ? first_bits(size_) : 0;
  }

  // As `word`, for `count` queries from `query` on. A Word has a bit for each key of a block.
  template <class Word>
  void read(uint32_t id, int query, int count, int key, Word* words) const {
    if (id == kFullBlock) {
      std::memset(words, 0xff, count * sizeof(Word));
    } else if (!choosers_) {
      std::memcpy(words, bits_.byte(id, query, 0), count * sizeof(Word));
    } else {
      for (int n = 0; n < count; ++n) words[n] = stored_word(id, query + n);
    }
    if (!is_cut(query, key)) return;
    for (int n = 0; n < count; ++n) words[n] &= first_bits(query + n + lead_ - key);
  }

 private:
  bool is_cut(int query, int key) const { return query + lead_ - key < size_; }

  MaskBits bits_;
  const uint64_t* choosers_;
  int size_, lead_;
};

}  // namespace blocksparse::cpu
