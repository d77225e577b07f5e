// A fused kernel's walk along what its group sees, which all three kernels share.
#pragma once

#include "kernels/cuda/attention/walk/tiles.h"

namespace blocksparse::cuda {

template <class Tiles>
class Walk {
 public:
  static constexpr int kUnits = Tiles::kGatheredUnits;
  static constexpr Owner kOwner = Tiles::kOwner;

  // The tensors whose rows are gathered, and for the keys' kernel the statistics of the queries.
  struct Sources {
    Rows first, second;
    bool are_copyable;
    const QueryStatistics* statistics = nullptr;
  };

  // Starts the copies for the first step. The walk covers one of `splits` parts of the group.
  BS_DEVICE Walk(const Sequence& sequence, const Group& group, const LaneSeats& own,
                 Sources sources, int split = 0, int splits = 1)
      : sequence_(sequence),
        group_(group),
        own_(own),
        gather_(sequence, group.table, group.index, split, splits),
        first_(sources.first, sources.are_copyable),
        second_(sources.second, sources.are_copyable),
        statistics_(sources.statistics) {
    if (has_segments()) segments().publish_ranges();
    pipeline().begin([&](int n) { return describe(sequence, n); },
                     [&](int step, int stage) { start(step, stage); });
  }

  // Calls compute(slice, view, dots) for each slice of a step in which this warp sees anything, or
  // with `wgmma` any warp. It ends by accumulating into the `results`.
  template <class Products, class Compute, class... Results>
  BS_DEVICE void run(const Products& products, Compute compute, Results&... results) const {
    const auto describe_unit = [&](int n) { return describe(anew(sequence_), n); };
    const auto start_copies = [&](int step, int stage) { start(step, stage); };
    if constexpr (Tiles::kOnHopper) {
      // The same steps, but with the copies and the tables' reads in the shadow of the products.
      BS_NO_UNROLL
      for (int step = 0; step < steps(); ++step) {
        const Slice slice{step & 1};
        const Unit unit = unit_of_quad(step);
        wait_for_copies();
        products.publish_copies();
        sync_threads();
        if (any_lane(unit.flags != 0)) {
          typename Products::Dots dots;
          products.start_dots(dots, slice);
          pipeline().copy_ahead(step, steps(), start_copies);
          sync_warp();
          const View<kUnits> view = look(step, unit);
          products.finish(dots);
          compute(slice, view, dots);
        } else {
          pipeline().copy_ahead(step, steps(), start_copies);
        }
        pipeline().describe_ahead(step, steps(), describe_unit);
        sync_warp();
        products.finish(results...);
      }
      pipeline().end();
    } else {
      pipeline().run(steps(), describe_unit, start_copies, [&](int step, int stage) {
        const View<kUnits> view = look(step, unit_of_quad(step));
        BS_NO_UNROLL
        for (int first = 0; first < kUnits; first += Tiles::kUnits) {
          const View<Tiles::kUnits> part = view.template part<Tiles::kUnits>(first);
          if (!part.live) continue;
          const Slice slice{stage, first * kUnitRows};
          typename Products::Dots dots;
          products.add_dots(dots, slice, part);
          compute(slice, part, dots);
        }
      });
    }
  }

 private:
  // In SpanOrder a thread takes the same row of several units, whose places differ by a constant.
  static constexpr int kUnitsAtOnce = Tiles::kOnHopper && Tiles::kPlain ? 2 : kUnits;
  using Copier = UnitCopier<typename Tiles::T, Tiles::kRowBytes / sizeof(typename Tiles::T),
                            kUnitsAtOnce, Tiles::kThreads, typename Tiles::Order>;

  static BS_DEVICE Pipeline<kUnits> pipeline() { return Pipeline<kUnits>(Tiles::kRingOffset); }
  BS_DEVICE int steps() const { return pipeline().steps_for(gather_.units()); }
  BS_DEVICE bool has_segments() const { return !Tiles::kPlain && sequence_.has_segments(); }
  BS_DEVICE Segments<kOwner, Tiles::kWarps> segments() const {
    return {sequence_, own_, shared_address(Tiles::kRangesOffset)};
  }

  BS_DEVICE Unit describe(const Sequence& sequence, int n) const {
    const Unit unit = gather_.unit(sequence, n);
    return has_segments() ? segments().flagged(unit) : unit;
  }

  BS_DEVICE void start(int step, int stage) const {
    constexpr int kRounds = kUnits / kUnitsAtOnce;
    Unit units[kRounds];  // all first, since a load would wait for the copies before it
    BS_UNROLL
    for (int n = 0; n < kRounds; ++n)
      units[n] = pipeline().unit(step, n * kUnitsAtOnce + Copier::own_unit());
    BS_UNROLL
    for (int n = 0; n < kRounds; ++n) start_rows(units[n], {stage, n * kUnitsAtOnce * kUnitRows});
    if constexpr (kOwner == Owner::kKeys) {
      const uint32_t row = thread_index();
      if (row >= Tiles::kGathered) return;
      const Unit unit = pipeline().unit(step, row / kUnitRows);
      copy_async<sizeof(QueryStatistics)>(
          Tiles::statistics({stage}, row),
          advance(statistics_, unit.row + row % kUnitRows, sizeof(QueryStatistics)),
          unit.flags & 1 << row % kUnitRows);
    }
  }

  BS_DEVICE void start_rows(const Unit& unit, Slice slice) const {
    Copier first = first_, second = second_;
    int first_row = unit.row;
    if (sequence_.is_paged) {
      if (unit.row == kBadPage) {  // an error would need a wait for the device
        for (int which = 0; which < 2; ++which)
          Copier::fill_with_nan(Tiles::gathered(slice, which));
        return;
      }
      const Attention& op = sequence_.op();
      first.skip(unit.row * op.k.sample_bytes);
      second.skip(unit.row * op.v.sample_bytes);
      first_row = unit.position % opaque(op.pages.size);
    }
    first.start_with(second, Tiles::gathered(slice, 0), Tiles::gathered(slice, 1), first_row,
                     unit.existing());
  }

  static BS_DEVICE Unit unit_of_quad(int step) {
    return pipeline().unit(step, quad_index() % kUnits);
  }

  BS_DEVICE View<kUnits> look(int step, Unit unit) const {
    const uint32_t of_warp = Tiles::kPlain ? 0 : 1u << warp_index();
    const uint32_t live_flags = own_.members << kLiveFlags, mixed_flag = of_warp << kMixedFlags;
    const uint32_t telling_flags =
        opaque(live_flags) * (1 + (1 << (kPartialFlags - kLiveFlags))) | mixed_flag;
    const bool is_live = quad_index() < kUnits && (unit.flags & live_flags) &&
                         !(unit.flags & of_warp << kApartFlags);
    const uint32_t live = ballot(is_live);
    if (!any_lane(is_live && (unit.flags & telling_flags) != live_flags))
      return {live, live, live == View<kUnits>::kAllCells, unit.position};

    if (!is_live) unit.flags = 0;
    const ElementMasks<kOwner, Tiles::kMayDecode> masks{sequence_.op().masks, group_.table, own_};
    uint32_t visible = masks.template visible_cells<kUnits>(unit);
    if (has_segments() && any_lane(unit.flags & mixed_flag))
      visible &= segments().equal_cells(kUnits, [&](int n) { return pipeline().unit(step, n); });
    return {any_lane(visible != 0) ? live : 0, visible, false, unit.position};
  }

  const Sequence& sequence_;
  const Group& group_;
  const LaneSeats& own_;
  Gather<kOwner> gather_;
  Copier first_, second_;
  const QueryStatistics* statistics_;
};

}  // namespace blocksparse::cuda
