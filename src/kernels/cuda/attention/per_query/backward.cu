// The backward kernels that go before and after the products of block_grad.h.
#include "kernels/cuda/attention/per_query/block_grad.h"
#include "kernels/cuda/attention/per_query/route.h"
#include "kernels/cuda/attention/per_query/variants.h"

namespace blocksparse::cuda::per_query {
namespace {

// Its threads have the rows and columns that they would have of the terms.
template <class Variant>
struct NoteKernel {
  using Access = WideAccess<typename Variant::T>;
  using Shape = Terms<Variant>;
  static constexpr int kThreads = Shape::kThreads, kResident = 4;

  AttentionGrad grad;
  Chunk chunk;
  Lists lists;
  RowNote* notes;

  BS_DEVICE void operator()(HeadTask task) const {
    const Attention& op = grad.forward;
    const uint32_t row = Shape::own_row(task);
    const int column = Shape::own_column(), query = chunk.query_of(row);
    const Sequence sequence = chunk.sequence(op, task.head).sharer(chunk.head_step_of(row));
    const bool exists = row < chunk.rows() && sequence.queries.contains(query);
    float dot = 0;
    if (exists && column < op.out.size) {
      dot = Access::load(sequence.query_rows(op.out).at(query), column)
                .dot(Access::load(sequence.query_rows(grad.d_out).at(query), column));
    }
    dot = sum_of_lanes(Shape::kLanes, dot);
    if (row >= chunk.rows() || column != 0) return;
    const int64_t index = sequence.lse_index(query);
    const QueryStatistics statistics =
        exists ? QueryStatistics::of(load_global<float>(op.lse + index),
                                     load_global<float>(grad.d_lse + index), dot)
               : QueryStatistics::blind();
    store_global(notes + task.head * chunk.rows() + row,
                 RowNote{statistics, 1, end_of_keys(sequence, query)});
    if (statistics.is_coarse()) or_global(&lists.counters->coarse_rows, 1);
  }
};

// A thread takes one row, if its lse is coarse.
struct CorrectionKernel {
  static constexpr int kThreads = 256, kResident = 4;

  Chunk chunk;
  Lists lists;
  const float* weight_sums;
  RowNote* notes;

  BS_DEVICE void operator()(HeadTask task) const {
    const uint32_t row = task.part * kThreads + thread_index();
    if (row >= chunk.rows() || load_global<uint32_t>(&lists.counters->coarse_rows) == 0) return;
    RowNote* note = notes + task.head * chunk.rows() + row;
    if (!load_global<RowNote>(note).statistics.is_coarse()) return;
    const TermsOfRow own(chunk, lists, task.head, row);
    float sum = 0;
    for (uint32_t n = 0; n < own.count; ++n) sum += load_global<float>(weight_sums + own.at(n));
    store_global(&note->correction, QueryStatistics::correction(sum));
  }
};

// Writes every row of the chunk, padding too.
template <class Variant>
struct TermSumKernel {
  using Access = WideAccess<typename Variant::T>;
  static constexpr int kThreads = Terms<Variant>::kThreads, kResident = 4;

  AttentionGrad grad;
  Chunk chunk;
  Lists lists;
  const RowNote* notes;
  Terms<Variant> terms;

  BS_DEVICE void operator()(HeadTask task) const {
    const Attention& op = grad.forward;
    const uint32_t row = terms.own_row(task);
    const int column = terms.own_column(), query = chunk.query_of(row);
    Eight dq = terms.sum(TermsOfRow(chunk, lists, task.head, row), [](uint32_t) { return 1.f; });
    const Sequence sequence = chunk.sequence(op, task.head).sharer(chunk.head_step_of(row));
    const bool writes = row < chunk.rows() && column < terms.size;
    float d_scale = 0;
    if (writes) {
      // Before it is scaled, dq's dot product with q is the query's term of the scale's gradient.
      d_scale = dq.dot(Access::load(sequence.query_rows(op.q).at(query), column));
      dq.scale(op.scale());
      if (load_global<RowNote>(notes + task.head * chunk.rows() + row).statistics.is_blind()) {
        dq = {};
        d_scale = 0;
      }
      if (!sequence.fits) dq.scale(d_scale = float_of_bits(kNanBits));
      Access::store(sequence.query_rows(grad.dq).at(query), column, dq);
    }
    d_scale = sum_of_lanes(terms.kLanes, d_scale);
    if (writes && column == 0) store_global(grad.d_scale + sequence.lse_index(query), d_scale);
  }
};

template <class Variant>
void run_chunks(const AttentionGrad& grad, const Stream& stream) {
  using BlockKernel = BlockGradKernel<Variant>;
  const Attention& op = grad.forward;
  KeySums key_sums{nullptr, nullptr, Variant::kSize, op.keys.block_size};
  const int64_t per_block = key_sums.per_block(), block_bytes = per_block * sizeof(float);
  const int64_t per_term =
      Variant::kSize * sizeof(float) + sizeof(float) + ceil_div(block_bytes, kShareRows);
  Appetite appetite = Listing::appetite(op);
  appetite.per_query += op.heads_per_key_head * (op.selection.count * per_term + sizeof(RowNote));
  appetite.per_key_head += op.keys.blocks * block_bytes;

  const Chunk first = first_chunk(op, appetite);
  const Listing listing(op, first, stream);
  const Terms<Variant> terms{stream.workspace<float>(first.all_terms() * Variant::kSize),
                             static_cast<int>(op.q.size)};
  RowNote* notes = stream.workspace<RowNote>(first.all_rows());
  float* weight_sums = stream.workspace<float>(first.all_terms());
  key_sums.of_lists = stream.workspace<float>(per_block * first.heads * op.keys.blocks);
  key_sums.of_later_shares = stream.workspace<float>(per_block * Lists::most_later_shares(first));

  for_each_chunk(op, first, [&](const Chunk& chunk) {
    const Lists lists = listing.make(chunk);
    const auto multiply = [&](float* only_weight_sums) {
      launch(BlockKernel{grad, chunk, lists, notes, terms, key_sums, only_weight_sums},
             grid_of_shares(op, chunk), BlockKernel::kBytes, stream);
    };
    launch(NoteKernel<Variant>{grad, chunk, lists, notes}, terms.grid(chunk), 0, stream);
    multiply(weight_sums);
    launch(CorrectionKernel{chunk, lists, weight_sums, notes},
           {1, chunk.heads, ceil_div(chunk.rows(), CorrectionKernel::kThreads)}, 0, stream);
    multiply(nullptr);
    launch(TermSumKernel<Variant>{grad, chunk, lists, notes, terms}, terms.grid(chunk), 0, stream);
    add_up_shares(grad, chunk, lists, key_sums, stream);
  });
}

}  // namespace

void run(const AttentionGrad& grad, const Stream& stream) {
  with_variant(grad.forward, stream,
               [&](auto variant) { run_chunks<decltype(variant)>(grad, stream); });
}

}  // namespace blocksparse::cuda::per_query
