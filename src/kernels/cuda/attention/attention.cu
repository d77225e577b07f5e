// The kernels that each of the fused ops is made of.
#include "kernels/cuda/attention/attention.h"

#include "kernels/cuda/attention/decoding.h"
#include "kernels/cuda/attention/per_query/route.h"
#include "kernels/cuda/attention/slots.h"
#include "kernels/cuda/masks/bands.h"

namespace blocksparse::cuda {
namespace {

// Under a selection, where queries fill the tiles. Those with their own ids go by units of 8.
QueryGroups tiled_groups(const Attention& op) {
  const int per_member = op.selection.is_per_query ? 8 : op.block_size();
  return {per_member, kGroupPositions / per_member};
}

bool has_ids(const Attention& op) { return op.selection.is_given && !op.selection.is_all; }

void run_kernels(Attention op, const Stream& stream) {
  fold_mask_of_keys(op, stream);
  if (per_query::suits(op)) return per_query::run(op, stream);
  const bool decodes = is_decoding(op);
  if (has_ids(op)) add_row_table(op, decodes ? decoding_groups(op) : tiled_groups(op), stream);
  Bands(op, Owner::kQueries, decodes, stream).for_each([&](const Attention& band) {
    run_forward(band, stream);
  });
}

// Two kernels need seven products where one would need five. In return they share no sums, and so
// give the same bits each time.
void run_kernels(AttentionGrad grad, const Stream& stream) {
  fold_mask_of_keys(grad.forward, stream);
  if (per_query::suits(grad)) return per_query::run(grad, stream);
  Attention op = grad.forward;
  if (has_ids(op)) {
    add_row_table(op, tiled_groups(op), stream);
    add_column_table(op, stream);
  }
  const int64_t queries = op.batch * op.q.heads * op.q.axis.length;
  const QueryNotes notes{stream.workspace<QueryStatistics>(queries),
                         stream.workspace<float>(queries)};
  Bands rows(op, Owner::kQueries, false, stream);
  rows.for_each([&](const Attention& band) {
    grad.forward = band;
    run_query_grad(grad, notes, stream);
  });
  run_relative_grads(grad, rows, stream);
  Bands(op, Owner::kKeys, false, stream, &rows).for_each([&](const Attention& band) {
    grad.forward = band;
    run_key_grad(grad, notes, stream);
  });
}

void run_kernels(BiasGrad grad, const Stream& stream) {
  Attention& op = grad.forward;
  fold_mask_of_keys(op, stream);
  if (has_ids(op)) add_row_table(op, tiled_groups(op), stream);
  Bands rows(op, Owner::kQueries, false, stream);
  run_bias_grad(grad, rows, stream);
}

template <class Parameters>
void run_in_order(const Parameters& call, const Attention& op, const Stream& stream) {
  if (!op.is_reordered()) return run_kernels(call, stream);
  SlotCopies copies(op, stream);
  const Parameters in_slots = copies.in_slots(call);
  copies.copy_inputs();
  run_kernels(in_slots, stream);
  copies.copy_outputs();
}

}  // namespace

void run(const Attention& op, const Stream& stream) { run_in_order(op, op, stream); }
void run(const AttentionGrad& op, const Stream& stream) { run_in_order(op, op.forward, stream); }
void run(const BiasGrad& op, const Stream& stream) { run_in_order(op, op.forward, stream); }

}  // namespace blocksparse::cuda
