#include "kernels/cpu/masks/segments.h"

#include <map>

#include "kernels/cpu/masks/block_range.h"

namespace blocksparse::cpu {
namespace {

// Calls visit(id) for each run of equal ids among some positions from `start` on.
template <class IdAt, class Visit>
void for_each_run(int start, uint64_t positions, IdAt id_at, Visit visit) {
  while (positions != 0) {
    const int64_t id = id_at(start + __builtin_ctzll(positions));
    visit(id);
    do positions &= positions - 1;
    while (positions != 0 && id_at(start + __builtin_ctzll(positions)) == id);
  }
}

}  // namespace

Segments::Segments(const Attention& op) {
  if (!op.q_segments || op.is_reordered()) return;
  const int size = op.block_size();
  for (int64_t index = 0; index < op.sequences; ++index) {
    const Sequence sequence(op, index, 0);
    const auto key_id = [&](int at) { return sequence.key_segment(sequence.keys.row_of(at)); };
    const auto query_id = [&](int at) {
      return sequence.query_segment(sequence.queries.row_of(at));
    };
    const BlockRange rows(sequence.queries, size), blocks(sequence.keys, size);
    starts_.push_back(
        {int64_t(rows_.size()) - rows.first, int64_t(key_blocks_.size()) - blocks.first});

    std::map<int64_t, SegmentReach> documents;
    for (int block = blocks.first; block < blocks.end; ++block) {
      SegmentReach all;
      for_each_run(block * size, sequence.real_keys(block * size, size), key_id, [&](int64_t id) {
        const SegmentReach run{{id, id}, block, block + 1};
        documents[id].add(run);
        all.add(run);
      });
      key_blocks_.push_back(all.ids);
    }
    for (int row = rows.first; row < rows.end; ++row) {
      SegmentReach& reach = rows_.emplace_back();
      for_each_run(row * size, sequence.real_queries(row * size, size), query_id, [&](int64_t id) {
        reach.add({{id, id}});  // also if no key has it
        reach.add(documents[id]);
      });
    }
  }
}

}  // namespace blocksparse::cpu
