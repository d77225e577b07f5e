// The forward kernels: a softmax over each chosen block alone, then a merge of each row's blocks.
#include "kernels/cuda/attention/online_softmax.h"
#include "kernels/cuda/attention/per_query/gathering.h"
#include "kernels/cuda/attention/per_query/route.h"
#include "kernels/cuda/attention/per_query/terms.h"
#include "kernels/cuda/attention/per_query/variants.h"

namespace blocksparse::cuda::per_query {
namespace {

// A term's weights are e^(score - base), and add up to `total`. Under a huge base, their lse would
// have no bits left for the total.
struct alignas(8) Mass {
  float base, total;
};

// Each warp takes a slice of every step.
template <class Variant>
struct OutputTermKernel {
  using T = typename Variant::T;
  static constexpr int kStepRows = 64;
  using Work = Gathering<Variant, kStepRows, kStepRows * Variant::kRowBytes>;
  static constexpr int kThreads = Work::kThreads, kResident = Variant::kRowBytes == 128 ? 4
                                                              : sizeof(T) == 2          ? 3
                                                                                        : 2;
  static_assert(kStepRows == Work::kWarps * kSliceRows);

  Attention op;
  Chunk chunk;
  Lists lists;
  Terms<Variant> terms;
  Mass* masses;

  BS_DEVICE void operator()(HeadTask task) const {
    const Assignment assignment(chunk, lists, task);
    if (!assignment.exists) return;
    const Work work(op, chunk, lists, assignment.share);
    if (work.is_empty()) return;
    const auto start = [&](int step) {
      Work::for_each_copied_row(step, [&](int place, Gathered from) {
        work.copy_query(Work::stage(step), place, op.q, from);
      });
    };
    const uint64_t open_keys = work.begin(start);
    const ScoreRule rule = work.sequence.score_rule();
    work.run(start, [&](int step) {
      if (warp_index() < work.slices(step)) attend(work, step, rule, open_keys);
    });
  }

  BS_DEVICE void attend(const Work& work, int step, const ScoreRule& rule,
                        uint64_t open_keys) const {
    const int first_row = kSliceRows * warp_index();
    const LeftRows<Variant, sizeof(T) == 2> q(Work::stage(step).from(first_row));
    Gathered rows[2];
    uint64_t visible[2];  // from this lane's first key on
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      rows[half] = Work::gathered(step, first_row + 8 * half + quad_index());
      const int end =
          rows[half].exists() ? end_of_keys(work.sequence, chunk.query_of(rows[half].row)) : 0;
      visible[half] = (open_keys & first_bits(end - work.first_key)) >> 2 * index_in_quad();
    }
    OnlineSoftmax softmax(1);
    Sums<Variant::kSize> out;
    BS_NO_UNROLL
    for (int key = 0; key < work.block_size(); key += kSlabKeys) {
      Scores x = q.dots(Work::keys().from(key));
      if (rule.is_plain()) {
        x.scale_rows({{rule.plain_factor(), rule.plain_factor()}});
      } else {
        x.map([&](float dot, int) { return score_of<T>(rule, dot).in_bits; });
      }
      x.for_each_cell([&](Cell cell) {
        if (!(visible[cell.half] >> key & 1 << (kUnitRows * cell.unit + cell.odd)))
          x[cell] = -kInfinity;
      });
      softmax.weigh(x, out);
      add_weighted_keys<T>(out, x, Work::values().from(key), work.block_size());
    }
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Mass mass{softmax.lse(half, 1), softmax.total(half)};
      if (!rows[half].exists()) continue;
      terms.store(rows[half].term, 0, out, half);
      if (index_in_quad() == 0) store_global(masses + rows[half].term, mass);
    }
  }
};

// Writes every row of the chunk, padding too.
template <class Variant>
struct OutputKernel {
  static constexpr int kThreads = Terms<Variant>::kThreads, kResident = 4;

  Attention op;
  Chunk chunk;
  Lists lists;
  Terms<Variant> terms;
  const Mass* masses;

  BS_DEVICE void operator()(HeadTask task) const {
    const uint32_t row = terms.own_row(task);
    const TermsOfRow own(chunk, lists, task.head, row);
    float top = -kInfinity, total = 0;
    for (uint32_t n = thread_index() % terms.kLanes; n < own.count; n += terms.kLanes)
      top = fmaxf(top, load_global<Mass>(masses + own.at(n)).base);
    top = max_of_lanes(terms.kLanes, top);
    Eight out = terms.sum(own, [&](uint32_t term) {
      const Mass mass = load_global<Mass>(masses + term);
      const float factor = fast_exp2((mass.base - top) * kLog2E);
      total += factor * mass.total;
      return factor;
    });

    const int column = terms.own_column(), query = chunk.query_of(row);
    if (row >= chunk.rows() || column >= terms.size) return;
    const Sequence sequence = chunk.sequence(op, task.head).sharer(chunk.head_step_of(row));
    if (!sequence.fits) total = float_of_bits(kNanBits);
    out.scale(1 / total);
    if (total == 0) out = {};
    WideAccess<typename Variant::T>::store(sequence.query_rows(op.out).at(query), column, out);
    if (column == 0) store_global(op.lse + sequence.lse_index(query), top + logf(total));
  }
};

template <class Variant>
void run_chunks(const Attention& op, const Stream& stream) {
  using TermKernel = OutputTermKernel<Variant>;
  Appetite appetite = Listing::appetite(op);
  appetite.per_query +=
      op.heads_per_key_head * op.selection.count * (Variant::kSize * sizeof(float) + sizeof(Mass));
  const Chunk first = first_chunk(op, appetite);
  const Listing listing(op, first, stream);
  const Terms<Variant> terms{stream.workspace<float>(first.all_terms() * Variant::kSize),
                             static_cast<int>(op.out.size)};
  Mass* masses = stream.workspace<Mass>(first.all_terms());
  for_each_chunk(op, first, [&](const Chunk& chunk) {
    const Lists lists = listing.make(chunk);
    launch(TermKernel{op, chunk, lists, terms, masses}, grid_of_shares(op, chunk),
           TermKernel::Work::kBytes, stream);
    launch(OutputKernel<Variant>{op, chunk, lists, terms, masses}, terms.grid(chunk), 0, stream);
  });
}

}  // namespace

void run(const Attention& op, const Stream& stream) {
  with_variant(op, stream, [&](auto variant) { run_chunks<decltype(variant)>(op, stream); });
}

}  // namespace blocksparse::cuda::per_query
