// The kernels that each of the fused ops is made of.
#include "kernels/cuda/attention/attention.h"

#include "kernels/cuda/attention/decoding.h"
#include "kernels/cuda/attention/per_query/route.h"
#include "kernels/cuda/attention/slots.h"

namespace blocksparse::cuda {
namespace {

// Under a selection, where queries fill the tiles. Those with their own ids go by units of 8.
QueryGroups tiled_groups(const Attention& op) {
  const int per_member = op.selection.is_per_query ? 8 : op.block_size();
  return {per_member, kGroupPositions / per_member};
}

void run_kernels(Attention op, const Stream& stream) {
  if (per_query::suits(op)) return per_query::run(op, stream);
  if (op.selection.is_given)
    add_row_table(op, is_decoding(op) ? decoding_groups(op) : tiled_groups(op), stream);
  run_forward(op, stream);
}

// Two kernels need seven products where one would need five. In return they share no sums, and so
// give the same bits each time.
void run_kernels(AttentionGrad grad, const Stream& stream) {
  if (per_query::suits(grad)) return per_query::run(grad, stream);
  Attention& op = grad.forward;
  if (op.selection.is_given) {
    add_row_table(op, tiled_groups(op), stream);
    add_column_table(op, stream);
  }
  const int64_t queries = op.batch * op.q.heads * op.q.axis.length;
  const QueryNotes notes{stream.workspace<QueryStatistics>(queries),
                         stream.workspace<float>(queries)};
  run_query_grad(grad, notes, stream);
  run_key_grad(grad, notes, stream);
  run_relative_grads(grad, stream);
}

void run_kernels(BiasGrad grad, const Stream& stream) {
  if (grad.forward.selection.is_given)
    add_row_table(grad.forward, tiled_groups(grad.forward), stream);
  run_bias_grad(grad, stream);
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
