// The softmax and its gradient. A warp takes one query, and reads its row twice: the second time
// from the cache. Each lane writes only what it alone has read, so the output may be an input.
#include "kernels/cuda/chain.h"
#include "kernels/cuda/fragment.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/line.h"

namespace blocksparse::cuda {
namespace {

// Adjacent queries share memory sectors when blocks are small, so they share a thread block.
constexpr int kQueries = 8, kSoftmaxThreads = 32 * kQueries;

BS_INLINE int64_t tasks_per_head(const Layout& layout) {
  return layout.queries.blocks * (layout.block_size / kQueries);
}

struct QueryRow {
  const Layout& layout;
  HeadTask task;
  int query;
  Line line;

  BS_DEVICE QueryRow(const Layout& layout, int64_t index)
      : layout(layout),
        task(index, layout.heads, tasks_per_head(layout)),
        query(task.part * kQueries + warp_index()),
        line(layout, false, task.head, query / layout.block_size) {}

  // Calls visit(first key, offset in a packed tensor) for this lane's runs of 8 keys.
  template <class Visit>
  BS_DEVICE void for_each_run(Visit visit) const {
    const int row = (query & (layout.block_size - 1)) * layout.block_size;
    for (int along = 8 * lane_index(); along < line.length(); along += 8 * 32) {
      const Spot key = line.at(along);
      if (key.is_live)
        visit(key, layout.packed_offset(task.sample, task.head, key.id) + row + key.within);
    }
  }

  BS_DEVICE void clear_spare_slots(Elements packed) const {
    cuda::clear_spare_slots<kSoftmaxThreads>(layout, task, tasks_per_head(layout), packed);
  }
};

// exp(x - top), where top is a maximum: 0 for a hidden x, even if nothing is visible.
BS_DEVICE float weight_of(float x, float top) {
  return x == -kInfinity ? 0 : fast_exp2((x - top) * kLog2E);
}

struct SoftmaxKernel {
  static constexpr int kThreads = kSoftmaxThreads, kResident = 4;

  Softmax op;

  // Scaled, and -inf where hidden.
  BS_DEVICE Eight scores(const QueryRow& row, Spot key, int64_t offset, float scale) const {
    const Masks& masks = op.masks;
    const uint32_t mask_id = masks.id(op.layout, row.task.head, key.id);
    const uint32_t visible =
        mask_id > masks.bits.count
            ? 0
            : masks.real_keys(op.layout, row.task.sample, key.position, 8) &
                  masks.allowed_keys(op.layout, mask_id, row.query, key.position, 8);
    Eight x = load({op.x + offset, 8});
    BS_UNROLL
    for (int i = 0; i < 8; ++i) x.at[i] = visible >> i & 1 ? x.at[i] * scale : -kInfinity;
    return x;
  }

  BS_DEVICE void operator()(int64_t index) const {
    const QueryRow row(op.layout, index);
    const float scale = load_global<float>(op.scale);
    float top = -kInfinity, sum = 0;  // the sum is relative to the top
    row.for_each_run([&](Spot key, int64_t offset) {
      const Eight x = scores(row, key, offset, scale);
      const float old_top = top;
      for (float score : x.at) top = fmaxf(top, score);
      float part = 0;
      for (float score : x.at) part += weight_of(score, top);
      sum = sum * weight_of(old_top, top) + part;
    });
    const float row_top = max_of_lanes<32>(top);
    const float inverse = 1 / sum_of_lanes<32>(sum * weight_of(top, row_top));
    row.for_each_run([&](Spot key, int64_t offset) {
      Eight y = scores(row, key, offset, scale);
      for (float& score : y.at)
        score = score == -kInfinity ? 0 : weight_of(score, row_top) * inverse;
      store({op.y + offset, 8}, y);
    });
    row.clear_spare_slots(op.y);
  }
};

struct SoftmaxGradKernel {
  static constexpr int kThreads = kSoftmaxThreads, kResident = 4;

  SoftmaxGrad op;

  BS_DEVICE void operator()(int64_t index) const {
    const QueryRow row(op.layout, index);
    const float scale = load_global<float>(op.scale);
    float sum = 0;
    row.for_each_run([&](Spot, int64_t offset) {
      const Eight y = load({op.y + offset, 8}), dy = load({op.dy + offset, 8});
      float part = 0;
      BS_UNROLL
      for (int i = 0; i < 8; ++i) part += y.at[i] == 0 ? 0 : y.at[i] * dy.at[i];
      sum += part;
    });
    const float mean = sum_of_lanes<32>(sum);
    row.for_each_run([&](Spot, int64_t offset) {
      const Eight y = load({op.y + offset, 8}), dy = load({op.dy + offset, 8});
      Eight dx;
      BS_UNROLL
      for (int i = 0; i < 8; ++i) dx.at[i] = y.at[i] == 0 ? 0 : scale * y.at[i] * (dy.at[i] - mean);
      store({op.dx + offset, 8}, dx);
    });
    row.clear_spare_slots(op.dx);
  }
};

}  // namespace

void run(const Softmax& op, const Stream& stream) {
  launch(SoftmaxKernel{op}, op.batch * op.layout.heads * tasks_per_head(op.layout), 0, stream);
}

void run(const SoftmaxGrad& op, const Stream& stream) {
  launch(SoftmaxGradKernel{op}, op.batch * op.layout.heads * tasks_per_head(op.layout), 0, stream);
}

}  // namespace blocksparse::cuda
