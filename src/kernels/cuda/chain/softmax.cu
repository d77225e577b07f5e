// The softmax and its gradient. Some lanes take one query, and read its row twice: the second time
// from the cache. Each lane writes only what it alone has read, so the output may be an input.
#include "kernels/cuda/chain/chain.h"
#include "kernels/cuda/chain/line.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/primitives/copies.h"

namespace blocksparse::cuda {
namespace {

constexpr int kSoftmaxThreads = 128;

// The lanes for each query, so that each has at most `most` of its units. Few waste little on a
// short row. Many keep the rows in progress small enough for the cache, and a long one from
// outlasting the rest.
BS_INLINE int lanes_for(int units, int most) {
  return units <= 4 * most ? 4 : units <= 8 * most ? 8 : units <= 16 * most ? 16 : 32;
}
constexpr int kUnitsPerLane = 8, kMostUnitsPerLane = 64;

// The launch cannot read the tables. So it offers each query the lanes that a row of the mean
// length wants or the longest possible one needs, and a shorter row leaves some of them.
struct Sharing {
  int lanes;
  int parts;  // thread blocks for each head

  explicit Sharing(const Layout& layout) {
    const int per_block = layout.block_size / kUnitRows;
    lanes = std::max(lanes_for(layout.blocks * per_block / layout.queries.blocks, kUnitsPerLane),
                     lanes_for(layout.keys.blocks * per_block, kMostUnitsPerLane));
    parts = ceil_div(int64_t{layout.queries.blocks} * layout.block_size * lanes, kSoftmaxThreads);
  }
};

// This thread's share of one query's row.
template <class Access>
class RowShare {
 public:
  BS_DEVICE RowShare(const Layout& layout, HeadTask task, Sharing sharing)
      : layout_(layout), task_(task) {
    const int size = layout.block_size, per_block = size * sharing.lanes;
    const uint32_t thread = static_cast<uint32_t>(task.part) * kSoftmaxThreads + thread_index();
    const int block = thread >> count_bits(per_block - 1);
    if (block >= layout.queries.blocks) return;
    line_ = Line(layout, size, false, task.head, block);
    const int wanted = lanes_for(line_.units(), kUnitsPerLane);
    lanes_ = wanted < sharing.lanes ? wanted : sharing.lanes;
    const int within = (thread & (per_block - 1)) >> count_bits(lanes_ - 1);
    if (within < size) query_ = block * size + within;
  }

  BS_DEVICE bool exists() const { return query_ >= 0; }  // the same for a whole warp
  BS_DEVICE int query() const { return query_; }
  BS_DEVICE int lanes() const { return lanes_; }

  // The query's row of the head's first block.
  BS_DEVICE Elements start_in(const Dense& packed) const {
    const Elements head = Access::typed(packed.rows(task_.sample, task_.head).first);
    return {advance(head.data, query_ & (layout_.block_size - 1), packed.row_bytes), head.dtype};
  }

  BS_DEVICE Eight load(Elements start, const Unit& keys) const {
    return Access::load(packed_at(start, layout_.block_size, keys), 0);
  }
  BS_DEVICE void store(Elements start, const Unit& keys, const Eight& x) const {
    Access::store(packed_at(start, layout_.block_size, keys), 0, x);
  }

  template <class Visit>
  BS_DEVICE void for_each_unit(Visit visit) const {
    BS_NO_UNROLL
    for (int n = thread_index() & (lanes_ - 1); n < line_.units(); n += lanes_) {
      const Unit keys = line_.unit_within(n);
      if (keys.flags & kIsPacked) visit(keys);
    }
  }

 private:
  const Layout& layout_;
  HeadTask task_;
  Line line_{};
  int lanes_ = 0, query_ = -1;
};

// exp(x - top), for a top that is finite or NaN.
BS_DEVICE float weight_of(float x, float top) { return fast_exp2((x - top) * kLog2E); }

template <class Access>
struct SoftmaxKernel {
  static constexpr int kThreads = kSoftmaxThreads, kResident = 8;

  Softmax op;
  Dense x_rows, y_rows;
  Sharing sharing;
  bool has_masks;

  BS_DEVICE uint32_t visible_keys(HeadTask task, int query, const Unit& keys) const {
    uint32_t visible = query < op.layout.queries.length ? keys.existing() : 0;
    if (!has_masks) return visible;
    const Masks& masks = op.masks;
    const uint32_t id = masks.id(op.layout, task.head, keys.entry);
    if (id > masks.bits.count) return 0;
    if (masks.key_mask) visible &= masks.real_keys(op.layout, task.sample, keys.position, 8);
    return visible & masks.allowed_keys(op.layout, id, query, keys.position, 8);
  }

  BS_DEVICE void operator()(HeadTask task) const {
    clear_spare_blocks<kThreads>(op.layout, task, sharing.parts, y_rows);
    const RowShare<Access> row(op.layout, task, sharing);
    if (!row.exists()) return;
    const Elements x = row.start_in(x_rows), y = row.start_in(y_rows);
    const float scale = load_global<float>(op.scale);
    const auto scores_of = [&](const Unit& keys) {
      Eight scores = row.load(x, keys);
      for (float& score : scores.at) score = rounded_product(score, scale);
      return scores;
    };

    float top = kLowest, sum = 0;  // the sum is relative to the top
    row.for_each_unit([&](const Unit& keys) {
      Eight scores = scores_of(keys);
      scores.keep(visible_keys(task, row.query(), keys), -kInfinity);
      const float old_top = top;
      for (float score : scores.at) top = fmaxf(top, score);
      float part = 0;
      for (float score : scores.at) part += weight_of(score, top);
      sum = sum * weight_of(old_top, top) + part;
    });
    const float row_top = max_of_lanes(row.lanes(), top);
    const float total = sum_of_lanes(row.lanes(), sum * weight_of(top, row_top));
    const float inverse = total == 0 ? 0 : 1 / total;
    row.for_each_unit([&](const Unit& keys) {
      Eight weights = scores_of(keys);
      for (float& score : weights.at) score = weight_of(score, row_top) * inverse;
      weights.keep(visible_keys(task, row.query(), keys), 0);
      row.store(y, keys, weights);
    });
  }
};

template <class Access>
struct SoftmaxGradKernel {
  static constexpr int kThreads = kSoftmaxThreads, kResident = 8;

  SoftmaxGrad op;
  Dense y_rows, dy_rows, dx_rows;
  Sharing sharing;

  BS_DEVICE void operator()(HeadTask task) const {
    clear_spare_blocks<kThreads>(op.layout, task, sharing.parts, dx_rows);
    const RowShare<Access> row(op.layout, task, sharing);
    if (!row.exists()) return;
    const Elements all_y = row.start_in(y_rows), all_dy = row.start_in(dy_rows),
                   all_dx = row.start_in(dx_rows);
    const float scale = load_global<float>(op.scale);

    float sum = 0;
    row.for_each_unit([&](const Unit& keys) {
      const Eight y = row.load(all_y, keys), dy = row.load(all_dy, keys);
      float part = 0;
      BS_UNROLL
      for (int i = 0; i < 8; ++i) part += y.at[i] == 0 ? 0 : y.at[i] * dy.at[i];
      sum += part;
    });
    const float mean = sum_of_lanes(row.lanes(), sum);
    row.for_each_unit([&](const Unit& keys) {
      const Eight y = row.load(all_y, keys), dy = row.load(all_dy, keys);
      Eight dx;
      BS_UNROLL
      for (int i = 0; i < 8; ++i) dx.at[i] = y.at[i] == 0 ? 0 : scale * y.at[i] * (dy.at[i] - mean);
      row.store(all_dx, keys, dx);
    });
  }
};

// Calls launch(an Access that serves all these tensors).
template <class Launch>
void with_access(std::initializer_list<Dense> tensors, Launch launch) {
  with_type(tensors.begin()->elements.dtype, [&](auto type) {
    using T = decltype(type);
    are_copyable<T>(tensors) ? launch(WideAccess<T>{}) : launch(AnyAccess{});
  });
}

}  // namespace

void run(const Softmax& op, const Stream& stream) {
  const Sharing sharing(op.layout);
  const Dense x = as_rows(op.layout, op.x), y = as_rows(op.layout, op.y);
  const bool has_masks = op.masks.ids || op.masks.key_mask || op.masks.autoregress_at_key;
  with_access({x, y}, [&](auto access) {
    launch(SoftmaxKernel<decltype(access)>{op, x, y, sharing, has_masks},
           {op.batch, op.layout.heads, sharing.parts}, 0, stream);
  });
}

void run(const SoftmaxGrad& op, const Stream& stream) {
  const Sharing sharing(op.layout);
  const Dense y = as_rows(op.layout, op.y), dy = as_rows(op.layout, op.dy),
              dx = as_rows(op.layout, op.dx);
  with_access({y, dy, dx}, [&](auto access) {
    launch(SoftmaxGradKernel<decltype(access)>{op, y, dy, dx, sharing},
           {op.batch, op.layout.heads, sharing.parts}, 0, stream);
  });
}

}  // namespace blocksparse::cuda
