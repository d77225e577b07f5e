// Chooses blocks: after the means of the keys, it scores and ranks as many rows at a time as a
// bounded workspace holds.
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/selection/top_blocks/documents.h"
#include "kernels/cuda/selection/top_blocks/ranking.h"

namespace blocksparse::cuda {

void run(const TopBlocks& top, const Stream& stream) {
  const Attention& op = top.op;
  require(op.k.size <= 256, "on a GPU the head size must be at most 256, got ", op.k.size);
  const top_blocks::KeyMeans means = top_blocks::average_keys(top, stream);

  constexpr int64_t kScoresPerMultiprocessor = 1 << 18, kLeastRows = 16;
  const int64_t rows = op.selection.rows;
  const int64_t per_row = std::max<int64_t>(op.batch * op.selection.heads * means.blocks, 1);
  const int64_t fitting = kScoresPerMultiprocessor * multiprocessors() / per_row;
  const int64_t at_once = std::min(rows, std::max(kLeastRows, fitting / kLeastRows * kLeastRows));
  top_blocks::Scores scores{stream.workspace<float>(at_once * per_row), 0, 0, means.blocks};
  for (; scores.first_row < rows; scores.first_row += at_once) {
    scores.rows = std::min(at_once, rows - scores.first_row);
    top_blocks::find_scores(top, means, scores, stream);
    if (top.has_documents) top_blocks::rank_in_documents(top, means, scores, stream);
    top_blocks::choose_blocks(top, means, scores, stream);
  }
}

}  // namespace blocksparse::cuda
