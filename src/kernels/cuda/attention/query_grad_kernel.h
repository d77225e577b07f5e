// The first backward kernel: a group of queries sums its gradient along its keys.
#pragma once

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/statistics.h"
#include "kernels/cuda/attention/walk/group_tasks.h"
#include "kernels/cuda/attention/walk/walk.h"
#include "kernels/cuda/attention/weights.h"

namespace blocksparse::cuda {

template <class Variant, template <class> class ProductsOf>
struct QueryGradKernel {
  using Tiles = AttentionTiles<Variant, Role::kQueryGrad>;
  using Access = typename Tiles::Access;
  static constexpr int kThreads = Tiles::kThreads,
                       kResident = Tiles::kOnHopper && Tiles::kPlain && Tiles::kSize == 64 ? 3 : 1;
  static constexpr int kPerGroup = Tiles::kPieces, kSavedFloats = Tiles::kSize / 2 + 4;
  static constexpr bool kDamps = kDTypeOf<typename Tiles::T> == DType::kFloat16 && !Tiles::kPlain;

  AttentionGrad grad;
  GroupTasks<Tiles::kOwner> tasks;
  QueryNotes notes;
  bool are_copyable;

  // Under a huge lse, as from a row of biases of -1e9, every weight is 2^8 until it is corrected.
  // That would take the scores' gradients past the range of float16.
  static BS_DEVICE PerRow damping(const QueryStatistics (&queries)[2], float factor) {
    const auto of = [&](int half) {
      return kDamps && fabsf(queries[half].lse_bits) > 0x1p24f ? factor : 1;
    };
    return {{of(0), of(1)}};
  }

  BS_DEVICE void operator()(HeadTask task) const {
    const Attention& op = grad.forward;
    const int part = task.part;
    const auto [item, split, splits] = tasks.share(op, task.sample, task.head, part / kPerGroup);
    if (item.sequence < 0) return;
    const Sequence sequence(op, item.sequence, task.head, /*may_be_paged=*/false);
    const Group group{sequence.table(op.row_groups), item.group,
                      part % Tiles::kPieces * Tiles::kOwn, op.block_size(), sequence.queries};
    if (group.is_empty()) return;

    const bool copies = Tiles::kCopies || are_copyable;
    const LaneSeats own(sequence, group, Owner::kQueries);
    Tiles::copy_own(0, own, copies, [&](const Seat&) { return sequence.query_rows(op.q); });
    Tiles::copy_own(1, own, copies, [&](const Seat&) { return sequence.query_rows(grad.d_out); });
    const Walk<Tiles> walk(sequence, group, own,
                           {sequence.key_rows(op.k), sequence.key_rows(op.v), copies}, split,
                           splits);
    const QueryStatistics statistics[] = {
        statistics_of<Tiles>(sequence, own.at[0], grad.d_out, grad.d_lse),
        statistics_of<Tiles>(sequence, own.at[1], grad.d_out, grad.d_lse)};
    const Scoring<Tiles> scoring(sequence, own);
    const DropoutDraws<Tiles> dropout(sequence, own);
    const ProductsOf<Tiles> products(op);
    const bool has_coarse = any_lane(statistics[0].is_coarse() || statistics[1].is_coarse());
    Sums<Tiles::kSize> dq;
    PerRow weight_sums = {};

    const auto step = [&](Slice slice, const View<Tiles::kUnits>& view, auto& dots) {
      auto& [x, dx] = dots;
      to_score_gradients(x, dx, view, scoring, dropout,
                         [&](Cell cell) { return statistics[cell.half]; });
      if (has_coarse) {
        view.hide(x, 0);
        weight_sums += x.row_sums();
        dx.scale_rows(damping(statistics, 0x1p-8f));
      }
      products.accumulate(dq, dx, Tiles::gathered(slice, 0), op.k.size, view);
    };
    walk.run(products, step, dq);

    const auto save = [&](SavedSums<kThreads> saved) {
      saved.put({weight_sums[0], weight_sums[1], 0, 0});
      saved.move_from(dq);
      weight_sums = {};
    };
    const auto add = [&](SavedSums<kThreads> saved) {
      const float4 sums = saved.take();
      weight_sums += {{sums.x, sums.y}};
      saved.add_to(dq);
    };
    if (!tasks.template join<QueryGradKernel>(sequence, part, Tiles::spare_word(), save, add))
      return;

    PerRow corrections = {{1, 1}};
    if (has_coarse) {
      BS_UNROLL
      for (int half = 0; half < 2; ++half)
        corrections[half] = correction_of(statistics[half], weight_sums[half]);
      dq.scale_rows(corrections);
      dq.scale_rows(damping(statistics, 0x1p8f));
    }
    // Before it is scaled, dq's dot product with q is the query's term of the scale's gradient.
    const float scale = op.scale();
    const int size = op.q.size;
    const RowPair q_rows = own.in(sequence.query_rows(op.q)),
                  dq_rows = own.in(sequence.query_rows(grad.dq));
    PerRow d_scale = {};
    Tiles::for_each_piece(dq, size, [&](int half, int column, Eight x) {
      if (!own.at[half].exists) return;
      const int count = size - column;
      d_scale[half] += x.dot(Access::load(q_rows.at[half], column, count));
      x.scale(scale);
      if (statistics[half].is_blind()) x = {};
      Access::store(dq_rows.at[half], column, x, count);
    });
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Seat& seat = own.at[half];
      const float total = sum_of_lanes(4, d_scale[half]);
      if (!seat.exists || index_in_quad() != 0) continue;
      store_global(grad.d_scale + sequence.lse_index(seat.row),
                   statistics[half].is_blind() ? 0 : total);
      store_global(notes.statistics + sequence.workspace_index(seat.row),
                   float2{statistics[half].lse_bits, statistics[half].mean});
      store_global(notes.corrections + sequence.workspace_index(seat.row), corrections[half]);
    }
  }
};

template <bool kOnHopper, template <class> class Products>
void launch_query_grad(const AttentionGrad& grad, QueryNotes notes, const Stream& stream) {
  const Attention& op = grad.forward;
  const Schedule schedule =
      prepare_launch(op, Owner::kQueries, {grad.dq.elements, op.q.heads * op.q.size},
                     {{grad.d_scale, DType::kFloat32}, op.q.heads}, stream);
  const auto tasks = plan_tasks<Owner::kQueries>(op, schedule);
  const auto launch_variant = [&](auto variant, bool copyable) {
    launch_tasks(QueryGradKernel<decltype(variant), Products>{grad, tasks, notes, copyable}, op,
                 stream);
  };
  with_variant<kOnHopper>(op, {op.q, op.k, op.v, op.out, grad.d_out, grad.dq}, false, stream,
                          launch_variant);
}

}  // namespace blocksparse::cuda
