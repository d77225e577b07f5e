#include "kernels/cuda/attention/decoding_merge.h"

#include "kernels/cuda/launch.h"
#include "kernels/cuda/primitives/piece.h"

namespace blocksparse::cuda {
namespace {

// Joins the splits' results. A thread takes 8 columns of one row of the output.
struct MergeKernel {
  static constexpr int kThreads = 128, kResident = 4;

  Attention op;
  const float *split_out, *split_lse;
  int64_t rows;
  int splits;

  BS_INLINE int64_t runs_per_row() const { return ceil_div(op.out.size, 8); }

  BS_DEVICE void operator()(HeadTask task) const {
    const Dense& out = op.out;
    const int64_t run = task.part * kThreads + thread_index(), row = run / runs_per_row();
    const int column = run % runs_per_row() * 8, count = out.size - column;
    if (row >= rows) return;
    if (op.may_have_padding()) {  // for which the splits have no results
      const int64_t query = row / out.heads;
      const Extent queries = op.placement(query / op.q_side.rows).queries;
      if (!queries.contains(query % op.q_side.rows + queries.origin)) return;
    }
    float top = -kInfinity, sum = 0;
    for (int split = 0; split < splits; ++split)
      top = fmaxf(top, load_global<float>(split_lse + split * rows + row));
    Eight merged{};
    for (int split = 0; split < splits; ++split) {
      const float own = load_global<float>(split_lse + split * rows + row);
      if (own == -kInfinity) continue;
      const float weight = fast_exp2((own - top) * kLog2E);
      float* first = const_cast<float*>(split_out) + (split * rows + row) * out.size + column;
      const Eight part = load({{first, DType::kFloat32}, count});
      sum += weight;
      BS_UNROLL
      for (int i = 0; i < 8; ++i) merged.at[i] += weight * part.at[i];
    }
    for (float& value : merged.at) value = sum == 0 ? 0 : value / sum;
    store({out.elements + row * out.size + column, count}, merged);
    if (column == 0) store_global(op.lse + row, top + logf(sum));
  }
};

int64_t rows_of(const Attention& op) { return op.batch * op.q.axis.length * op.q.heads; }

}  // namespace

Attention with_stacked_results(Attention op, int splits, const Stream& stream) {
  float* first = stream.workspace<float>(splits * rows_of(op) * (op.out.size + 1));
  op.out = op.out.in({first, DType::kFloat32});
  op.lse = first + splits * rows_of(op) * op.out.size;
  return op;
}

void merge_splits(const Attention& stacked, int splits, const Attention& op, const Stream& stream) {
  const MergeKernel merge{op, static_cast<float*>(stacked.out.elements.data), stacked.lse,
                          rows_of(op), splits};
  launch(merge, {1, 1, ceil_div(merge.rows * merge.runs_per_row(), merge.kThreads)}, 0, stream);
}

}  // namespace blocksparse::cuda
