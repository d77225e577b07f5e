#include "kernels/cpu/checks/tables.h"

#include "kernels/common/core/error.h"

namespace blocksparse::cpu {
namespace {

void check_lines(const Layout& layout, bool columns) {
  const char* name = columns ? "tn_lut" : "nn_lut";
  const int64_t lines = columns ? layout.keys.blocks : layout.queries.blocks;
  const int64_t crosses = columns ? layout.queries.blocks : layout.keys.blocks;
  for (int64_t head = 0; head < layout.lut_heads; ++head) {
    const LineTable table = columns ? layout.columns(head) : layout.rows(head);
    int64_t at = lines;
    for (int64_t line = 0; line < lines; ++line) {
      const auto [offset, count] = table.span(line);
      const int64_t left = lines + layout.blocks - at;
      require(offset == at && count <= left, name, "[", head, ", ", line, "] must be the offset ",
              at, " and a count up to ", left, ", got ", offset, " and ", count);
      for (int64_t least = 0, end = at + count; at < end; ++at) {
        const auto [id, cross] = table.entry(at);
        const int64_t first_id = columns ? 0 : at - lines;
        const int64_t last_id = columns ? layout.blocks - 1 : first_id;
        require(first_id <= id && id <= last_id && least <= cross && cross < crosses, name, "[",
                head, ", ", at, "] must be a block id from ", first_id, " to ", last_id,
                " and a block from ", least, " to ", crosses - 1, ", got ", id, " and ", cross);
        least = cross + 1;
      }
    }
  }
}

}  // namespace

void check_coordinates(const Layout& layout) {
  for (int64_t head = 0; head < layout.lut_heads; ++head) {
    for (int64_t id = 0; id < layout.blocks; ++id) {
      const Coordinate at = layout.coordinate(head, id);
      require(layout.contains(at) || (at.query_block == kSpare && at.key_block == kSpare),
              "nt_lut[", head, ", ", id, "] must be spare or lie inside ", layout.queries.blocks,
              " x ", layout.keys.blocks, " blocks, got ", at.query_block, " and ", at.key_block);
    }
  }
}

void check_rows(const Layout& layout) { check_lines(layout, false); }
void check_columns(const Layout& layout) { check_lines(layout, true); }

void check_mask_ids(const Layout& layout, const Masks& masks) {
  for (int64_t at = 0; masks.ids && at < layout.lut_heads * layout.blocks; ++at) {
    require(masks.ids[at] <= masks.bits.count, "mask_ids must be at most ", masks.bits.count,
            ", the number of masks, got ", masks.ids[at]);
  }
}

}  // namespace blocksparse::cpu
