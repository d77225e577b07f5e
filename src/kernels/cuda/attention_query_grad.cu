// The first backward pass: a group of queries sums its gradient along its keys.
#include "kernels/cuda/attention.h"
#include "kernels/cuda/attention_tiles.h"
#include "kernels/cuda/score_gradients.h"

namespace blocksparse::cuda {
namespace {

template <class T, int kSize>
struct QueryGradKernel {
  using Tiles = AttentionTiles<T, kSize, true>;
  static constexpr int kThreads = Tiles::kThreads, kResident = 1, kWidth = Tiles::kGathered;

  AttentionGrad grad;
  QueryStatistics* all_statistics;
  Tiles tiles;

  // The four lanes of a row work together.
  BS_DEVICE QueryStatistics statistics_of(int64_t sample, int64_t head, const Slot& slot) const {
    const Attention& op = grad.forward;
    const int64_t row = op.q.row(sample, head, slot.row);
    float dot = 0;
    for (int column = 4 * lane_column(); slot.exists && column < op.out.size; column += 32) {
      const int64_t at = row * op.out.size + column;
      const int count = op.out.size - column;
      const Eight out = load({op.out.elements + at, count}),
                  d_out = load({grad.d_out.elements + at, count});
      BS_UNROLL
      for (int i = 0; i < 8; ++i) dot += out.at[i] * d_out.at[i];
    }
    dot = sum_of_lanes<4>(dot);
    if (!slot.exists) return QueryStatistics::blind();
    return QueryStatistics::of(load_global<float>(op.lse + row),
                               load_global<float>(grad.d_lse + row), dot);
  }

  BS_DEVICE void operator()(int64_t index) const {
    const Attention& op = grad.forward;
    const auto [sample, head, part] =
        HeadTask(index, op.q.heads, op.row_groups.groups * Tiles::kPieces);
    pass(sample, head,
         {op.row_groups.of_head(head), static_cast<int>(part / Tiles::kPieces),
          static_cast<int>(part % Tiles::kPieces * Tiles::kOwn), count_bits(op.block_size() - 1),
          Extent::of_queries(op, sample)});
  }

  BS_DEVICE void pass(int64_t sample, int64_t head, const Group& group) const {
    const Attention& op = grad.forward;
    if (group.is_empty()) return;
    Tiles::fill_own(0, op.q, sample, head, group);
    Tiles::fill_own(1, grad.d_out, sample, head, group);
    const LaneSlots own(group);
    const QueryStatistics statistics[] = {statistics_of(sample, head, own.at[0]),
                                          statistics_of(sample, head, own.at[1])};
    const Gather gather = Gather::of_keys(op, sample, group);
    const int64_t key_head = head / op.heads_per_key_head();
    const float scale = op.scale();
    float d_scale[2] = {};
    Sums<kSize> dq;

    const auto start = [&](int step, int stage) {
      Tiles::fill_gathered(step, stage, op.k, op.v, sample, key_head, gather);
    };
    const auto compute = [&](int step, int stage) {
      const View<kWidth, false> view(op, sample, head, own, gather, step * kWidth);
      if (view.units() == 0) return;
      Sums<kWidth> x = tiles.dots(stage, 0, op.k.size, view),
                   dx = tiles.dots(stage, 1, op.v.size, view);
      to_score_gradients(op, view, scale, x, dx, [&](int, int i) { return statistics[i / 2]; });
      view.for_each([&](int n, int i) { d_scale[i / 2] += dx.at[n][i] * x.at[n][i]; });
      tiles.accumulate(dq, dx, stage, 0, 0, op.k.size, view);
    };
    double_buffered((gather.length + kWidth - 1) / kWidth, start, compute);

    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Slot& slot = own.at[half];
      const float total = sum_of_lanes<4>(d_scale[half]);
      if (!slot.exists || lane_column() != 0) continue;
      store_global(grad.d_scale + op.q.row(sample, head, slot.row),
                   statistics[half].is_blind() ? 0 : total);
      store_global(
          all_statistics + statistics_index(op, sample, head, group.extent.first, slot.position),
          float2{statistics[half].lse_bits, statistics[half].mean});
    }
    Tiles::write(dq, grad.dq, sample, head, 0, group,
                 [&](int half, float x) { return statistics[half].is_blind() ? 0 : x * scale; });
  }
};

}  // namespace

void run_query_pass(const AttentionGrad& grad, QueryStatistics* statistics, const Stream& stream) {
  const Attention& op = grad.forward;
  with_type_and_size(op, [&](auto type, auto size) {
    using Kernel = QueryGradKernel<decltype(type), decltype(size)::value>;
    launch(Kernel{grad, statistics, {stream.allow_tf32}},
           op.batch * op.q.heads * op.row_groups.groups * Kernel::Tiles::kPieces,
           Kernel::Tiles::kBytes, stream);
  });
}

// Two passes make seven products of five, but need no atomics, and so give the same bits each time.
void run(const AttentionGrad& grad, const Stream& stream) {
  const Attention& op = grad.forward;
  const int64_t count = statistics_index(op, op.batch, 0, 0, 2);  // never empty
  auto* statistics =
      static_cast<QueryStatistics*>(stream.allocate(count * sizeof(QueryStatistics)));
  run_query_pass(grad, statistics, stream);
  run_key_pass(grad, statistics, stream);
}

}  // namespace blocksparse::cuda
