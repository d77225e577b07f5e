// The passes that each of the fused ops is made of.
#include "kernels/cuda/attention.h"

#include "kernels/cuda/slots.h"

namespace blocksparse::cuda {
namespace {

void run_passes(const Attention& op, const Stream& stream) { run_forward_pass(op, stream); }

// Two passes make seven products of five, but share no sums, and so give the same bits each time.
void run_passes(const AttentionGrad& grad, const Stream& stream) {
  const Attention& op = grad.forward;
  const int64_t queries = op.batch * op.q.heads * op.q.axis.length;
  const QueryNotes notes{stream.workspace<QueryStatistics>(queries),
                         stream.workspace<float>(queries)};
  run_query_pass(grad, notes, stream);
  run_key_pass(grad, notes, stream);
  run_tables_pass(grad, stream);
}

void run_passes(const BiasGrad& grad, const Stream& stream) { run_bias_pass(grad, stream); }

template <class Parameters>
void run_in_order(const Parameters& call, const Attention& op, const Stream& stream) {
  if (!op.is_reordered()) return run_passes(call, stream);
  SlotCopies copies(op, stream);
  const Parameters in_slots = copies.in_slots(call);
  copies.copy_inputs();
  run_passes(in_slots, stream);
  copies.copy_outputs();
}

}  // namespace

void run(const Attention& op, const Stream& stream) { run_in_order(op, op, stream); }
void run(const AttentionGrad& op, const Stream& stream) { run_in_order(op, op.forward, stream); }
void run(const BiasGrad& op, const Stream& stream) { run_in_order(op, op.forward, stream); }

}  // namespace blocksparse::cuda
