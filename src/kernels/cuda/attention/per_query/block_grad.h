// The five products of the backward kernel, for one block of keys and a share of its rows.
#pragma once

#include "kernels/cuda/attention/per_query/gathering.h"
#include "kernels/cuda/attention/per_query/key_sums.h"
#include "kernels/cuda/attention/per_query/terms.h"
#include "kernels/cuda/primitives/four.h"

namespace blocksparse::cuda::per_query {

// What is gathered with each row. All 0 is a row that sees nothing.
struct alignas(16) RowNote {
  QueryStatistics statistics;
  float correction;  // of the weights; 1 unless the lse is coarse
  int end_of_keys;
};

// A step has two halves. In the first, each warp has a slab of keys, whose gradients it keeps in
// registers; where a block has fewer slabs than there are warps, those of one slab share out the
// slices. The scores' gradients then pass through shared memory. In the second half each warp has
// a slice, and finds its terms of dq.
template <class Variant>
struct BlockGradKernel {
  using T = typename Variant::T;
  static constexpr int kSize = Variant::kSize, kTileBytes = 8192;
  static constexpr int kStepRows = kTileBytes / Variant::kRowBytes;
  using Work = Gathering<Variant, kStepRows, 2 * kTileBytes>;
  using Operand = typename Work::Operand;
  using Passage = Tile<kMostBlockSize * sizeof(float)>;  // a row for each gathered one
  static constexpr int kNotesOffset = Work::kBytes + kStepRows * kMostBlockSize * sizeof(float);
  static constexpr int kBytes = kNotesOffset + 2 * kStepRows * sizeof(RowNote);
  static constexpr bool kIsNarrow = Variant::kRowBytes == 128;
  static constexpr int kThreads = Work::kThreads, kResident = kIsNarrow ? 3 : 1;
  static_assert(kBytes <= kMaxSharedBytes);
  static constexpr float kLift = kWeightLift<T>;

  AttentionGrad grad;
  Chunk chunk;
  Lists lists;
  const RowNote* notes;
  Terms<Variant> terms;
  KeySums key_sums;
  // If not null, the kernel only finds the sum of each term's weights, and only if some lse is
  // coarse. It is the same code that does so, since such weights hang on the last bit of a score.
  float* weight_sums;

  static BS_DEVICE Operand queries(int step) { return Work::stage(step); }
  static BS_DEVICE Operand d_outs(int step) { return Work::stage(step).from(kStepRows); }
  static BS_DEVICE Passage passage() { return {shared_address(Work::kBytes)}; }
  static BS_DEVICE int note_address(int step, int row) {
    return shared_address(kNotesOffset + (step % 2 * kStepRows + row) * sizeof(RowNote));
  }

  BS_DEVICE void operator()(HeadTask task) const {
    if (weight_sums && load_global<uint32_t>(&lists.counters->coarse_rows) == 0) return;
    const Attention& op = grad.forward;
    const Assignment assignment(chunk, lists, task);
    if (!assignment.exists) return;
    const Work work(op, chunk, lists, assignment.share);
    const bool adds = !assignment.is_later && chunk.first_query > 0;
    if (work.is_empty() && adds) return;

    const auto start = [&](int step) {
      Work::for_each_copied_row(step, [&](int place, Gathered from) {
        work.copy_query(queries(step), place, op.q, from);
        work.copy_query(d_outs(step), place, grad.d_out, from);
      });
      const int place = opaque(thread_index());
      if (place >= kStepRows) return;
      const Gathered from = Work::gathered(step, place);
      copy_async<sizeof(RowNote)>(note_address(step, place),
                                  notes + (work.head * chunk.rows() + from.row), from.exists());
    };
    const uint64_t open_keys = work.begin(start);
    const int slabs = work.slabs(), first_key = warp_index() % slabs * kSlabKeys;
    const int first_slice = warp_index() / slabs, slice_step = Work::kWarps / slabs;
    int positions[2];  // of this lane's keys; past every end for one that is not open
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int key = first_key + 8 * half + quad_index();
      positions[half] = open_keys >> key & 1 ? work.first_key + key : INT32_MAX;
    }
    const LeftRows<Variant, kIsNarrow> k(Work::keys().from(first_key));
    const LeftRows<Variant, kIsNarrow> v(Work::values().from(first_key));
    const ScoreRule rule = work.sequence.score_rule();
    Sums<kSize> dk, dv;

    work.run(start, [&](int step) {
      const int slices = work.slices(step);
      BS_NO_UNROLL
      for (int slice = first_slice; slice < slices; slice += slice_step) {
        const int first_row = slice * kSliceRows;
        const Operand q = queries(step).from(first_row), d_out = d_outs(step).from(first_row);
        Scores x = k.dots(q), dx = v.dots(d_out);
        to_gradients(x, dx, rule, positions, note_address(step, first_row));
        if (weight_sums) dx = x;
        pass_on(dx, first_row, first_key);
        x.scale_rows({{kLift, kLift}});
        add_weighted_rows<T>(dv, x, d_out, AllUnits{}, kSize);
        add_weighted_rows<T>(dk, dx, q, AllUnits{}, kSize);
      }
      sync_threads();
      const int slice = opaque(warp_index()) % (kStepRows / kSliceRows);
      if (slice >= slices) return;
      if (weight_sums) return store_weight_sums(step, slice * kSliceRows, slabs);
      store_terms(step, slice * kSliceRows);
    });
    if (weight_sums) return;
    dv.scale_rows({{1 / kLift, 1 / kLift}});
    float* sums = key_sums.of(assignment.is_later, assignment.number);
    store_key_sums(dk, sums + key_sums.index(0, 0, 0), slabs, adds);
    store_key_sums(dv, sums + key_sums.index(0, 1, 0), slabs, adds);
  }

  // From keys by rows: turns the dot products `x` into weights, and the weights' gradients `dx`
  // into those of the scaled dot products. Both are 0 where hidden.
  static BS_DEVICE void to_gradients(Scores& x, Scores& dx, const ScoreRule& rule,
                                     const int (&positions)[2], int first_note) {
    const auto convert = [&](auto score_from) {
      BS_UNROLL
      for (int n = 0; n < 4; ++n) {
        const Cell upper{n / 2, 0, n % 2};
        const int row = kUnitRows * upper.unit + upper.column_in_unit();
        const RowNote note = load_shared<RowNote>(first_note + row * sizeof(RowNote));
        BS_UNROLL
        for (int half = 0; half < 2; ++half) {
          const Cell cell{upper.unit, half, upper.odd};
          const Score<float> score = score_from(x[cell]);
          const float exponent = QueryStatistics::exponent(score.in_bits, note.statistics.lse_bits);
          const float weight = fast_exp2(exponent) * note.correction;
          const bool is_visible = positions[half] < note.end_of_keys;
          x[cell] = is_visible ? weight : 0;
          dx[cell] = is_visible ? (dx[cell] - note.statistics.mean) * score.slope * weight : 0;
        }
      }
    };
    if (rule.is_plain())
      return convert([&](float dot) { return Score<float>{dot * rule.plain_factor(), 1}; });
    convert([&](float dot) { return score_of<T>(rule, dot); });
  }

  // These two transpose: from keys by rows, to rows by keys.
  static BS_DEVICE void pass_on(const Scores& x, int first_row, int first_key) {
    constexpr int kFloat = sizeof(float);
    const auto place =
        passage().from(first_row).place(2 * index_in_quad(), (first_key + quad_index()) * kFloat);
    x.for_each_cell([&](Cell cell) {
      store_shared(place.moved(kUnitRows * cell.unit + cell.odd, 8 * cell.half * kFloat), x[cell]);
    });
  }
  static BS_DEVICE Scores passed(int first_row, int first_key) {
    constexpr int kFloat = sizeof(float);
    const auto place =
        passage().from(first_row).place(quad_index(), (first_key + 2 * index_in_quad()) * kFloat);
    Scores x;
    BS_UNROLL
    for (int n = 0; n < 4; ++n) {
      const int unit = n / 2, half = n % 2;
      const float2 pair = load_shared<float2>(place.moved(8 * half, kUnitRows * unit * kFloat));
      x[Cell{unit, half, 0}] = pair.x;
      x[Cell{unit, half, 1}] = pair.y;
    }
    return x;
  }

  // Where a step has only two slices, two warps share the columns of each.
  BS_DEVICE void store_terms(int step, int first_row) const {
    constexpr int kSlices = kStepRows / kSliceRows, kColumns = kSize * kSlices / Work::kWarps;
    const int first_column = warp_index() / kSlices * kColumns;
    const int block_size = grad.forward.keys.block_size;
    Sums<kColumns> dq;
    BS_NO_UNROLL
    for (int key = 0; key < block_size; key += kSlabKeys) {
      add_weighted_keys<T>(dq, passed(first_row, key),
                           Work::keys().from(key, first_column * sizeof(T)), block_size);
    }
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Gathered row = Work::gathered(step, first_row + 8 * half + quad_index());
      if (row.exists()) terms.store(row.term, first_column, dq, half);
    }
  }

  BS_DEVICE void store_weight_sums(int step, int first_row, int slabs) const {
    if (warp_index() >= kStepRows / kSliceRows) return;
    PerRow sums = {};
    BS_NO_UNROLL
    for (int slab = 0; slab < slabs; ++slab) sums += passed(first_row, slab * kSlabKeys).row_sums();
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Gathered row = Work::gathered(step, first_row + 8 * half + quad_index());
      const float sum = sum_of_lanes(4, sums[half]);
      if (row.exists() && index_in_quad() == 0) store_global(weight_sums + row.term, sum);
    }
  }

  // Adds up the warps that had the same slab. It takes over the stages' memory.
  BS_DEVICE void store_key_sums(const Sums<kSize>& own, float* to, int slabs, bool adds) const {
    constexpr int kFloat = sizeof(float), kChunks = kSize * kFloat / kChunkBytes;
    const Tile<kSize * kFloat> staged{shared_address(0)};
    const auto place =
        staged.from(kSlabKeys * warp_index()).place(quad_index(), 2 * index_in_quad() * kFloat);
    BS_UNROLL
    for (int n = 0; n < 2 * own.kUnits; ++n) {
      const int unit = n / 2, half = n % 2;
      store_shared(place.moved(8 * half, kUnitRows * unit * kFloat),
                   float2{own[Cell{unit, half, 0}], own[Cell{unit, half, 1}]});
    }
    sync_threads();
    const int byte = thread_index() % kChunks * kChunkBytes;
    for (int key = thread_index() / kChunks; key < key_sums.block_size; key += kThreads / kChunks) {
      float* target = to + key_sums.index(key, 0, byte / kFloat);
      Four total = adds ? load_global<Four>(target) : Four{};
      for (int row = key; row < Work::kWarps * kSlabKeys; row += slabs * kSlabKeys) {
        const Four x = load_shared<Four>(staged.address(row, byte));
        BS_UNROLL
        for (int i = 0; i < 4; ++i) total.at[i] += x.at[i];
      }
      store_global(target, total);
    }
    sync_threads();
  }
};

}  // namespace blocksparse::cuda::per_query
