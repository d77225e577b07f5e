// The fused forward kernel: an online softmax along the keys of a group of queries.
#pragma once

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/decoding.h"
#include "kernels/cuda/attention/decoding_merge.h"
#include "kernels/cuda/attention/online_softmax.h"
#include "kernels/cuda/attention/walk/group_tasks.h"
#include "kernels/cuda/attention/walk/walk.h"
#include "kernels/cuda/attention/weights.h"

namespace blocksparse::cuda {

template <class Variant, template <class> class ProductsOf>
struct ForwardKernel {
  using Tiles = AttentionTiles<Variant, Role::kForward>;
  static constexpr int kThreads = Tiles::kThreads, kPerGroup = Tiles::kPieces;
  static constexpr int kSavedFloats = Tiles::kSize / 2 + 4;
  static constexpr int kResident = Tiles::kRowBytes > 128                     ? 1
                                   : Tiles::kOnHopper && Tiles::kPlain        ? 4
                                   : Tiles::kOnHopper && !Tiles::kPlainScores ? 2
                                                                              : 3;

  Attention op;
  GroupTasks<Tiles::kOwner> tasks;
  Decoding decoding;
  bool are_copyable;

  BS_DEVICE void operator()(HeadTask task) const {
    const int folded_heads = Tiles::kMayDecode ? decoding.folded_heads : 0;
    const uint32_t part = task.part;
    auto [item, split, splits] = tasks.share(op, task.sample, task.head, part / kPerGroup);
    if (item.sequence < 0) return;
    const Sequence sequence(op, item.sequence, folded_heads ? task.head * folded_heads : task.head,
                            !Tiles::kPlain);
    int line = item.group, piece = part % Tiles::kPieces;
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
    if (!group.is_empty()) attend(part, sequence, group, split, splits);
  }

  BS_DEVICE void attend(uint32_t part, const Sequence& sequence, const Group& group, int split,
                        int splits) const {
    const bool copies = Tiles::kCopies || are_copyable;
    const LaneSeats own(sequence, group, Owner::kQueries);
    Tiles::copy_own(0, own, copies, [&](const Seat& seat) {
      return sequence.sharer(seat.head_step).query_rows(op.q);
    });
    const Walk<Tiles> walk(sequence, group, own,
                           {sequence.key_rows(op.k), sequence.key_rows(op.v), copies}, split,
                           splits);
    const Scoring<Tiles> scoring(sequence, own);
    const DropoutDraws<Tiles> dropout(sequence, own);
    const ProductsOf<Tiles> products(op);
    OnlineSoftmax softmax(scoring.factor_left());
    Sums<Tiles::kSize> out;
    // The common case needs its positions only at the end, so two lanes keep them between them.
    const int kept = lane_index() % 2 ? own.at[1].position : own.at[0].position;

    const auto step = [&](Slice slice, const View<Tiles::kUnits>& view, auto& dots) {
      auto& [x] = dots;
      scoring.apply(x, view);
      view.hide(x, -kInfinity);
      softmax.weigh(x, out);
      if (dropout.is_on()) x.keep(dropout.kept_cells(view), 0);
      products.accumulate(out, x, Tiles::gathered(slice, 1), op.v.size, view);
    };
    walk.run(products, step, out);

    const auto save = [&](SavedSums<kThreads> saved) {
      saved.put(softmax.release());
      saved.move_from(out);
    };
    const auto add = [&](SavedSums<kThreads> saved) {
      const PerRow factors = softmax.merge(saved.take(), out);
      saved.add_to(out, factors);
    };
    if (!tasks.template join<ForwardKernel>(sequence, part, Tiles::spare_word(), save, add)) return;

    // In decoding, the results of the earlier splits come first.
    const int earlier = group.is_decoding() ? opaque(part) % decoding.splits : 0;
    const int64_t before = earlier * op.batch * op.q.axis.length * op.q.heads;
    const Sequence again = anew(sequence);
    const float kept_share = Tiles::kPlain ? 1 : 1 - op.dropout_rate;
    PerRow totals, factors;
    Elements rows[2];
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Seat& seat = own.at[half];
      const int position =
          Tiles::kPlain ? shuffle(kept, (lane_index() & ~1) + half) : opaque(seat.position);
      const int row = again.queries.row_of(position);
      const Sequence of_seat = again.sharer(opaque(seat.head_step));
      totals[half] = softmax.total(half) + (again.fits ? 0 : float_of_bits(kNanBits));
      factors[half] = totals[half] == 0 ? 0 : fast_quotient(1, kept_share * totals[half]);
      if (seat.exists && index_in_quad() == 0)
        store_global(op.lse + before + of_seat.lse_index(row), softmax.lse(half, totals[half]));
      rows[half] = of_seat.query_rows(op.out).at(row).plus_bytes(before * op.out.head_bytes);
    }
    // A row that saw nothing is 0, even where a value that it did not see is NaN.
    if (any_lane(totals[0] == 0 || totals[1] == 0))
      out.map([&](float x, int half) { return totals[half] == 0 ? 0 : x; });
    const int size = op.out.size;
    Tiles::for_each_piece(out, size, [&](int half, int column, Eight x) {
      x.scale(factors[half]);
      if (own.at[half].exists) Tiles::Access::store(rows[half], column, x, size - column);
    });
  }
};

template <bool kOnHopper, template <class> class Products>
void launch_forward(const Attention& op, const Stream& stream) {
  const Schedule schedule =
      prepare_launch(op, Owner::kQueries, {op.out.elements, op.q.heads * op.out.size},
                     {{op.lse, DType::kFloat32}, op.q.heads, -kInfinity}, stream);
  const auto launch_variant = [&](auto variant, bool copyable) {
    using Kernel = ForwardKernel<decltype(variant), Products>;
    if (!is_decoding(op))
      return launch_tasks(Kernel{op, plan_tasks<Owner::kQueries>(op, schedule), {}, copyable}, op,
                          stream);
    Kernel kernel{op, {schedule}, {}, copyable};
    const Grid grid = plan_decoding(op, Kernel::Tiles::kOwn, kernel.decoding);
    const int splits = kernel.decoding.splits;
    if (splits > 1) kernel.op = with_stacked_results(op, splits, stream);
    launch(kernel, grid, Kernel::Tiles::kBytes, stream);
    if (splits > 1) merge_splits(kernel.op, splits, op, stream);
  };
  with_variant<kOnHopper>(op, {op.q, op.k, op.v, op.out}, is_decoding(op), stream, launch_variant);
}

}  // namespace blocksparse::cuda
