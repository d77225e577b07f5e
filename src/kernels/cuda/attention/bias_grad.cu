// A further backward kernel, for the learned biases: a group of queries finds the gradients of its
// scores once more, and adds each to the biases that went into it.
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/bias_terms.h"
#include "kernels/cuda/attention/mma/products.h"
#include "kernels/cuda/attention/sequences.h"
#include "kernels/cuda/attention/statistics.h"
#include "kernels/cuda/attention/walk/walk.h"
#include "kernels/cuda/attention/weights.h"
#include "kernels/cuda/masks/bands.h"

namespace blocksparse::cuda {
namespace {

// Tasks take turns along each axis of the work: samples, heads, and the pieces of groups. Along an
// axis that shares the gradient's elements, each turn has its own copy of them.
struct Turns {
  Grid tasks;
  Grid copy_strides;  // 0 along the other axes
  bool is_copy_per_warp;
  int64_t copies;
};

struct BiasPass {
  Attention op;
  Dense d_out;
  const float* d_lse;
  BiasSums sums;
  Schedule schedule;
  Turns turns;
  int64_t first_sample, end_sample;
  bool are_copyable;
};

template <class Variant>
struct BiasGradKernel : BiasPass {
  using Tiles = AttentionTiles<Variant, Role::kBiasGrad>;
  using Terms = BiasTerms<Tiles::kUnits>;
  static constexpr int kThreads = Tiles::kThreads, kResident = 1;
  static constexpr int kBytes = Tiles::kBytes + Tiles::kWarps * Terms::kStagedBytes;
  static_assert(kBytes <= kMaxSharedBytes);

  static BS_DEVICE int staged(int warp) {
    return shared_address(Tiles::kBytes + warp * Terms::kStagedBytes);
  }

  // All threads take part, and must pass another barrier before they use `staged`.
  static BS_DEVICE bool any_thread(bool vote) {
    const uint32_t of_warp = ballot(vote);
    if (lane_index() == 0) store_shared(staged(warp_index()), of_warp);
    sync_threads();
    return any_lane(load_shared<uint32_t>(staged(lane_index() % Tiles::kWarps)) != 0);
  }

  BS_DEVICE void operator()(HeadTask task) const {
    const Grid &steps = turns.tasks, &strides = turns.copy_strides;
    const int64_t copy = task.sample * strides.samples + task.head * strides.heads +
                         task.part * strides.parts + (turns.is_copy_per_warp ? warp_index() : 0);
    for (int64_t sample = first_sample + task.sample; sample < end_sample;
         sample += steps.samples) {
      for (int64_t head = task.head; head < op.q.heads; head += steps.heads) {
        for (int part = task.part; part < schedule.items * Tiles::kPieces; part += steps.parts) {
          const Schedule::Item item = schedule.item(sample, part / Tiles::kPieces);
          if (item.sequence < 0) continue;
          const Sequence sequence(op, item.sequence, head, /*may_be_paged=*/false);
          const Group group{sequence.table(op.row_groups), item.group,
                            part % Tiles::kPieces * Tiles::kOwn, op.block_size(), sequence.queries};
          if (!group.is_empty()) add_group(sequence, group, copy);
        }
      }
    }
  }

  BS_DEVICE void add_group(const Sequence& sequence, const Group& group, int64_t copy) const {
    const LaneSeats own(sequence, group, Owner::kQueries);
    const QueryStatistics statistics[] = {statistics_of<Tiles>(sequence, own.at[0], d_out, d_lse),
                                          statistics_of<Tiles>(sequence, own.at[1], d_out, d_lse)};
    const Scoring<Tiles> scoring(sequence, own);
    const DropoutDraws<Tiles> dropout(sequence, own);
    Terms terms(sequence, own, sums, copy, staged(warp_index()));
    PerRow corrections = {{1, 1}};

    // With a coarse lse, an earlier walk finds the sums of the weights.
    const int walks = any_thread(statistics[0].is_coarse() || statistics[1].is_coarse()) ? 2 : 1;
    BS_NO_UNROLL
    for (int left = walks; left > 0; --left) {
      Tiles::copy_own(0, own, are_copyable, [&](const Seat&) { return sequence.query_rows(op.q); });
      Tiles::copy_own(1, own, are_copyable,
                      [&](const Seat&) { return sequence.query_rows(d_out); });
      const Walk<Tiles> walk(sequence, group, own,
                             {sequence.key_rows(op.k), sequence.key_rows(op.v), are_copyable});
      PerRow weight_sums = {};
      walk.run(WarpProducts<Tiles>(op), [&](Slice, const View<Tiles::kUnits>& view, auto& dots) {
        auto& [x, dx] = dots;
        to_score_gradients<Through::kSoftmax>(x, dx, view, scoring, dropout,
                                              [&](Cell cell) { return statistics[cell.half]; });
        if (left > 1) {
          view.hide(x, 0);
          weight_sums += x.row_sums();
          return;
        }
        dx.scale_rows(corrections);
        terms.add(dx, view);
      });
      BS_UNROLL
      for (int half = 0; half < 2; ++half)
        corrections[half] = correction_of(statistics[half], weight_sums[half]);
    }
    terms.finish();
  }
};

// Which axes of the work share elements of a gradient.
struct Sharing {
  bool samples, heads, queries;
};

// As many turns as fill the chip, so far as the copies of `size` floats stay small.
Turns plan_turns(Grid work, Sharing sharing, int warps, int64_t size) {
  constexpr int64_t kTasksPerMultiprocessor = 8, kMostCopiedFloats = 16 << 20;
  Turns turns{work, {}, sharing.queries, sharing.queries ? warps : 1};
  const int64_t apart = (sharing.samples ? 1 : work.samples) * (sharing.heads ? 1 : work.heads) *
                        (sharing.queries ? 1 : work.parts);
  int64_t wanted =
      ceil_div(kTasksPerMultiprocessor * multiprocessors(), std::max<int64_t>(apart, 1));
  wanted = std::min(wanted, kMostCopiedFloats / std::max<int64_t>(size * turns.copies, 1));
  const auto divide = [&](int64_t& tasks, int64_t& copy_stride) {
    tasks = std::max<int64_t>(1, std::min(wanted, tasks));
    copy_stride = turns.copies;
    turns.copies *= tasks;
    wanted /= tasks;
  };
  if (sharing.queries) divide(turns.tasks.parts, turns.copy_strides.parts);
  if (sharing.samples) divide(turns.tasks.samples, turns.copy_strides.samples);
  if (sharing.heads) divide(turns.tasks.heads, turns.copy_strides.heads);
  return turns;
}

// `outputs` says where the gradients go, as single copies.
void launch_bias_grad(const Attention& op, Bands& rows, const Dense& d_out, const float* d_lse,
                      const BiasSums& outputs, Sharing sharing, const Stream& stream) {
  // Where offsets differ, a row of a shared bias may fall to another group in each sample.
  const bool is_serial = sharing.samples && !sharing.queries && op.q_side.offsets.varies;
  const int64_t samples = is_serial ? 1 : op.batch;
  with_general_variant(
      op, {op.q, op.k, op.v, op.out, d_out}, stream, [&](auto variant, bool copyable) {
        using General = decltype(variant);
        // To save compiling three more kernels, TF32 takes those of float32.
        using T = std::conditional_t<sizeof(typename General::T) == 4, float, typename General::T>;
        using Kernel = BiasGradKernel<Variant<T, General::kSize, Options::kAll>>;
        using Tiles = typename Kernel::Tiles;
        Turns turns{};
        BiasSums sums{};
        rows.for_each([&](const Attention& band) {
          const Schedule schedule = prepare_launch(band, Owner::kQueries, {}, {}, stream);
          if (turns.copies == 0) {  // the first band is the largest, and plans for all
            turns = plan_turns({samples, op.q.heads, schedule.items * Tiles::kPieces}, sharing,
                               Tiles::kWarps, outputs.size());
            const auto begin = [&](const PartialSums& output) {
              return begin_sums(output.first, output.size, turns.copies, stream);
            };
            sums = {begin(outputs.relative), begin(outputs.alibi), begin(outputs.dense),
                    outputs.dense_shape};
          }
          for (int64_t first = 0; first < op.batch; first += samples) {
            launch(Kernel{{band, d_out, d_lse, sums, schedule, turns, first, first + samples,
                           copyable}},
                   turns.tasks, Kernel::kBytes, stream);
          }
        });
        finish_sums(sums.relative, outputs.relative.first, stream);
        finish_sums(sums.alibi, outputs.alibi.first, stream);
        finish_sums(sums.dense, outputs.dense.first, stream);
      });
}

}  // namespace

void run_relative_grads(const AttentionGrad& grad, Bands& rows, const Stream& stream) {
  const Attention& op = grad.forward;
  const int64_t heads = op.batch * op.q.heads;
  BiasSums outputs{};
  outputs.relative = {grad.d_relative_bias, heads * op.scores.biases.relative.size(), 1};
  if (op.scores.alibi_slopes) {
    outputs.alibi = {grad.d_alibi_slopes, heads, 1};
  } else if (grad.d_alibi_slopes) {
    clear_words(grad.d_alibi_slopes, heads, stream);
  }
  if (outputs.relative.first || outputs.alibi.first)
    launch_bias_grad(op, rows, grad.d_out, grad.d_lse, outputs, {false, false, true}, stream);
}

void run_bias_grad(const BiasGrad& grad, Bands& rows, const Stream& stream) {
  const DenseBias& d_bias = grad.d_bias;
  BiasSums outputs{};
  outputs.dense = {static_cast<float*>(d_bias.elements.data),
                   d_bias.samples * d_bias.heads * d_bias.rows * d_bias.columns, 1};
  outputs.dense_shape = d_bias;
  launch_bias_grad(grad.forward, rows, grad.d_out, grad.d_lse, outputs,
                   {d_bias.samples == 1, d_bias.heads == 1, d_bias.rows == 1}, stream);
}

}  // namespace blocksparse::cuda
