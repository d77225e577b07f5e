// nn and tn: a thread block takes one line of the layout and 64 columns, and each warp 16 of those.
#include "kernels/cuda/chain.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/line.h"
#include "kernels/cuda/product_tiles.h"

namespace blocksparse::cuda {
namespace {

template <class T, bool kTransposed>
struct SparseProductKernel {
  static constexpr int kThreads = ProductTiles<T>::kThreads, kResident = ProductTiles<T>::kResident;

  SparseProduct op;
  int64_t panels;
  bool allow_tf32;

  BS_DEVICE void operator()(int64_t index) const {
    const Layout& layout = op.layout;
    // A line's panels are neighbours, so that all but one find its packed blocks in the L2 cache.
    const HeadTask task(index / panels, layout.heads, op.output.axis.blocks);
    const int64_t first_column = index % panels * kPanel;
    const Line line(layout, kTransposed, task.head, task.part);
    const ProductTiles<T> tiles{layout.block_size};
    const int size = layout.block_size;

    // float16 values meet bfloat16 weights by default. They are copied as they are, since a
    // conversion on the way would have to wait for them, and converted in registers.
    const bool converts =
        kDTypeOf<T> == DType::kBFloat16 && op.input.elements.dtype == DType::kFloat16;

    const auto start = [&](int step, int stage) {
      const auto input = [&](int row, int column) {
        const Spot spot = line.at(step * kPanel + row);
        return strip_of(op.input, task.sample, task.head, spot.position, first_rows(spot.existing),
                        first_column + column);
      };
      if (converts) {
        fill<kThreads>(Tile<Float16, kPanel>{tiles.gathered(stage).base}, kPanel,
                       source_of(op.input), input);
      } else {
        fill<kThreads>(tiles.gathered(stage), kPanel, source_of(op.input), input);
      }
      // The packed blocks lie side by side, untransposed, with zeros past the summed length.
      fill<kThreads>(tiles.own(stage), size, {op.packed, size, size}, [&](int row, int column) {
        const int within = column & (size - 1);
        const Spot spot = line.at(step * kPanel + column - within + (kTransposed ? row : within));
        return Strip{layout.packed_offset(task.sample, task.head, spot.id) + row * size + within,
                     first_rows(kTransposed ? spot.existing : 8), kTransposed ? 8 : spot.existing};
      });
    };

    Sums<kPanel> sums;
    const auto compute = [&](int step, int stage) {
      const int column = 16 * warp_index();
      BS_NO_UNROLL
      for (int k = 0; k < kPanel; k += 16) {
        if (first_column + column >= op.input.size || step * kPanel + k >= line.length()) break;
        auto input = load_fragment<Side::kLeft, true>(tiles.gathered(stage), column, k);
        if constexpr (kDTypeOf<T> == DType::kBFloat16) {
          for (uint32_t& pair : input.matrices) {
            if (converts) pair = pack<T>(from_float16(pair & 0xffff), from_float16(pair >> 16));
          }
        }
        sums.add(input, size, allow_tf32, [&](int first) {
          return load_fragment<Side::kRight, kTransposed>(
              tiles.own(stage), [&](int outer, int depth) {
                const int own = (first + outer) & (size - 1), along = k + depth;
                const int within = along & (size - 1);
                return kTransposed ? Corner{within, along - within + own} : Corner{own, along};
              });
        });
      }
    };
    double_buffered(ceil_div(line.length(), kPanel), start, compute);

    tiles.write(
        sums, op.output.elements, [](int, int, float sum) { return sum; },
        [&](int row, int column) {
          return strip_of(op.output, task.sample, task.head, task.part * size + row,
                          row < op.output.axis.extent(task.part), first_column + column);
        });
  }
};

// The tensor cores take one type. float16 cannot hold the range of another, so it gives way.
DType common_type(DType a, DType b) {
  return a == b                                         ? a
         : a == DType::kFloat32 || b == DType::kFloat32 ? DType::kFloat32
                                                        : DType::kBFloat16;
}

}  // namespace

void run(const SparseProduct& op, const Stream& stream) {
  const int64_t panels = ceil_div(op.input.size, kPanel);
  const int64_t tasks = op.batch * op.layout.heads * op.output.axis.blocks * panels;
  with_type(common_type(op.packed.dtype, op.input.elements.dtype), [&](auto type) {
    using T = decltype(type);
    const int bytes = ProductTiles<T>{op.layout.block_size}.bytes();
    if (op.transposed) {
      launch(SparseProductKernel<T, true>{op, panels, stream.allow_tf32}, tasks, bytes, stream);
    } else {
      launch(SparseProductKernel<T, false>{op, panels, stream.allow_tf32}, tasks, bytes, stream);
    }
  });
}

}  // namespace blocksparse::cuda
