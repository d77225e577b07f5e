#include "kernels/cpu/run.h"

#include "kernels/common/ops/parameters.h"
#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/attention/decode/forward.h"
#include "kernels/cpu/attention/longest.h"
#include "kernels/cpu/attention/per_query/forward.h"
#include "kernels/cpu/attention/tiled/reordering.h"
#include "kernels/cpu/attention/tolerance/decode.h"
#include "kernels/cpu/chain/chain.h"
#include "kernels/cpu/masks/tables.h"
#include "kernels/cpu/runtime/huge_pages.h"

namespace blocksparse::cpu {
namespace {

template <class Gradient>
void run_in_tiles(Gradient grad, const InstructionSet& set, Executor& executor) {
  if (grad.forward.is_reordered()) extend_over_slots(grad.forward, executor);
  make_tables(grad.forward, true, executor);
  run(grad, set, executor);
}

template <class Parameters>
void run_best(const Parameters& op, const InstructionSet& set, Executor& executor) {
  run(op, set, executor);
}

void run_best(Attention op, const InstructionSet& set, Executor& executor) {
  shorten_keys(op);
  fold_mask_of_keys(op, executor);
  if (gathers_queries(op)) return run_per_query(op, set, executor);
  const bool in_tiles = op.is_reordered() || !is_decoding(op);
  if (op.is_reordered()) extend_over_slots(op, executor);
  make_tables(op, in_tiles, executor);
  if (in_tiles) {
    run(op, set, executor);
  } else {
    decode(op, set, executor);
  }
  decode_kept(op, set, executor);  // both have left it some sequences
}

void run_best(AttentionGrad grad, const InstructionSet& set, Executor& executor) {
  shorten_keys(grad.forward);
  fold_mask_of_keys(grad.forward, executor);
  if (gathers_queries(grad)) return run_per_query(grad, set, executor);
  run_in_tiles(grad, set, executor);
}

void run_best(BiasGrad grad, const InstructionSet& set, Executor& executor) {
  shorten_keys(grad.forward);
  fold_mask_of_keys(grad.forward, executor);
  run_in_tiles(grad, set, executor);
}

}  // namespace

void run(const Call& call, const InstructionSet& set, Executor& executor) {
  if (call.has_nothing_to_write()) return;
  for (const Tensor& output : call.outputs)
    ask_for_huge_pages(output.data, output.size() * size_of(output.dtype));
  with_parameters(call, [&](const auto& op) { run_best(op, set, executor); });
}

}  // namespace blocksparse::cpu
