#include "kernels/cuda/selection/top_blocks/documents.h"

#include "kernels/cuda/launch.h"
#include "kernels/cuda/primitives/lanes.h"
#include "kernels/cuda/selection/top_blocks/means.h"

namespace blocksparse::cuda::top_blocks {
namespace {

BS_DEVICE int lowest_bit(uint32_t bits) { return count_bits(~bits & (bits - 1)); }

// A warp takes a row, and a lane one block at a time.
struct DocumentKernel {
  static constexpr int kThreads = 128, kResident = 4, kRows = kThreads / 32;

  TopBlocks top;
  KeyMeans means;
  Scores scores;

  // All lanes take part, each with 8 columns.
  static BS_DEVICE float score_part(const Sequence& sequence, Extent query, int block,
                                    uint64_t keys) {
    const int column = 8 * lane_index();
    float sum = 0;
    if (column < sequence.op().k.size)
      sum =
          mean_of_queries(sequence, query, column).dot(mean_of_keys(sequence, block, keys, column));
    return sum_of_lanes(32, sum);
  }

  BS_DEVICE Share share_of(const Document& document, int64_t sample, int bin, int block) const {
    const int64_t at = sample * means.blocks + bin;
    if (!load_global<uint8_t>(means.has_keys + at)) return Share::kNone;
    return document.share(block, means.segments ? load_global<SegmentRange>(means.segments + at)
                                                : SegmentRange{0, 0});
  }

  BS_DEVICE void operator()(HeadTask task) const {
    const Attention& op = top.op;
    const int row = scores.first_row + task.part * kRows + warp_index();
    if (row >= scores.end_row()) return;
    const int64_t index = sequence_of_query(op, task.sample, row);
    if (index == op.sequences) return;
    const Sequence sequence(op, index, task.head * op.selection.sharers, false);
    const int first_bin = top.first_bin(sequence);
    Candidates candidates(sequence, row, first_bin);
    if (!sequence.fits || candidates.first == candidates.end) return;

    const Document document(sequence, row);
    float* own = scores.of(op.selection, task, row);
    bool has_started = false;
    for (int first = first_bin; first < candidates.end; first += 32) {
      const int bin = first + lane_index();
      const Share share = bin < candidates.end
                              ? share_of(document, task.sample, bin, bin - first_bin)
                              : Share::kNone;
      const uint32_t seen = ballot(share != Share::kNone);
      if (seen != 0 && !has_started) candidates.start_at(first + lowest_bit(seen));
      has_started |= seen != 0;

      float score = share == Share::kAll ? load_global<float>(own + bin) : 0;
      for (uint32_t parts = ballot(share == Share::kPart && !candidates.comes_first(bin));
           parts != 0; parts &= parts - 1) {
        const int lane = lowest_bit(parts), block = first + lane - first_bin;
        const float of_part = score_part(sequence, candidates.queries, block, document.keys(block));
        if (lane == lane_index()) score = of_part;
      }
      if (bin < candidates.end)
        store_global<uint32_t>(own + bin,
                               share == Share::kNone ? 0 : candidates.merit(bin, score) >> 32);
    }
  }
};

}  // namespace

void rank_in_documents(const TopBlocks& top, const KeyMeans& means, const Scores& scores,
                       const Stream& stream) {
  launch(DocumentKernel{top, means, scores},
         {top.op.batch, top.op.selection.heads, ceil_div(scores.rows, DocumentKernel::kRows)}, 0,
         stream);
}

}  // namespace blocksparse::cuda::top_blocks
