#include "kernels/cpu/attention/bias/plan.h"

#include <algorithm>
#include <utility>

#include "kernels/cpu/runtime/parallel.h"

namespace blocksparse::cpu {
namespace {

// Up to this many terms, a float32 sum is good to 1e-6.
constexpr int64_t kMostSteps = 1024;

}  // namespace

BiasPlan::BiasPlan(const BiasGrad& grad, int64_t size, double work, int threads)
    : grad_(grad), tiles_(grad.forward) {
  const Attention& op = grad.forward;
  // Packed sequences share no column. Under different offsets or ids, the tiles of two samples are
  // not cut at the same rows.
  const bool tiles_vary = op.q_side.offsets.varies || op.sharing.varies_by_sequence;
  const bool sums_samples = grad.d_bias.samples < op.batch;
  const bool sums_tiles = grad.d_bias.rows == 1 || (sums_samples && tiles_vary);
  const auto owner = [&](const Place& place) {
    return std::pair{sums_samples ? 0 : place.sequence, sums_tiles ? 0 : place.tile};
  };
  for (int64_t sequence = 0; sequence < op.sequences; ++sequence) {
    for (int64_t tile = 0; tile < tiles_.tiles(sequence); ++tile)
      places_.push_back({sequence, tile});
  }
  std::stable_sort(places_.begin(), places_.end(),
                   [&](const Place& a, const Place& b) { return owner(a) < owner(b); });
  for (size_t n = 0; n < places_.size(); ++n) {
    if (n == 0 || owner(places_[n]) != owner(places_[n - 1])) starts_.push_back(n);
  }
  starts_.push_back(places_.size());
  if (places_.empty()) return;

  int64_t steps = 0;
  for (int64_t n = 0; n < owners(); ++n) steps = std::max(steps, places(n) * summed_heads());
  const int64_t wanted_tasks =
      threads == 1 ? 1 : clamp(work / kWorkPerThread, 1, kBiasTasksPerThread * threads);
  const int64_t wanted = std::max(ceil_div(wanted_tasks, tasks()), ceil_div(steps, kMostSteps));
  shares_ = std::min({wanted, steps, 1 + std::max<int64_t>(1, kBiasShareFloats / size)});
}

BiasPlan::Task BiasPlan::task(int64_t number) const {
  // Adjacent tasks have the same keys, which a worker then finds in its caches.
  const HeadTask task = HeadTask::numbered(number, grad_.d_bias.heads, owners());
  const int64_t share = task.sample, steps = places(task.part) * summed_heads();
  return {task.part, task.head, static_cast<int>(share), steps * share / shares_,
          steps * (share + 1) / shares_};
}

QueryTile BiasPlan::tile(const Task& task, int64_t step) const {
  const int64_t count = places(task.owner);
  const Place place = places_[starts_[task.owner] + step % count];
  return {Sequence(grad_.forward, place.sequence, task.first_head + step / count), tiles_,
          place.tile};
}

}  // namespace blocksparse::cpu
