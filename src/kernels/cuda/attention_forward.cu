// The fused forward pass: an online softmax along the keys of a group of queries.
#include "kernels/cuda/attention.h"
#include "kernels/cuda/decoding.h"
#include "kernels/cuda/online_softmax.h"
#include "kernels/cuda/sequences.h"
#include "kernels/cuda/walk.h"
#include "kernels/cuda/weights.h"

namespace blocksparse::cuda {
namespace {

template <class Variant>
struct ForwardKernel {
  using Tiles = AttentionTiles<Variant, Pass::kForward>;
  static constexpr int kThreads = Tiles::kThreads, kResident = Tiles::kRowBytes == 128 ? 3 : 1;

  Attention op;
  Schedule schedule;
  Decoding decoding;
  bool are_copyable;

  BS_DEVICE void operator()(HeadTask task) const {
    const int folded_heads = Tiles::kPlain ? 0 : decoding.folded_heads;
    const uint32_t part = task.part;
    const Schedule::Item item = schedule.item(task.sample, part / Tiles::kPieces);
    if (item.sequence < 0) return;
    const Sequence sequence(op, item.sequence, folded_heads ? task.head * folded_heads : task.head,
                            !Tiles::kPlain);
    int line = item.group, piece = part % Tiles::kPieces, split = 0, splits = 1;
    if (folded_heads) {
      splits = decoding.splits;
      split = part % splits;
      piece = part / splits % decoding.pieces;
      line = part / splits / decoding.pieces;
      if (!op.selection.is_given) line += sequence.queries.first / op.block_size();
      if (line >= op.rows.groups) return;
    }
    const Group group{sequence.table(folded_heads ? op.rows : op.row_groups),
                      line,
                      piece * Tiles::kOwn,
                      op.block_size(),
                      sequence.queries,
                      folded_heads};
    if (!group.is_empty()) attend(sequence, group, split, splits);
  }

  BS_DEVICE void attend(const Sequence& sequence, const Group& group, int split, int splits) const {
    const bool copies = Tiles::kPlain || are_copyable;
    const LaneSlots own(sequence, group, Owner::kQueries);
    Tiles::copy_own(0, own, copies, [&](const Slot& slot) {
      return sequence.sharer(slot.head_step).query_rows(op.q);
    });
    const Walk<Tiles> walk(sequence, group, own,
                           {sequence.key_rows(op.k), sequence.key_rows(op.v), copies}, split,
                           splits);
    const Scoring<Tiles> scoring(sequence, own);
    const DropoutDraws<Tiles> dropout(sequence, own);
    const typename Tiles::OwnRows q(0, op.k.size);
    OnlineSoftmax softmax(scoring.factor_left());
    Sums<Tiles::kSize> out;

    walk.run([&](Slice slice, const View<Tiles::kUnits>& view) {
      Sums<Tiles::kWidth> x = q.dots(slice, view);
      scoring.apply(x, view);
      view.hide(x, -kInfinity);
      softmax.weigh(x, out);
      if (dropout.is_on()) x.keep(dropout.kept_cells(view), 0);
      Tiles::accumulate(out, x, Tiles::gathered(slice, 1), op.v.size, view);
    });

    const int64_t before = split * op.batch * op.q.axis.length * op.q.heads;  // of other splits
    const Sequence again = anew(sequence);
    PerRow totals, factors;
    Elements rows[2];
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Slot& slot = own.at[half];
      const int row = again.queries.row_of(opaque(slot.position));
      const Sequence of_slot = again.sharer(slot.head_step);
      totals[half] = softmax.total(half) + (again.fits ? 0 : float_of_bits(kNanBits));
      factors[half] = fast_quotient(dropout.kept_factor(), totals[half]);
      if (slot.exists && index_in_quad() == 0)
        store_global(op.lse + before + of_slot.lse_index(row), softmax.lse(half, totals[half]));
      rows[half] = of_slot.query_rows(op.out).at(row).plus_bytes(before * op.out.head_bytes);
    }
    const int size = op.out.size;
    Tiles::for_each_piece(out, size, [&](int half, int column, Eight x) {
      x.scale(factors[half]);
      if (totals[half] == 0) x = {};
      if (own.at[half].exists) Tiles::Access::store(rows[half], column, x, size - column);
    });
  }
};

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

}  // namespace

void run_forward_pass(const Attention& op, const Stream& stream) {
  with_variant(
      op, {op.q, op.k, op.v, op.out}, is_decoding(op), stream, [&](auto variant, bool copyable) {
        using Kernel = ForwardKernel<decltype(variant)>;
        using Tiles = typename Kernel::Tiles;
        const Schedule schedule =
            prepare_pass(op, Owner::kQueries, {op.out.elements, op.q.heads * op.out.size},
                         {{op.lse, DType::kFloat32}, op.q.heads, -kInfinity}, stream);
        Kernel kernel{op, schedule, {}, copyable};
        const Grid grid = is_decoding(op)
                              ? plan_decoding(op, Tiles::kOwn, kernel.decoding)
                              : Grid{op.batch, op.q.heads, schedule.slots * Tiles::kPieces};
        const int splits = kernel.decoding.splits;
        if (splits == 1) return launch(kernel, grid, Tiles::kBytes, stream);

        const int64_t rows = op.batch * op.q.axis.length * op.q.heads;
        float* split_out = stream.workspace<float>(splits * rows * (op.out.size + 1));
        kernel.op.out = op.out.in({split_out, DType::kFloat32});
        kernel.op.lse = split_out + splits * rows * op.out.size;
        launch(kernel, grid, Tiles::kBytes, stream);
        const MergeKernel merge{op, split_out, kernel.op.lse, rows, splits};
        launch(merge, {1, 1, ceil_div(rows * merge.runs_per_row(), merge.kThreads)}, 0, stream);
      });
}

}  // namespace blocksparse::cuda
