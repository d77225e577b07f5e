#include "kernels/cpu/attention/decode/forward.h"

#include "kernels/cpu/attention/decode/worker.h"
#include "kernels/cpu/attention/padding.h"
#include "kernels/cpu/attention/tolerance/decode.h"
#include "kernels/cpu/checks/sequences.h"
#include "kernels/cpu/runtime/parallel.h"
#include "kernels/cpu/tuning.h"

namespace blocksparse::cpu {
namespace {

bool has_few_queries(const Attention& op, int most) {
  if (op.is_reordered()) return false;
  int positions = 0;
  int64_t keys = 0;
  for (int64_t index = 0; index < op.sequences && positions <= most; ++index) {
    const Placement placement = op.placement(index);
    positions = std::max(positions, placement.queries.count);
    keys += placement.keys.count;
  }
  if (positions == 0 || positions > most) return false;
  return positions <= kAlwaysDecodedQueries || keys >= op.sequences * least_keys(positions);
}

}  // namespace

bool is_decoding(const Attention& op) { return has_few_queries(op, kMostDecodedQueries); }

bool decodes_chunk(const Attention& op) {
  if (!has_few_queries(op, kMostChunkQueries)) return false;
  check_sequences(op);
  KeyWalk walk(op, kMostChunkQueries);
  double live = 0, for_overlap = 0, for_length = 0;  // blocks, and how many it takes
  const int64_t step = std::max<int64_t>(heads_per_table(op), op.heads_per_key_head);
  for (int64_t index = 0; index < (sequences_are_alike(op) ? 1 : op.sequences); ++index) {
    for (int64_t head = 0; head < op.q.heads; head += step) {
      const Sequence sequence(op, index, head);
      const int queries = sequence.queries.count;
      if (queries == 0) continue;
      walk.start(sequence, op.heads_per_key_head);
      const KeyWalk::Blocks blocks = walk.count_blocks();
      live += blocks.live;
      for_overlap += least_overlap(queries) * blocks.walked;
      for_length += 1.0 * viewing_heads(op) * queries * least_keys(queries) / op.block_size();
    }
  }
  return live >= std::max(for_overlap, for_length);
}

void decode(const Attention& op, const InstructionSet& set, Executor& executor) {
  check_sequences(op);
  write_padding(op);
  DecodingPlan plan(
      op, executor.threads(), kMostParts,
      [](const Attention& op, const Placement& sequence) { return !decodes_kept(op, sequence); });
  const Microkernels& kernels = decoding_kernels(op, plan, set);
  const Totals of_parts = allocate_totals(op, kernels, plan.kept_totals(), executor);
  parallel_for(executor, plan.tasks().size(), plan.work(),
               [&] { return DecodingWorker(op, kernels, plan, of_parts, executor); });
}

}  // namespace blocksparse::cpu
