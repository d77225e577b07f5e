#include "kernels/cpu/attention/decode/forward.h"

#include "kernels/cpu/attention/decode/worker.h"
#include "kernels/cpu/attention/padding.h"
#include "kernels/cpu/attention/tolerance/decode.h"
#include "kernels/cpu/checks/sequences.h"
#include "kernels/cpu/runtime/parallel.h"

namespace blocksparse::cpu {

bool is_decoding(const Attention& op) {
  int positions = 0;
  int64_t keys = 0;
  for (int64_t index = 0; index < op.sequences && positions <= kMostDecodedQueries; ++index) {
    const Placement placement = op.placement(index);
    positions = std::max(positions, placement.queries.count);
    keys += placement.keys.count;
  }
  if (positions == 0 || positions > kMostDecodedQueries) return false;
  return positions <= kAlwaysDecodedQueries ||
         keys >= op.sequences * positions * kKeysPerDecodedQuery;
}

void decode(const Attention& op, const InstructionSet& set, Executor& executor) {
  check_sequences(op);
  write_padding(op);
  DecodingPlan plan(
      op, executor.threads(), kMostParts,
      [](const Attention& op, const Placement& sequence) { return !decodes_kept(op, sequence); });
  const Microkernels& kernels = decoding_kernels(op, set);
  const Totals of_parts = allocate_totals(op, kernels, plan.kept_totals(), executor);
  parallel_for(executor, plan.tasks().size(), plan.work(),
               [&] { return DecodingWorker(op, kernels, plan, of_parts, executor); });
}

}  // namespace blocksparse::cpu
