// The second backward kernel: a group of keys sums its gradients over the queries of its heads.
#pragma once

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/walk/group_tasks.h"
#include "kernels/cuda/attention/walk/walk.h"
#include "kernels/cuda/attention/weights.h"

namespace blocksparse::cuda {

template <class Variant, template <class> class ProductsOf>
struct KeyGradKernel {
  using Tiles = AttentionTiles<Variant, Role::kKeyGrad>;
  using T = typename Tiles::T;
  static constexpr int kThreads = Tiles::kThreads, kResident = 1;
  // Two sums of 256 columns would not fit the registers, so two thread blocks share them.
  static constexpr int kColumns = Tiles::kSize < 128 ? Tiles::kSize : 128;
  static constexpr int kPerGroup = Tiles::kPieces * (Tiles::kSize / kColumns);
  static constexpr int kSavedFloats = kColumns;
  static constexpr float kLift = kWeightLift<T>;

  AttentionGrad grad;
  GroupTasks<Tiles::kOwner> tasks;
  QueryNotes notes;
  bool are_copyable;

  static BS_DEVICE bool has_coarse_query(Slice slice) {
    const int query = 2 * lane_index() % Tiles::kWidth;
    const uint4 pair = load_shared<uint4>(Tiles::statistics(slice, query));
    return any_lane(QueryStatistics{float_of_bits(pair.x), 0}.is_coarse() ||
                    QueryStatistics{float_of_bits(pair.z), 0}.is_coarse());
  }

  BS_DEVICE void correct(Sums<Tiles::kWidth>& x, Sums<Tiles::kWidth>& dx, const Sequence& sequence,
                         const View<Tiles::kUnits>& view) const {
    x.for_each_cell([&](Cell cell) {
      if (cell.half != 0) return;
      const int position = view.position_of(cell.unit) + cell.column_in_unit();
      if (!view.is_live(cell.unit) || !sequence.queries.contains(position)) return;
      const int64_t index = sequence.workspace_index(sequence.queries.row_of(position));
      const float correction = load_global<float>(notes.corrections + index);
      for (const Cell at : {cell, Cell{cell.unit, 1, cell.odd}}) {
        x[at] *= correction;
        dx[at] *= correction;
      }
    });
  }

  BS_DEVICE void operator()(HeadTask task) const {
    const Attention& op = grad.forward;
    const int part = task.part, first_column = part % kPerGroup / Tiles::kPieces * kColumns;
    const Schedule::Item item = tasks.share(op, task.sample, task.head, part / kPerGroup).item;
    if (item.sequence < 0) return;
    const Sequence first_head(op, item.sequence, task.head * op.heads_per_key_head,
                              /*may_be_paged=*/false);
    // Groups have the same members in every head.
    const auto group_in = [&](const Sequence& sequence) {
      return Group{sequence.table(op.column_groups), item.group,
                   part % Tiles::kPieces * Tiles::kOwn, op.keys.block_size, sequence.keys};
    };
    if (group_in(first_head).is_empty()) return;

    const bool copies = Tiles::kCopies || are_copyable;
    const LaneSeats own(first_head, group_in(first_head), Owner::kKeys);
    Tiles::copy_own(0, own, copies, [&](const Seat&) { return first_head.key_rows(op.k); });
    Tiles::copy_own(1, own, copies, [&](const Seat&) { return first_head.key_rows(op.v); });
    const ProductsOf<Tiles> products(op);
    Sums<kColumns> dk, dv;

    BS_NO_UNROLL
    for (uint32_t head = first_head.head, end = head + op.heads_per_key_head; head < end; ++head) {
      const Sequence sequence(op, opaque(item.sequence), head, /*may_be_paged=*/false);
      const Group group = group_in(sequence);
      const GroupShare share = tasks.share_of(sequence, part / kPerGroup);
      const Walk<Tiles> walk(sequence, group, own,
                             {sequence.query_rows(op.q), sequence.query_rows(grad.d_out), copies,
                              notes.statistics + sequence.workspace_index(0)},
                             share.split, share.splits);
      const Scoring<Tiles> scoring(sequence, own);
      const DropoutDraws<Tiles> dropout(sequence, own);
      const auto add_step = [&](Slice slice, const View<Tiles::kUnits>& view, auto& dots) {
        auto& [x, dx] = dots;
        uint4 pair{};  // of the lane's two queries in a unit
        to_score_gradients(x, dx, view, scoring, dropout, [&](Cell cell) {
          const int query = kUnitRows * cell.unit + cell.column_in_unit();
          if (cell.bit() % 4 == 0) pair = load_shared<uint4>(Tiles::statistics(slice, query));
          return QueryStatistics{float_of_bits(cell.odd ? pair.z : pair.x),
                                 float_of_bits(cell.odd ? pair.w : pair.y)};
        });
        // With options there are no registers to keep the sequence in.
        if (has_coarse_query(slice))
          correct(x, dx, Tiles::kPlain ? sequence : anew(sequence), view);
        x.scale_rows({{kLift, kLift}});
        const auto columns_of = [&](int which) {
          return Tiles::gathered(slice, which).from(0, first_column * sizeof(T));
        };
        products.accumulate(dv, x, columns_of(1), op.v.size - first_column, view);
        products.accumulate(dk, dx, columns_of(0), op.k.size - first_column, view);
      };
      walk.run(products, add_step, dk, dv);
    }

    const auto save = [&](SavedSums<kThreads> saved) { saved.move_from(dk), saved.move_from(dv); };
    const auto add = [&](SavedSums<kThreads> saved) { saved.add_to(dk), saved.add_to(dv); };
    if (!tasks.template join<KeyGradKernel>(first_head, part, Tiles::spare_word(), save, add))
      return;

    // Found again, so that they hold no registers meanwhile.
    const Sequence sequence = anew(first_head);
    const LaneSeats seats(sequence, group_in(sequence), Owner::kKeys);
    // A key that key_mask hides has a row too, which gets 0.
    const auto write = [&](const Sums<kColumns>& sums, float factor, const Dense& dense) {
      const auto row = [&](const Seat& seat) {
        return sequence.key_rows(dense).at(sequence.keys.row_of(seat.position));
      };
      const RowPair rows{{row(seats.at[0]), row(seats.at[1])}};
      const int size = dense.size - first_column;
      Tiles::for_each_piece(sums, size, [&](int half, int column, Eight x) {
        const Seat& seat = seats.at[half];
        x.scale(factor);
        if (!seat.exists) x = {};
        if (sequence.keys.contains(seat.position))
          Tiles::Access::store(rows.at[half], first_column + column, x, size - column);
      });
    };
    write(dk, op.scale(), grad.dk);
    write(dv, Tiles::kPlain ? 1 / kLift : 1 / kLift / (1 - op.dropout_rate), grad.dv);
  }
};

template <bool kOnHopper, template <class> class Products>
void launch_key_grad(const AttentionGrad& grad, QueryNotes notes, const Stream& stream) {
  const Attention& op = grad.forward;
  const Schedule schedule =
      prepare_launch(op, Owner::kKeys, {grad.dk.elements, op.k.heads * op.k.size},
                     {grad.dv.elements, op.k.heads * op.v.size}, stream);
  const auto tasks = plan_tasks<Owner::kKeys>(op, schedule);
  const auto launch_variant = [&](auto variant, bool copyable) {
    launch_tasks(KeyGradKernel<decltype(variant), Products>{grad, tasks, notes, copyable}, op,
                 stream);
  };
  with_variant<kOnHopper>(op, {op.q, op.k, op.v, grad.d_out, grad.dk, grad.dv}, false, stream,
                          launch_variant);
}

}  // namespace blocksparse::cuda
