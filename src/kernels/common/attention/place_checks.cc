#include "kernels/common/attention/place_checks.h"

#include "kernels/common/core/error.h"

namespace blocksparse {

void check_side(const Side& side, int64_t sequences, const SideRules& rules) {
  const char* rows = rules.has_keys ? " keys" : " queries";
  if (side.bounds) require(!side.bounds[0], "cu_seqlens must start with 0, got ", side.bounds[0]);
  for (int64_t sequence = 0; sequence < sequences; ++sequence) {
    const Side::Claim claim = side.claim(sequence);
    require(!side.lengths || side.has_rows(claim, sequence), "k_lengths must be from 0 to ",
            side.limit, ", as many keys as ",
            rules.has_layout ? "both the layout and a row of page_table hold"
                             : "a row of page_table holds",
            ", got ", claim.end);
    require(side.has_rows(claim, sequence), "cu_seqlens must ascend from 0 to at most the ",
            side.rows, rows, ", but sequence ", sequence, " runs from ", claim.begin, " to ",
            claim.end);
    const int64_t length = claim.end - claim.begin;
    require(!side.bounds || length <= side.limit, "cu_seqlens gives sequence ", sequence, " ",
            length, rows, ", but the layout has ", side.limit);
    require(side.has_positions(claim, rules.allows_negative_offsets),
            rules.has_keys ? "k_offset" : "q_offset",
            rules.allows_negative_offsets ? " must be at most " : " must be from 0 to ",
            side.limit - length, " for ", length, rows,
            rules.has_layout ? " under a layout of " : ", since positions end at ", side.limit,
            ", got ", claim.offset);
  }
}

void check_pages(const Pages& pages, const int64_t* lengths, int64_t samples) {
  for (int64_t sample = 0; sample < samples; ++sample) {
    const int64_t* row = pages.page_table + sample * pages.per_sample;
    for (int64_t column = 0; column * pages.size < lengths[sample]; ++column) {
      require(row[column] < pages.count, "page_table[", sample, ", ", column,
              "] must be one of the ", pages.count, " pages of k, or negative for none, got ",
              row[column]);
    }
  }
}

}  // namespace blocksparse
