#include "kernels/cpu/run.h"

#include <optional>

#include "kernels/common/core/error.h"
#include "kernels/common/ops/parameters.h"
#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/attention/decode/forward.h"
#include "kernels/cpu/attention/longest.h"
#include "kernels/cpu/attention/per_query/forward.h"
#include "kernels/cpu/attention/tiled/reordering.h"
#include "kernels/cpu/chain/chain.h"
#include "kernels/cpu/masks/tables.h"
#include "kernels/cpu/runtime/huge_pages.h"

namespace blocksparse::cpu {
namespace {

// `forward` is the whole of `op`, or part of it.
template <class Parameters, class... Options>
void run_in_tiles(Parameters& op, Attention& forward, const InstructionSet& set, Executor& executor,
                  Options... options) {
  std::optional<Reordering> reordering;
  if (forward.is_reordered()) reordering.emplace(forward);
  make_tables(forward, true, executor);
  run(op, set, executor, options...);
}

// These kernels, unlike CUDA's, may leave out d_scale.
AttentionGrad wanted_of(AttentionGrad grad, const Call& call) {
  if (!call.wants("d_scale")) grad.d_scale = nullptr;
  return grad;
}

template <class Parameters>
void run_best(const Parameters& op, const Call&, const InstructionSet& set, Executor& executor) {
  run(op, set, executor);
}

void run_best(Attention op, const Call&, const InstructionSet& set, Executor& executor) {
  shorten_keys(op);
  fold_mask_of_keys(op, executor);
  if (gathers_queries(op)) return run_per_query(op, set, executor);
  if (op.is_reordered() || !is_decoding(op))
    return run_in_tiles(op, op, set, executor, Outputs::kFresh);
  make_tables(op, false, executor);
  decode(op, set, executor);
}

void run_best(const AttentionGrad& whole, const Call& call, const InstructionSet& set,
              Executor& executor) {
  AttentionGrad grad = wanted_of(whole, call);
  shorten_keys(grad.forward);
  fold_mask_of_keys(grad.forward, executor);
  if (gathers_queries(grad)) return run_per_query(grad, set, executor);
  run_in_tiles(grad, grad.forward, set, executor, Outputs::kFresh,
               StatisticsSource{nullptr, false, call.has_own_out});
}

void run_best(BiasGrad grad, const Call&, const InstructionSet& set, Executor& executor) {
  shorten_keys(grad.forward);
  fold_mask_of_keys(grad.forward, executor);
  run_in_tiles(grad, grad.forward, set, executor);
}

void prepare_outputs(const Call& call, Executor& executor) {
  // Threads that take different heads of the fused op write to the same pages.
  const OpKind kind = call.op->kind;
  const bool shares_pages = kind == OpKind::kAttention || kind == OpKind::kAttentionGrad;
  for (const Tensor& output : call.outputs) {
    const int64_t bytes = output.size() * size_of(output.dtype);
    ask_for_huge_pages(output.data, bytes);
    if (shares_pages) fault_in(output.data, bytes, executor);
  }
}

}  // namespace

void run(const Call& call, const InstructionSet& set, Executor& executor) {
  if (call.has_nothing_to_write()) return;
  prepare_outputs(call, executor);
  with_parameters(call, [&](const auto& op) { run_best(op, call, set, executor); });
}

bool Passes::are_available() { return true; }

void Passes::add(const Call& call, const InstructionSet& set, Executor& executor) {
  const OpKind kind = call.op->kind;
  require(kind == OpKind::kAttention || kind == OpKind::kAttentionGrad, call.op->name,
          " has no passes");
  if (call.has_nothing_to_write()) return;
  if (outputs_ == Outputs::kFresh) prepare_outputs(call, executor);
  Attention op = attention_of(call);
  require(op.rows_are_positions && !op.selection.is_given,
          "a pass takes no offsets, bounds, pages or selection");
  if (kind == OpKind::kAttention) {
    run_in_tiles(op, op, set, executor, outputs_);
  } else {
    AttentionGrad grad = wanted_of(attention_grad_of(call), call);
    const bool are_known = statistics_ != nullptr;
    if (!are_known) statistics_.reset(new QueryStatistics[op.batch * op.q.heads * op.q_side.rows]);
    run_in_tiles(grad, grad.forward, set, executor, outputs_,
                 StatisticsSource{statistics_.get(), are_known});
  }
  outputs_ = Outputs::kOfEarlierPasses;
}

}  // namespace blocksparse::cpu
