// The fused forward pass: an online softmax along the keys of a group of queries.
#include "kernels/cuda/attention.h"

#include "kernels/cuda/attention_tiles.h"

namespace blocksparse::cuda {
namespace {

constexpr int kMaxDecodedQueries = 16, kMaxSplits = 64, kKeysPerSplit = 256;

// How the work is cut into thread blocks: by sample, heads, line, piece of the line and split.
struct Plan {
  int heads;   // that share a thread block, when decoding; else 0
  int lines;   // groups, or when decoding the rows of the layout that the queries touch
  int pieces;  // of a line's queries
  int splits;  // of a line's keys; each has its own `out` and `lse`, stacked along the batch

  BS_INLINE int64_t head_sets(const Attention& op) const {
    return op.q.heads / (heads ? heads : 1);
  }
  BS_INLINE int64_t parts() const { return int64_t{lines} * pieces * splits; }
};

template <class T, int kSize>
struct ForwardKernel {
  using Tiles = AttentionTiles<T, kSize, false>;
  static constexpr int kThreads = Tiles::kThreads, kResident = 1;
  static constexpr int kWidth = Tiles::kGathered;

  Attention op;
  Plan plan;
  Tiles tiles;

  BS_DEVICE void operator()(int64_t index) const {
    const HeadTask task(index, plan.head_sets(op), plan.parts());
    const int split = task.part % plan.splits, piece = task.part / plan.splits % plan.pieces;
    const int shift = count_bits(op.block_size() - 1);
    const int64_t sample = task.sample, head = task.head * (plan.heads ? plan.heads : 1);
    const Extent queries = Extent::of_queries(op, sample);
    const int line =
        task.part / plan.splits / plan.pieces + (plan.heads ? queries.first >> shift : 0);
    const GroupTable table = (plan.heads ? op.rows : op.row_groups).of_head(head);
    const Group group{table, line, piece * Tiles::kOwn, shift, queries, plan.heads};
    if (line >= table.groups || group.is_empty()) return;

    Tiles::fill_own(0, op.q, sample, head, group);
    const LaneSlots own(group);
    const Gather gather = Gather::of_keys(op, sample, group);
    const int all_steps = (gather.length + kWidth - 1) / kWidth;
    const int first_step = all_steps * split / plan.splits;
    const int64_t key_head = head / op.heads_per_key_head();
    const float scale = op.scale();
    float top[2] = {-kInfinity, -kInfinity}, sum[2] = {};  // the sums are this lane's part
    Sums<kSize> out;

    const auto start = [&](int step, int stage) {
      Tiles::fill_gathered(first_step + step, stage, op.k, op.v, sample, key_head, gather);
    };
    const auto compute = [&](int step, int stage) {
      const View<kWidth, false> view(op, sample, head, own, gather, (first_step + step) * kWidth);
      if (view.units() == 0) return;
      Sums<kWidth> x = tiles.dots(stage, 0, op.k.size, view);
      view.for_each_score(x, scale,
                          [&](int n, int i, Score<float> score) { x.at[n][i] = score.bits; });
      view.hide(x, -kInfinity);

      float base[2] = {top[0], top[1]}, rescale[2];
      view.for_each([&](int n, int i) { base[i / 2] = fmaxf(base[i / 2], x.at[n][i]); });
      BS_UNROLL
      for (int half = 0; half < 2; ++half) {
        const float new_top = max_of_lanes<4>(base[half]);
        base[half] = new_top == -kInfinity ? 0 : new_top;  // nothing has been visible yet
        rescale[half] = fast_exp2(top[half] - base[half]);
        top[half] = new_top;
        sum[half] *= rescale[half];
      }
      view.for_each([&](int n, int i) {
        x.at[n][i] = fast_exp2(x.at[n][i] - base[i / 2]);
        sum[i / 2] += x.at[n][i];
      });
      if (op.dropout_rate > 0) {
        const auto kept = view.kept();
        view.for_each([&](int n, int i) { x.at[n][i] *= kept(n, i); });
      }
      BS_UNROLL
      for (int at = 0; at < kSize / 2; ++at) out.at[at / 4][at % 4] *= rescale[at % 4 / 2];
      tiles.accumulate(out, x, stage, 1, 0, op.v.size, view);
    };
    double_buffered(all_steps * (split + 1) / plan.splits - first_step, start, compute);

    const int64_t target = split * op.batch + sample;
    const bool fits = op.fits(op.q_offset(sample));
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      sum[half] = fits ? sum_of_lanes<4>(sum[half]) : float_of_bits(0x7fffffff);
      const Slot& slot = own.at[half];
      if (slot.exists && lane_column() == 0) {
        store_global(op.lse + op.q.row(target, head + slot.head_step, slot.row),
                     (top[half] + log2f(sum[half])) * kLn2);
      }
    }
    const float inverse[] = {1 / sum[0], 1 / sum[1]};
    Tiles::write(out, op.out, target, head, 0, group,
                 [&](int half, float x) { return sum[half] == 0 ? 0 : x * inverse[half]; });
  }
};

// Joins the splits' results. A thread takes 8 columns of one row of the output.
struct MergeKernel {
  static constexpr int kThreads = 128, kResident = 4;

  Dense out;
  float* lse;
  const float *split_out, *split_lse;
  int64_t rows;
  int splits;

  BS_INLINE int64_t runs_per_row() const { return ceil_div(out.size, 8); }

  BS_DEVICE void operator()(int64_t index) const {
    const int64_t run = index * kThreads + thread_index(), row = run / runs_per_row();
    const int column = run % runs_per_row() * 8, count = out.size - column;
    if (row >= rows) return;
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
    if (column == 0) store_global(lse + row, top + logf(sum));
  }
};

int multiprocessors() {
  int device = 0, count = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  return count;
}

// A few queries would leave most of a tile and of the chip idle. So the heads that share keys fill
// the tile, and the keys are split over thread blocks.
Plan plan_for(const Attention& op, int own_rows) {
  if (op.q.axis.length > kMaxDecodedQueries)
    return {0, op.row_groups.groups, kGroupPositions / own_rows, 1};
  const int64_t sharing = op.heads_per_key_head();
  const int heads = op.rows.heads == 1 && sharing <= 1024 ? sharing : 1;
  Plan plan{
      heads, op.query_blocks(),
      static_cast<int>(ceil_div(std::min(op.q.axis.length, op.block_size()) * heads, own_rows)), 1};
  const int64_t wanted = 2 * multiprocessors() / (op.batch * plan.head_sets(op) * plan.parts());
  plan.splits = clamp(std::min<int64_t>(wanted, op.k.axis.length / kKeysPerSplit), 1, kMaxSplits);
  return plan;
}

}  // namespace

void run(const Attention& op, const Stream& stream) {
  with_type_and_size(op, [&](auto type, auto size) {
    using Kernel = ForwardKernel<decltype(type), decltype(size)::value>;
    Kernel kernel{op, plan_for(op, Kernel::Tiles::kOwn), {stream.allow_tf32}};
    const int splits = kernel.plan.splits;
    const int64_t rows = op.batch * op.q.axis.length * op.q.heads;
    float* split_out = nullptr;
    if (splits > 1) {
      split_out =
          static_cast<float*>(stream.allocate(splits * rows * (op.out.size + 1) * sizeof(float)));
      kernel.op.out.elements = {split_out, DType::kFloat32};
      kernel.op.lse = split_out + splits * rows * op.out.size;
    }
    launch(kernel, op.batch * kernel.plan.head_sets(op) * kernel.plan.parts(),
           Kernel::Tiles::kBytes, stream);
    if (splits == 1) return;
    const MergeKernel merge{op.out, op.lse, split_out, kernel.op.lse, rows, splits};
    launch(merge, ceil_div(rows * merge.runs_per_row(), merge.kThreads), 0, stream);
  });
}

}  // namespace blocksparse::cuda
