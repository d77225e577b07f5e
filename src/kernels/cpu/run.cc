#include "kernels/cpu/run.h"

#include <type_traits>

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

Attention& forward_of(Attention& op) { return op; }
template <class Gradient>
Attention& forward_of(Gradient& grad) {
  return grad.forward;
}

void run_with_tables(const Attention& op, const InstructionSet& set, Executor& executor) {
  if (is_decoding(op) || decodes_chunk(op)) {
    decode(op, set, executor);
  } else {
    run(op, set, executor);
  }
  decode_kept(op, set, executor);  // both have left it some sequences
}

template <class Gradient>
void run_with_tables(const Gradient& grad, const InstructionSet& set, Executor& executor) {
  run(grad, set, executor);
}

// The fused op or one of its gradients. What this adds to `op` lies in the executor's scratch.
template <class Parameters>
void run_fused(Parameters op, const InstructionSet& set, Executor& executor) {
  Attention& forward = forward_of(op);
  shorten_keys(forward);
  fold_mask_of_keys(forward, executor);
  if constexpr (!std::is_same_v<Parameters, BiasGrad>) {
    if (gathers_queries(op)) return run_per_query(op, set, executor);
  }
  if (forward.is_reordered()) extend_over_slots(forward, executor);
  const bool may_need_tiles = !std::is_same_v<Parameters, Attention> || !is_decoding(forward);
  make_tables(forward, may_need_tiles, executor);
  run_with_tables(op, set, executor);
}

template <class Parameters>
void run_best(const Parameters& op, const InstructionSet& set, Executor& executor) {
  if constexpr (std::is_same_v<Parameters, Attention> ||
                std::is_same_v<Parameters, AttentionGrad> || std::is_same_v<Parameters, BiasGrad>) {
    run_fused(op, set, executor);
  } else {
    run(op, set, executor);
  }
}

}  // namespace

void run(const Call& call, const InstructionSet& set, Executor& executor) {
  if (call.has_nothing_to_write()) return;
  for (const Tensor& output : call.outputs)
    ask_for_huge_pages(output.data, output.size() * size_of(output.dtype));
  with_parameters(call, [&](const auto& op) { run_best(op, set, executor); });
}

}  // namespace blocksparse::cpu
