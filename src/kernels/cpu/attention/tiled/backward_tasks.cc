#include "kernels/cpu/attention/tiled/backward_tasks.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/cpu/attention/tiled/query_tile.h"
#include "kernels/cpu/runtime/parallel.h"
#include "kernels/cpu/selection/table_sharing.h"

namespace blocksparse::cpu {
namespace {

std::vector<int64_t> sequence_costs(const Attention& op, const TilePlan& plan) {
  std::vector<int64_t> costs(op.sequences, 1);
  for (int64_t index = 0; index < op.sequences; ++index) {
    for (int64_t head = 0; head < op.q.heads; head += heads_per_table(op)) {
      const Sequence sequence(op, index, head);
      for (int64_t tile = 0; tile < plan.tiles(index); ++tile)
        costs[index] += QueryTile(sequence, plan, tile).cost();
    }
  }
  return costs;
}

}  // namespace

std::vector<GradTask> grad_tasks(const Attention& op, const TilePlan& plan, double work,
                                 int threads) {
  const std::vector<int64_t> costs = sequence_costs(op, plan);
  std::vector<int64_t> order(op.sequences);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](auto a, auto b) { return costs[a] > costs[b]; });
  const double total = std::accumulate(costs.begin(), costs.end(), 0.0) * op.k.heads;
  const int64_t key_heads = op.sequences * op.k.heads;
  const bool are_equal = !order.empty() && costs[order.front()] == costs[order.back()];
  const bool are_many = key_heads >= kBackwardTasksPerThread * threads;

  std::vector<GradTask> tasks;
  for (const int64_t sequence : order) {
    const double fraction = costs[sequence] / total;  // for one of its key heads
    int wanted = std::min<double>(threads, std::ceil(fraction * kBackwardTasksPerThread * threads));
    // Equal tasks need only be a multiple of the threads.
    if (are_equal) wanted = are_many ? 1 : threads / std::gcd(key_heads, threads);
    const int shares = clamp(fraction * work / kWorkPerThread, 1, wanted);
    for (int64_t key_head = 0; key_head < op.k.heads; ++key_head) {
      for (int share = 0; share < shares; ++share)
        tasks.push_back({sequence, key_head, share, shares, fraction / shares});
    }
  }
  return tasks;
}

std::vector<int64_t> batches_of(const std::vector<GradTask>& tasks, int threads) {
  // A lone thread keeps none waiting.
  const double most = threads == 1 ? kInfinity : 1. / (kBatchesPerThread * threads);
  std::vector<int64_t> starts;
  double held = 0;
  for (size_t n = 0; n < tasks.size(); ++n) {
    held += tasks[n].fraction;
    if (n > 0 && held <= most) continue;
    starts.push_back(n);
    held = tasks[n].fraction;
  }
  starts.push_back(tasks.size());
  return starts;
}

}  // namespace blocksparse::cpu
