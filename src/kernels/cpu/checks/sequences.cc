#include "kernels/cpu/checks/sequences.h"

#include <algorithm>

#include "kernels/common/attention/sequence.h"
#include "kernels/common/core/error.h"
#include "kernels/cpu/selection/table_sharing.h"

namespace blocksparse::cpu {
namespace {

// `rows` is "queries" or "keys", and `offset` the name of their offset.
void check_side(const Attention& op, const Side& side, int64_t sequence, const char* rows,
                const char* offset) {
  const Side::Claim claim = side.claim(sequence);
  if (side.lengths) {
    require(side.has_rows(claim, sequence), "k_lengths must be from 0 to ", side.limit,
            op.selection.is_given
                ? ", as many keys as a row of page_table holds, got "
                : ", as many keys as both the layout and a row of page_table hold, got ",
            claim.end);
  }
  require(side.has_rows(claim, sequence), "cu_seqlens must ascend from 0 to at most the ",
          side.rows, " ", rows, ", but sequence ", sequence, " runs from ", claim.begin, " to ",
          claim.end);
  const int64_t length = claim.end - claim.begin;
  require(!side.bounds || length <= side.limit, "cu_seqlens gives sequence ", sequence, " ", length,
          " ", rows, ", but the layout has ", side.limit);
  require(side.has_positions(claim, op.has_k_offset()), offset,
          op.has_k_offset() ? " must be at most " : " must be from 0 to ", side.limit - length,
          " for ", length, " ", rows,
          op.selection.is_given ? ", since positions end at " : " under a layout of ", side.limit,
          ", got ", claim.offset);
}

void check_pages(const Sequence& sequence, int64_t row) {
  const Attention& op = sequence.op();
  const GroupTable table = sequence.table(op.rows);
  const LineTable::Span span = table.span(row);
  for (uint32_t at = span.offset; at < span.offset + span.count; ++at) {
    const int key = table.cross(at) * op.block_size();
    if (key >= sequence.keys.end()) return;
    const int64_t page = sequence.key_place(key).sample;
    require(page < op.pages.count, "page_table[", sequence.sample, ", ", key / op.pages.size,
            "] must be one of the ", op.pages.count, " pages of k, or negative for none, got ",
            page);
  }
}

// For the heads that have their own tables.
double check_sequence(const Attention& op, int64_t index) {
  const int size = op.block_size();
  double blocks = 0;
  for (int64_t head = 0; head < op.q.heads; head += heads_per_table(op)) {
    const Sequence sequence(op, index, head);
    const Extent queries = sequence.queries;
    for (int row = queries.first / size; queries.count > 0 && row * size < queries.end(); ++row) {
      blocks += op.has_own_tables ? sequence.table(op.rows).span(row).count
                                  : check_record(op, op.rows, "rows", head, row);
      if (op.is_paged()) check_pages(sequence, row);
    }
  }
  return blocks;
}

}  // namespace

void check_places(const Attention& op) {
  if (op.is_packed()) {
    for (const Side* side : {&op.q_side, &op.k_side})
      require(side->bounds[0] == 0, "cu_seqlens must start with 0, got ", side->bounds[0]);
  }
  for (int64_t sequence = 0; sequence < op.sequences; ++sequence) {
    check_side(op, op.q_side, sequence, "queries", "q_offset");
    check_side(op, op.k_side, sequence, "keys", "k_offset");
  }
}

int64_t check_record(const Attention& op, const GroupTable& of_all_heads, const char* name,
                     int64_t head, int64_t record) {
  const GroupTable table = of_all_heads.of_head(head);
  const LineTable::Span span = table.span(record);
  require(table.is_sound(span, op.keys.blocks), name, "[", head, ", ", record,
          "] must point into the table, got the offset ", span.offset, " and the count ",
          span.count);
  for (int64_t at = span.offset, least = 0; at < int64_t{span.offset} + span.count; ++at) {
    const int64_t cross = table.cross(at);
    // A lone member has each of the entries, whatever their flags say.
    uint32_t id = table.members == 1 ? table.mask_id(at, 0) : kFullBlock;
    for (int member = 0; table.members > 1 && member < table.members; ++member) {
      if (table.flags(at) >> member & 1) id = std::max(id, table.mask_id(at, member));
    }
    require(least <= cross && cross < op.keys.blocks && id <= op.masks.count, name, "[", head, ", ",
            at, "] must have a key block from ", least, " to ", op.keys.blocks - 1,
            table.members == 1 ? " and a mask id up to " : " and mask ids up to ", op.masks.count,
            ", got ", cross, " and ", id);
    least = cross + 1;
  }
  return span.count;
}

double check_sequences(const Attention& op) {
  check_places(op);
  const bool are_alike = sequences_are_alike(op);
  double blocks = 0;
  for (int64_t index = 0; index < (are_alike ? 1 : op.sequences); ++index)
    blocks += check_sequence(op, index);
  return blocks * (are_alike ? op.sequences : 1) * heads_per_table(op);
}

}  // namespace blocksparse::cpu
