// nt: a thread block takes one row of the layout, and each warp 16 of its gathered keys.
#include "kernels/cuda/chain/chain.h"
#include "kernels/cuda/chain/line.h"
#include "kernels/cuda/chain/tiles.h"
#include "kernels/cuda/launch.h"

namespace blocksparse::cuda {
namespace {

// With kOnePanel, no sums are carried from one step to the next.
template <class T, int kBlock, bool kOnePanel>
struct SampledProductKernel {
  using Tiles = ProductTiles<T, kBlock, Product::kNT>;
  using Access = std::conditional_t<Tiles::kPlain, WideAccess<BFloat16>, AnyAccess>;
  using Copier = typename Tiles::Copier;
  static constexpr int kThreads = Tiles::kThreads, kResident = Tiles::kResident;

  SampledProduct op;
  Dense packed_rows;
  Tiles tiles;
  Divisor panels;  // of a head; each takes a step
  bool are_copyable;

  BS_DEVICE int panel_in(int step) const { return kOnePanel ? 0 : panels.remainder(step); }
  BS_DEVICE int first_unit_in(int step) const {
    return (kOnePanel ? step : panels.quotient(step)) * Tiles::kUnits;
  }

  BS_DEVICE void operator()(HeadTask task) const {
    const Layout& layout = op.layout;
    const auto pipeline = tiles.pipeline();
    const int size = tiles.block_size(), first_query = task.part * size;
    const Line line(layout, size, false, task.head, task.part);
    const int panel_count = kOnePanel ? 1 : panels.value();
    const int query_count = layout.queries.length - first_query;
    const bool copies = Tiles::kPlain || are_copyable;
    const Copier query_copier(op.queries.rows(task.sample, task.head), copies);
    const Copier key_copier(op.keys.rows(task.sample, task.head), copies);
    const Elements packed = Access::typed(packed_rows.rows(task.sample, task.head).first);

    // With one panel, the queries stay in the first stage; with two, a panel in each.
    const int last_query_stage = panel_count > 1;
    const auto describe = [&](uint32_t n) {
      return line.unit(first_unit_in(n / Tiles::kUnits) + n % Tiles::kUnits);
    };
    const auto start = [&](int step, int stage) {
      const int row = kUnitRows * Copier::own_unit();
      const Unit unit = pipeline.unit(step, Copier::own_unit());
      const int column = panel_in(step) * kPanel;
      key_copier.start(tiles.gathered(stage), unit.row, unit.existing(), column);
      if ((panel_count <= 2 && step >= panel_count) || row >= size) return;
      query_copier.start(tiles.second(stage), first_query + row, first_rows(query_count - row),
                         column);
    };

    Sums<kPanel> sums;
    const auto compute = [&](int step, int stage) {
      const int panel = panel_in(step), row = 16 * warp_index();
      if (first_unit_in(step) + row / kUnitRows < line.units()) {
        const auto own = tiles.second(stage & last_query_stage);
        add_product<T, kPanel>(
            sums, Tiles::kPlain ? kPanel : static_cast<int>(op.keys.size) - panel * kPanel,
            tiles.own_units(),
            [&](int k) { return load_left<T, Depth::kAlongRows>(tiles.gathered(stage), row, k); },
            [&](int query, int k) { return load_rights<T, Depth::kAlongRows>(own, query, k); });
      }
      if (panel + 1 < panel_count) return;
      const Unit unit = pipeline.unit(step, Tiles::written_unit());
      const Elements first = packed_at(packed, size, unit);
      tiles.write(sums, [&](int query, Eight x) {
        // Past the lengths lie zeros, which a NaN in the other operand would spoil.
        x.keep(query < query_count ? unit.existing() : 0, 0);
        if (unit.flags & kIsPacked) Access::store(first, query * size, x);
      });
      sums = {};
    };
    pipeline.begin(describe, start);
    pipeline.run(pipeline.steps_for(line.units()) * panel_count, describe, start, compute);
    clear_spare_blocks<kThreads>(layout, task, layout.queries.blocks, packed_rows);
  }
};

}  // namespace

void run(const SampledProduct& op, const Stream& stream) {
  constexpr int kMaxHeadSize = 4096;  // keeps the units of the longest row's steps below 2^31
  require(op.keys.size <= kMaxHeadSize, "on a GPU the head size must be at most ", kMaxHeadSize,
          ", got ", op.keys.size);
  const Grid grid{op.batch, op.layout.heads, op.layout.queries.blocks};
  const Divisor panels(ceil_div(op.keys.size, kPanel));
  const Dense packed = as_rows(op.layout, op.packed);
  with_product_type(op.keys.elements.dtype, stream, [&](auto type) {
    using T = decltype(type);
    const bool copyable = is_copyable<T>(op.queries) && is_copyable<T>(op.keys);
    const auto launch_for = [&](auto block, auto has_one_panel) {
      const SampledProductKernel<T, decltype(block)::value, decltype(has_one_panel)::value> kernel{
          op, packed, {op.layout.block_size}, panels, copyable};
      launch(kernel, grid, kernel.tiles.bytes(), stream);
    };
    if constexpr (sizeof(T) == 2) {
      if (copyable && is_copyable<BFloat16>(packed)) {
        return with_block_size(op.layout.block_size, [&](auto block) {
          panels.value() == 1 ? launch_for(block, std::true_type{})
                              : launch_for(block, std::false_type{});
        });
      }
    }
    launch_for(std::integral_constant<int, 0>{}, std::false_type{});
  });
}

}  // namespace blocksparse::cuda
