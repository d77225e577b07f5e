#include "kernels/common/ops/sparsity_arguments.h"

#include <algorithm>

#include "kernels/common/ops/layout_arguments.h"

namespace blocksparse {
namespace {

GroupTable table_of(const Call& call, const char* name, const Axis& lines, int members,
                    int64_t heads) {
  const Shape shape =
      require_shape(call, name, {kUnknown, kUnknown, 2 + members}, "[heads, records, 2 + members]");
  const int groups = ceil_div(lines.blocks, members);
  require(may_be(shape[0], 1, heads), "layout must have 1 head or the ", heads, " of q, got ",
          shape[0]);
  require(shape[1] == kUnknown || (groups <= shape[1] && shape[1] - groups <= kMaxBlocks), name,
          " must have ", groups, " records and at most ", kMaxBlocks, " more, got ", shape[1]);
  return {call.data<uint32_t>(name), shape[0], shape[1], groups, members};
}

// Makes `axis`, which is of the tokens, that of the slots.
Order order_of(const Call& call, const char* input, Axis& axis) {
  const Order order{call.data<uint32_t>(input), axis.length};
  const int64_t given = call.input(input).shape[0];
  const int64_t slots = given == kUnknown ? round_up(axis.length, axis.block_size) : given;
  require(axis.length <= slots && slots <= kMaxLength && slots % axis.block_size == 0, input,
          " must have from ", axis.length, " to ", kMaxLength, " slots, in whole blocks, got ",
          slots);
  axis.length = slots;
  axis.blocks = slots / axis.block_size;
  return order;
}

void reorder(const Call& call, Attention& op) {
  if (!call.has("q_order") && !call.has("k_order")) return;
  require(call.has("q_order") && call.has("k_order"), "q_order and k_order go together");
  require(!call.has("q_offset"), "q_order cannot be given with q_offset");
  require(!call.has("mask"), "q_order cannot be given with mask");
  op.q_order = order_of(call, "q_order", op.queries);
  op.k_order = order_of(call, "k_order", op.keys);
  op.q_side.limit = op.queries.length;
  op.k_side.limit = op.keys.length;
}

// Ids are counted in 32 bits within one head of one sample.
constexpr int64_t kMostIds = int64_t{1} << 30;

// All but the ids and the sizes that only they decide. The axes shrink to the shifted positions.
void begin_selection(const Call& call, bool is_per_query, Attention& op) {
  Selection& selection = op.selection;
  const int size = op.block_size(), q_len = op.q.axis.length;
  selection.is_given = true;
  selection.is_causal = call.flag("causal");
  selection.is_per_query = is_per_query;
  selection.queries_per_row = selection.is_per_query ? 1 : size;
  selection.rows = q_len == kUnknown ? kUnknown : ceil_div(q_len, selection.queries_per_row);
  const int keys = op.is_paged()
                       ? op.k_side.limit
                       : op.k.axis.length + (call.has("k_offset") ? kMostBlockSize - 1 : 0);
  op.queries = op.q.axis;
  op.keys = {keys, size, static_cast<int>(ceil_div(keys, size))};
}

void begin_ids(const Call& call, Attention& op) {
  require(call.flag("per_query") || !call.has("q_bounds"),
          "cu_seqlens cannot be given with per_query=False, since a block of queries may lie in "
          "several sequences");
  begin_selection(call, call.flag("per_query"), op);
}

void finish_ids(Attention& op) {
  Selection& selection = op.selection;
  require(selection.count <= kMostIds / std::max<int64_t>(selection.rows, 1),
          "blocks may have at most ", kMostIds, " ids for one sample and head, got ",
          selection.rows, " rows of ", selection.count);
  selection.sharers = op.q.heads / selection.heads;
  // Packed sequences share the tables of their one sample, in which each has its own rows.
  op.sharing = {selection.heads, selection.sharers,
                !op.is_packed() && (selection.samples != 1 || !op.places_alike())};
}

}  // namespace

void read_layout(const Call& call, Attention& op) {
  reorder(call, op);
  const int members = kGroupPositions / op.block_size();
  op.rows = table_of(call, "rows", op.queries, 1, op.q.heads);
  op.row_groups = table_of(call, "row_groups", op.queries, members, op.q.heads);
  op.column_groups = table_of(call, "column_groups", op.keys, members, op.q.heads);
  op.masks = mask_bits_of(call);
  const bool is_shared =
      op.rows.heads == 1 && op.row_groups.heads == 1 && op.column_groups.heads == 1;
  op.sharing = {is_shared ? 1 : op.q.heads, is_shared ? op.q.heads : 1, false};
}

void select_all(const Call& call, Attention& op) {
  begin_selection(call, false, op);
  op.selection.is_all = true;
  op.sharing = {1, op.q.heads, false};
}

void read_selection(const Call& call, Attention& op) {
  begin_ids(call, op);
  Selection& selection = op.selection;
  const Shape& shape = call.input("blocks").shape;
  if (!may_be(shape[0], 1, op.batch) || !may_be(shape[1], selection.rows, selection.rows) ||
      !(may_be(shape[2], 1, op.q.heads) || may_be(shape[2], 1, op.k.heads)) || shape[2] == 0) {
    fail(ErrorCode::kBadValue, "blocks must have shape [batch or 1, rows, heads or kv_heads or 1, ",
         "count], with a row for each ", selection.is_per_query ? "query" : "block of queries",
         ": ", to_string({op.batch, selection.rows, op.q.heads, kUnknown}), ", got ",
         to_string(shape));
  }
  selection.ids = call.data<uint32_t>("blocks");
  selection.samples = shape[0];
  selection.heads = shape[2];
  selection.count = shape[3];
  finish_ids(op);
}

void read_wanted_selection(const Call& call, Attention& op) {
  begin_ids(call, op);
  Selection& selection = op.selection;
  selection.samples = op.batch;
  selection.heads = call.flag("per_key_head") ? op.k.heads : op.q.heads;
  selection.count = bounded_attribute(call, "count", kMaxBlocks);
  require(!selection.is_causal || selection.count >= 3, "count must be at least 3 with causal, ",
          "since block 0 and the queries' own blocks come first, got ", selection.count);
  finish_ids(op);
}

}  // namespace blocksparse
