// The second backward pass: a group of keys sums its gradients along the queries of all its heads.
#include "kernels/cuda/attention.h"
#include "kernels/cuda/attention_tiles.h"
#include "kernels/cuda/score_gradients.h"

namespace blocksparse::cuda {
namespace {

template <class T, int kSize>
struct KeyGradKernel {
  using Tiles = AttentionTiles<T, kSize, true>;
  static constexpr int kThreads = Tiles::kThreads, kResident = 1, kWidth = Tiles::kGathered;
  // Two sums of 256 columns would not fit the registers, so two thread blocks share them.
  static constexpr int kColumns = kSize < 128 ? kSize : 128;
  static constexpr int kPerGroup = Tiles::kPieces * (kSize / kColumns);

  AttentionGrad grad;
  const QueryStatistics* all_statistics;
  Tiles tiles;

  // The weights of a long row would be denormal in float16, so they are lifted for their product.
  BS_DEVICE float lift() const {
    return kDTypeOf<T> == DType::kFloat16 ? 16384 * (1 - grad.forward.dropout_rate) : 1;
  }

  BS_DEVICE void operator()(int64_t index) const {
    const Attention& op = grad.forward;
    const HeadTask task(index, op.k.heads, op.column_groups.groups * kPerGroup);
    // In 32 bits, since this kernel has no register to spare.
    const int sample = task.sample, key_head = task.head, heads = op.heads_per_key_head();
    const int first_head = key_head * heads;
    const int within = task.part % kPerGroup, first_column = within / Tiles::kPieces * kColumns;
    // Groups have the same members in every head.
    const Group group{op.column_groups.of_head(first_head), static_cast<int>(task.part / kPerGroup),
                      within % Tiles::kPieces * Tiles::kOwn, count_bits(op.block_size() - 1),
                      Extent::of_keys(op)};
    if (group.is_empty()) return;

    const auto is_real = [&](const Slot& slot) {
      return slot.exists && op.real_keys(sample, slot.row, 1);
    };
    Tiles::fill_own(0, op.k, sample, key_head, group, is_real);
    Tiles::fill_own(1, op.v, sample, key_head, group, is_real);
    const LaneSlots own(group, is_real);
    const Extent queries = Extent::of_queries(op, sample);
    Sums<kColumns> dk, dv;

    for (int head = first_head; head < first_head + heads; ++head) {
      const Gather gather(op.column_groups.of_head(head), group.index, op.queries, queries,
                          nullptr);
      const auto start = [&](int step, int stage) {
        Tiles::fill_gathered(step, stage, op.q, grad.d_out, sample, head, gather);
        const int row = 2 * thread_index();
        if (row >= kWidth) return;
        const Unit unit = gather.at(step * kWidth + (row & ~7));
        const int64_t at =
            statistics_index(op, sample, head, queries.first, unit.position + row % 8);
        copy_async(Tiles::statistics(stage, row), all_statistics + (unit.existing ? at : 0),
                   unit.existing ? 16 : 0);
      };
      const auto compute = [&](int step, int stage) {
        const View<kWidth, true> view(op, sample, head, own, gather, step * kWidth);
        if (view.units() == 0) return;
        Sums<kWidth> x = tiles.dots(stage, 0, op.k.size, view),
                     dx = tiles.dots(stage, 1, op.v.size, view);
        uint4 pair{};  // of the lane's two queries in a unit
        to_score_gradients(op, view, op.scale(), x, dx, [&](int n, int i) {
          if (i == 0)
            pair = load_shared<uint4>(Tiles::statistics(stage, view.tile_row(n) + lane_column()));
          return QueryStatistics{float_of_bits(i % 2 ? pair.z : pair.x),
                                 float_of_bits(i % 2 ? pair.w : pair.y)};
        });
        view.for_each([&](int n, int i) { x.at[n][i] *= lift(); });
        tiles.accumulate(dv, x, stage, 1, first_column, op.v.size, view);
        tiles.accumulate(dk, dx, stage, 0, first_column, op.k.size, view);
      };
      double_buffered((gather.length + kWidth - 1) / kWidth, start, compute);
      sync_threads();  // before the next head fills a stage
    }

    Tiles::write(dk, grad.dk, sample, key_head, first_column, group,
                 [&](int half, float x) { return own.at[half].exists ? x * op.scale() : 0; });
    Tiles::write(dv, grad.dv, sample, key_head, first_column, group,
                 [&](int half, float x) { return own.at[half].exists ? x / lift() : 0; });
  }
};

}  // namespace

void run_key_pass(const AttentionGrad& grad, const QueryStatistics* statistics,
                  const Stream& stream) {
  const Attention& op = grad.forward;
  require(std::max(op.batch, op.q.heads) <= INT32_MAX,
          "on a GPU the batch and the heads must be below 2^31");
  with_type_and_size(op, [&](auto type, auto size) {
    using Kernel = KeyGradKernel<decltype(type), decltype(size)::value>;
    launch(Kernel{grad, statistics, {stream.allow_tf32}},
           op.batch * op.k.heads * op.column_groups.groups * Kernel::kPerGroup,
           Kernel::Tiles::kBytes, stream);
  });
}

}  // namespace blocksparse::cuda
