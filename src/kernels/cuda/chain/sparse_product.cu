// nn and tn: a thread block takes one line of the layout and 64 columns, and each warp 16 of those.
#include "kernels/cuda/chain/chain.h"
#include "kernels/cuda/chain/line.h"
#include "kernels/cuda/chain/tiles.h"
#include "kernels/cuda/launch.h"

namespace blocksparse::cuda {
namespace {

// In the plain kernels, float16 values meet bfloat16 weights. They are copied as they are, since a
// conversion on the way would have to wait for them, and converted in registers.
template <class Input, int kBlock, bool kTransposed>
struct SparseProductKernel {
  using T = std::conditional_t<kBlock != 0, BFloat16, Input>;
  using Tiles = ProductTiles<T, kBlock, kTransposed ? Product::kTN : Product::kNN>;
  using Access = std::conditional_t<Tiles::kPlain, WideAccess<Input>, AnyAccess>;
  using Copier = typename Tiles::Copier;
  static constexpr int kThreads = Tiles::kThreads, kResident = Tiles::kResident;

  SparseProduct op;
  Dense packed_rows;
  Tiles tiles;
  Divisor panels;
  bool is_input_copyable, is_packed_copyable;

  BS_DEVICE Rows panel_in(const Dense& dense, HeadTask task) const {
    Rows rows = dense.rows(task.sample, task.head);
    rows.first = Access::typed(rows.first);
    const int64_t first = uint64_t{panels.remainder(task.part)} * kPanel, left = rows.size - first;
    return {rows.first + first, rows.stride_bytes, left < kPanel ? left : kPanel};
  }

  // For nn, a step's packed blocks lie side by side, with zeros past the keys' length.
  BS_DEVICE void start_side_by_side(Elements packed, int step, int stage) const {
    constexpr int kRowsAtOnce = kThreads / 8, kChunk = kChunkElements<T>;
    const int size = tiles.block_size(), first_row = thread_index() / 8;
    BS_UNROLL
    for (int span = 0; span < Tiles::kRowBytes; span += kSpanBytes) {
      const uint32_t byte = span + thread_index() % 8 * kChunkBytes, column = byte / sizeof(T);
      const Unit unit = tiles.pipeline().unit(step, column / 8);
      const int count = count_bits(unit.existing() >> column % 8 & ((1 << kChunk) - 1));
      const Elements first = packed_at(packed + (first_row * size + column % 8), size, unit);
      const int address = tiles.second(stage).address(first_row, byte);
      if (Tiles::kPlain || is_packed_copyable) {
        const T* from = static_cast<const T*>(first.data);
        BS_UNROLL
        for (int rows = 0; rows < kPanel; rows += kRowsAtOnce) {
          if (rows >= size || (size == 8 && first_row >= 8)) break;
          copy_part_async(address + rows * Tiles::kRowBytes, from + rows * size, count * sizeof(T));
        }
      } else {
        BS_NO_UNROLL
        for (int rows = 0; first_row + rows < size; rows += kRowsAtOnce)
          convert_chunk<T>(address + rows * Tiles::kRowBytes, first + rows * size, count);
      }
    }
  }

  BS_DEVICE Left<T> input_operand(int stage, int k) const {
    auto left = load_left<T, Depth::kDownColumns>(tiles.gathered(stage), 16 * warp_index(), k);
    if constexpr (!std::is_same_v<Input, T>) {
      for (uint32_t& pair : left.words)
        pair = pack<T>(from_float16(pair & 0xffff), from_float16(pair >> 16));
    }
    return left;
  }

  BS_DEVICE void operator()(HeadTask task) const {
    const Layout& layout = op.layout;
    // A line's panels are neighbours, so that all but one find its packed blocks in the L2 cache.
    const int index = panels.quotient(task.part), size = tiles.block_size();
    const Line line(layout, size, kTransposed, task.head, index);
    const auto pipeline = tiles.pipeline();
    const Rows input = panel_in(op.input, task);
    Rows packed = packed_rows.rows(task.sample, task.head);
    if (Tiles::kPlain) packed = {known_as<T>(packed.first), kBlock * sizeof(T), kBlock};
    const Copier input_copier(input, Tiles::kPlain || is_input_copyable);
    const Copier packed_copier(packed, Tiles::kPlain || is_packed_copyable);

    const auto describe = [&](int n) { return line.unit(n); };
    const auto start = [&](int step, int stage) {
      const Unit unit = pipeline.unit(step, Copier::own_unit());
      input_copier.start(tiles.gathered(stage), unit.row, unit.existing());
      if constexpr (kTransposed) {
        const int row = unit.entry * size + (unit.position & (size - 1));
        packed_copier.start(tiles.second(stage), row, unit.existing());
      } else {
        start_side_by_side(packed.first, step, stage);
      }
    };

    Sums<kPanel> sums;
    const auto compute = [&](int step, int stage) {
      constexpr Depth kWay = kTransposed ? Depth::kDownColumns : Depth::kAlongRows;
      if (16 * warp_index() >= static_cast<int>(input.size)) return;
      add_product<T, kPanel>(
          sums, line.units() * kUnitRows - step * kPanel, tiles.own_units(),
          [&](int k) { return input_operand(stage, k); },
          [&](int own, int k) { return load_rights<T, kWay>(tiles.second(stage), own, k); });
    };
    pipeline.begin(describe, start);
    pipeline.run(pipeline.steps_for(line.units()), describe, start, compute);

    const Rows output = panel_in(op.output, task);
    const int column = 8 * Tiles::written_unit(), count = static_cast<int>(output.size) - column;
    tiles.write(sums, [&](int row, const Eight& x) {
      row += index * size;
      if (row < op.output.axis.length && count > 0) Access::store(output.at(row), column, x, count);
    });
  }
};

// The tensor cores take one type. float16 cannot hold the range of another, so it gives way.
DType common_type(DType a, DType b) {
  return a == b                                         ? a
         : a == DType::kFloat32 || b == DType::kFloat32 ? DType::kFloat32
                                                        : DType::kBFloat16;
}

template <class Input, int kBlock>
void launch_product(const SparseProduct& op, const Stream& stream) {
  const int64_t panels = ceil_div(op.input.size, kPanel);
  const Dense packed = as_rows(op.layout, op.packed);
  const auto launch_way = [&](auto is_transposed) {
    const SparseProductKernel<Input, kBlock, decltype(is_transposed)::value> kernel{
        op,
        packed,
        {op.layout.block_size},
        Divisor(panels),
        is_copyable<Input>(op.input),
        is_copyable<Input>(packed)};
    launch(kernel, {op.batch, op.layout.heads, op.output.axis.blocks * panels},
           kernel.tiles.bytes(), stream);
  };
  op.transposed ? launch_way(std::true_type{}) : launch_way(std::false_type{});
}

// False if the call is not plain, with values of this type.
template <class Input>
bool launch_if_plain(const SparseProduct& op, const Stream& stream) {
  if (!is_copyable<BFloat16>(as_rows(op.layout, op.packed)) || !is_copyable<Input>(op.input) ||
      !is_copyable<Input>(op.output)) {
    return false;
  }
  with_block_size(op.layout.block_size,
                  [&](auto block) { launch_product<Input, decltype(block)::value>(op, stream); });
  return true;
}

}  // namespace

void run(const SparseProduct& op, const Stream& stream) {
  if (launch_if_plain<BFloat16>(op, stream) || launch_if_plain<Float16>(op, stream)) return;
  with_product_type(common_type(op.packed.dtype, op.input.elements.dtype), stream,
                    [&](auto type) { launch_product<decltype(type), 0>(op, stream); });
}

}  // namespace blocksparse::cuda
