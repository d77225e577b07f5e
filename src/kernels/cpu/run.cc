#include "kernels/cpu/run.h"

#include <optional>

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

// `forward` is the whole of `op`, or part of it.
template <class Parameters>
void run_in_tiles(Parameters& op, Attention& forward, const InstructionSet& set,
                  Executor& executor) {
  std::optional<Reordering> reordering;
  if (forward.is_reordered()) reordering.emplace(forward);
  make_tables(forward, true, executor);
  run(op, set, executor);
}

template <class Parameters>
void run_best(const Parameters& op, const InstructionSet& set, Executor& executor) {
  run(op, set, executor);
}

void run_best(Attention op, const InstructionSet& set, Executor& executor) {
  shorten_keys(op);
  fold_mask_of_keys(op, executor);
  if (gathers_queries(op)) return run_per_query(op, set, executor);
  if (op.is_reordered() || !is_decoding(op)) {
    run_in_tiles(op, op, set, executor);
  } else {
    make_tables(op, false, executor);
    decode(op, set, executor);
  }
  decode_kept(op, set, executor);  // both have left it some sequences
}

void run_best(AttentionGrad grad, const InstructionSet& set, Executor& executor) {
  shorten_keys(grad.forward);
  fold_mask_of_keys(grad.forward, executor);
  if (gathers_queries(grad)) return run_per_query(grad, set, executor);
  run_in_tiles(grad, grad.forward, set, executor);
}

void run_best(BiasGrad grad, const InstructionSet& set, Executor& executor) {
  shorten_keys(grad.forward);
  fold_mask_of_keys(grad.forward, executor);
  run_in_tiles(grad, grad.forward, set, executor);
}

}  // namespace

void run(const Call& call, const InstructionSet& set, Executor& executor) {
  if (call.has_nothing_to_write()) return;
  for (const Tensor& output : call.outputs)
    ask_for_huge_pages(output.data, output.size() * size_of(output.dtype));
  with_parameters(call, [&](const auto& op) { run_best(op, set, executor); });
}

}  // namespace blocksparse::cpu
