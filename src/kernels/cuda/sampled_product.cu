// nt: a thread block takes one row of the layout, and each warp 16 of its gathered keys.
#include "kernels/cuda/chain.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/line.h"
#include "kernels/cuda/product_tiles.h"

namespace blocksparse::cuda {
namespace {

template <class T>
struct SampledProductKernel {
  static constexpr int kThreads = ProductTiles<T>::kThreads, kResident = ProductTiles<T>::kResident;

  SampledProduct op;
  bool allow_tf32;

  BS_DEVICE void operator()(int64_t index) const {
    const Layout& layout = op.layout;
    const HeadTask task(index, layout.heads, layout.queries.blocks);
    const Line line(layout, false, task.head, task.part);
    const ProductTiles<T> tiles{layout.block_size};
    const int size = layout.block_size, queries = layout.queries.extent(task.part);
    const int depth = op.keys.size, panels = ceil_div(depth, kPanel);
    clear_spare_slots<kThreads>(layout, task, layout.queries.blocks, op.packed);

    const auto start = [&](int step, int stage) {
      const int first = step / panels * kPanel, first_column = step % panels * kPanel;
      fill<kThreads>(tiles.gathered(stage), kPanel, source_of(op.keys), [&](int row, int column) {
        const Spot key = line.at(first + row);
        return strip_of(op.keys, task.sample, task.head, key.position, first_rows(key.existing),
                        first_column + column);
      });
      if (panels <= 2 && step >= 2) return;  // the stage still holds these queries
      fill<kThreads>(tiles.own(stage), size, source_of(op.queries), [&](int row, int column) {
        return strip_of(op.queries, task.sample, task.head, task.part * size + row,
                        first_rows(queries - row), first_column + column);
      });
    };

    Sums<kPanel> sums;
    const auto compute = [&](int step, int stage) {
      const int first = step / panels * kPanel, panel = step % panels, row = 16 * warp_index();
      BS_NO_UNROLL
      for (int k = 0; k < kPanel; k += 16) {
        if (first + row >= line.length() || panel * kPanel + k >= depth) break;
        const auto keys = load_fragment<Side::kLeft, false>(tiles.gathered(stage), row, k);
        sums.add(keys, size, allow_tf32, [&](int query) {
          return load_fragment<Side::kRight, false>(tiles.own(stage), query, k);
        });
      }
      if (panel + 1 < panels) return;
      // Past the lengths lie zeros, which a NaN in the other operand would spoil.
      const bool exists[] = {line.at(first + row + lane_row()).existing > 0,
                             line.at(first + row + lane_row() + 8).existing > 0};
      tiles.write(
          sums, op.packed,
          [&](int query, int key, float sum) {
            return query < queries && (key % 16 < 8 ? exists[0] : exists[1]) ? sum : 0.0f;
          },
          [&](int query, int column) {
            const Spot key = line.at(first + column);
            const int64_t block = layout.packed_offset(task.sample, task.head, key.id);
            return Strip{block + query * size + key.within, key.is_live, 8};
          });
      sums = {};
    };
    double_buffered(ceil_div(line.length(), kPanel) * panels, start, compute);
  }
};

}  // namespace

void run(const SampledProduct& op, const Stream& stream) {
  constexpr int kMaxHeadSize = 4096;  // keeps the steps of the longest row below 2^31
  require(op.keys.size <= kMaxHeadSize, "on a GPU the head size must be at most ", kMaxHeadSize,
          ", got ", op.keys.size);
  with_type(op.keys.elements.dtype, [&](auto type) {
    using T = decltype(type);
    launch(SampledProductKernel<T>{op, stream.allow_tf32},
           op.batch * op.layout.heads * op.layout.queries.blocks,
           ProductTiles<T>{op.layout.block_size}.bytes(), stream);
  });
}

}  // namespace blocksparse::cuda
