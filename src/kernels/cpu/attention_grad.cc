// The fused backward pass: five products for each live block, with the weights recomputed.
//
// A key block that several shares of a key head use is summed afterwards, in their order.
#include <atomic>
#include <optional>
#include <tuple>

#include "kernels/cpu/attention.h"
#include "kernels/cpu/grad_tasks.h"
#include "kernels/cpu/key_gradients.h"
#include "kernels/cpu/padding.h"
#include "kernels/cpu/panel_products.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/sequence_checks.h"

namespace blocksparse::cpu {
namespace {

// The gradients that come from one tile of queries.
class TileGradients {
 public:
  TileGradients(const AttentionGrad& grad, const Microkernels& kernels, Executor& executor)
      : grad_(grad),
        op_(grad.forward),
        kernels_(kernels),
        arithmetic_(kernels.arithmetic_for(op_.q.elements.dtype)),
        products_(arithmetic_, kernels.lanes, executor),
        keys_(key_tiles(op_, op_.k, Form::kAlong, arithmetic_, kernels.lanes, executor)),
        values_(key_tiles(op_, op_.v, Form::kAlong, arithmetic_, kernels.lanes, executor)),
        q_transposed_(op_.q, Form::kTransposed, arithmetic_, kernels.lanes, executor),
        q_(op_.q, Form::kAcross, arithmetic_, kernels.lanes, executor),
        d_out_transposed_(grad.d_out, Form::kTransposed, arithmetic_, kernels.lanes, executor),
        d_out_(grad.d_out, Form::kAcross, arithmetic_, kernels.lanes, executor),
        dq_(grad.dq, Form::kAlong, kernels.floats, kernels.lanes, executor),
        weights_(executor.scratch<float>(kPanelScores)),
        d_scores_(executor.scratch<float>(kPanelScores)) {
    if (arithmetic_.packing > 1) {
      keys_across_.emplace(
          key_tiles(op_, op_.k, Form::kAcross, arithmetic_, kernels.lanes, executor));
    }
  }

  void look_ahead(const QueryTile& tile, const QueryTile& next) {
    products_.look_ahead(
        {next.patch(op_.q), next.patch(op_.out), next.patch(grad_.d_out), tile.patch(grad_.dq)},
        next, keys_, values_);
  }

  void add(const QueryTile& tile, KeyGradients& gradients) {
    float lse_bits[64], means[64], factors[64], dots[64];
    const auto row = [&](int r) { return tile.sequence.lse_index(tile.row(r)); };
    kernels_.row_dots(tile.patch(op_.out), tile.patch(grad_.d_out), dots);
    for (int r = 0; r < 64; ++r) {
      const auto statistics =
          r < tile.run.count ? QueryStatistics::of(op_.lse[row(r)], grad_.d_lse[row(r)], dots[r])
                             : QueryStatistics::blind();
      lse_bits[r] = statistics.lse_bits;
      means[r] = statistics.mean;
    }
    for (QueryOperand* operand : {&q_transposed_, &q_, &d_out_transposed_, &d_out_})
      operand->load(tile);

    float corrections[64];
    const bool is_coarse = find_corrections(tile, lse_bits, means, corrections);

    KeyTiles& keys_across = keys_across_ ? *keys_across_ : keys_;
    RowWalk walk(op_, tile, kernels_.lanes, keys_across.slots());
    bool started = false;
    for (; walk.advance(); started = true) {
      products_.dots(walk, tile, keys_, q_transposed_.tile(), weights_);
      products_.dots(walk, tile, values_, d_out_transposed_.tile(), d_scores_);
      kernels_.weigh_backward(walk.panel(), weights_, d_scores_, lse_bits, means);
      if (is_coarse) {
        for_each_score(walk, [&](int at, int r) {
          weights_[at] *= corrections[r];
          d_scores_[at] *= corrections[r];
        });
      }
      products_.sum_over_keys(walk, tile, d_scores_, keys_across, dq_.tile(), started, nullptr);
      bool had_sums[kPanelKeys / 8];
      products_.sum_over_queries(walk, tile, d_scores_, q_.tile(), op_.k.size, [&](int n) {
        had_sums[n] = gradients.has(walk.key_block(n));
        return std::pair{gradients.open(walk.key_block(n)).keys, had_sums[n]};
      });
      products_.sum_over_queries(walk, tile, weights_, d_out_.tile(), op_.v.size, [&](int n) {
        return std::pair{gradients.sums(walk.key_block(n)).values, had_sums[n]};
      });
    }

    const Tile dq = dq_.tile();
    kernels_.row_dots({{dq.data, DType::kFloat32}, dq.stride, tile.run.count, op_.q.size},
                      tile.patch(op_.q), dots);
    for (int r = 0; r < tile.run.count; ++r) {
      const bool sees = started && !QueryStatistics{lse_bits[r], 0}.is_blind();
      factors[r] = sees ? op_.scale() : 0;
      grad_.d_scale[row(r)] = sees ? dots[r] : 0;
    }
    kernels_.store(dq, tile.patch(grad_.dq), factors);
  }

 private:
  // Calls visit(its place in a panel, its query's in the tile).
  template <class Visit>
  static void for_each_score(const RowWalk& walk, Visit visit) {
    const ScorePanel& panel = walk.panel();
    for (int key = 0; key < panel.count * panel.block_size; ++key) {
      for (int r = 0; r < panel.width; ++r) visit(key * panel.width + r, r);
    }
  }

  // The factors for the weights of queries whose lse is coarse. False if there is no such query.
  bool find_corrections(const QueryTile& tile, const float* lse_bits, const float* means,
                        float* corrections) {
    const auto is_coarse = [](float lse) { return QueryStatistics{lse, 0}.is_coarse(); };
    if (std::none_of(lse_bits, lse_bits + tile.run.count, is_coarse)) return false;
    double sums[64] = {};
    std::fill_n(d_scores_, kPanelScores, 0.f);
    for (RowWalk walk(op_, tile, kernels_.lanes, keys_.slots()); walk.advance();) {
      ScorePanel undropped = walk.panel();
      undropped.dropout = {};
      products_.dots(walk, tile, keys_, q_transposed_.tile(), weights_);
      kernels_.weigh_backward(undropped, weights_, d_scores_, lse_bits, means);
      for_each_score(walk, [&](int at, int r) { sums[r] += weights_[at]; });
    }
    for (int r = 0; r < 64; ++r)
      corrections[r] = is_coarse(lse_bits[r]) ? QueryStatistics::correction(sums[r]) : 1;
    return true;
  }

  const AttentionGrad& grad_;
  const Attention& op_;
  const Microkernels& kernels_;
  const Arithmetic& arithmetic_;
  PanelProducts products_;
  KeyTiles keys_, values_;
  std::optional<KeyTiles> keys_across_;  // where that form differs
  QueryOperand q_transposed_, q_, d_out_transposed_, d_out_, dq_;
  float *weights_, *d_scores_;
};

// What the workers of one call share.
struct Job {
  const AttentionGrad& grad;
  TilePlan plan;
  std::vector<GradTask> tasks;
  std::vector<KeyGradients> kept;  // the sums of the first tasks, whose key heads have shares
  std::atomic<int64_t> next_task{0};
};

class Worker {
 public:
  Worker(Job& job, const Microkernels& kernels, Executor& executor)
      : op_(job.grad.forward),
        job_(job),
        tiles_(job.grad, kernels, executor),
        uses_(most_key_blocks(op_)) {
    if (job.kept.size() < job.tasks.size()) own_.emplace(job.grad, uses_.size(), kernels, executor);
  }

  // Takes the longest task that is left, whichever it is asked for.
  void operator()(int64_t) {
    const int64_t number = job_.next_task.fetch_add(1, std::memory_order_relaxed);
    const GradTask& task = job_.tasks[number];
    const Sequence sequence(op_, task.sequence, task.key_head * op_.heads_per_key_head);
    const BlockRange keys(sequence.keys, op_.block_size());
    KeyGradients& gradients = task.shares > 1 ? job_.kept[number] : *own_;
    gradients.begin(sequence);
    int64_t first, end;  // in C++17, a lambda may not capture a structured binding
    std::tie(first, end) = survey(task, sequence, keys);
    for (int block = keys.first; block < keys.end && task.share == 0; ++block) {
      if (uses_[block - keys.first].last < 0) gradients.write(sequence, block);
    }
    for (int64_t step = first; step < end; ++step) {
      const QueryTile tile = tile_at(sequence, step);
      if (step + 1 < end) tiles_.look_ahead(tile, tile_at(sequence, step + 1));
      tiles_.add(tile, gradients);
      tile.for_each_block([&](uint32_t block) {
        const Steps& uses = uses_[block - keys.first];
        if (uses.last != step) return;
        if (uses.first < first) {
          gradients.open_as_zero(block);  // so that the final sum writes it
        } else {
          gradients.write(sequence, block);
          gradients.close(block);
        }
      });
    }
  }

 private:
  struct Steps {
    int64_t first, last;
  };

  // Tile by tile, and for each the heads that share the key head, so that a key block's uses end.
  QueryTile tile_at(const Sequence& sequence, int64_t step) const {
    const int64_t heads = op_.heads_per_key_head;
    return {sequence.sharer(step % heads), job_.plan, step / heads};
  }

  // Notes the steps that use each key block, and returns where this task's steps begin and end.
  std::pair<int64_t, int64_t> survey(const GradTask& task, const Sequence& sequence,
                                     BlockRange keys) {
    const int64_t steps = job_.plan.tiles(sequence.index) * op_.heads_per_key_head;
    std::fill_n(uses_.begin(), keys.count(), Steps{steps, -1});
    int64_t total = 0;
    for (int64_t step = 0; step < steps; ++step) {
      const QueryTile tile = tile_at(sequence, step);
      total += tile.cost();
      tile.for_each_block([&](uint32_t block) {
        Steps& uses = uses_[block - keys.first];
        uses = {std::min(uses.first, step), step};
      });
    }
    if (task.shares == 1) return {0, steps};
    int64_t first = 0, end = 0;
    for (int64_t step = 0, before = 0; step < steps; ++step) {
      const int64_t share = before * task.shares / total;
      first += share < task.share;
      end += share <= task.share;
      before += tile_at(sequence, step).cost();
    }
    return {first, end};
  }

  const Attention& op_;
  Job& job_;
  TileGradients tiles_;
  std::vector<Steps> uses_;  // for each block of the sequence's keys
  std::optional<KeyGradients> own_;
};

// Adds up the shares that begin with task `first`, for the `nth` block of their keys.
void sum_shares(Job& job, int64_t first, int nth) {
  const Attention& op = job.grad.forward;
  const GradTask& task = job.tasks[first];
  const Sequence sequence(op, task.sequence, task.key_head * op.heads_per_key_head);
  const BlockRange keys(sequence.keys, op.block_size());
  if (nth >= keys.count()) return;
  const int block = keys.first + nth;
  KeyGradients* total = nullptr;
  for (int share = 0; share < task.shares; ++share) {
    KeyGradients& own = job.kept[first + share];
    if (own.has(block)) total ? total->add(block, own) : void(total = &own);
  }
  if (total) total->write(sequence, block);
}

}  // namespace

void run(const AttentionGrad& grad, const InstructionSet& set, Executor& executor) {
  const Attention& op = grad.forward;
  const double work =
      check_sequences(op) * op.block_size() * op.block_size() * 2.5 * (op.k.size + op.v.size);
  Job job{grad, TilePlan(op), {}, {}};
  job.tasks = grad_tasks(op, job.plan, work, executor.threads());
  std::vector<int64_t> first_shares;
  for (const GradTask& task : job.tasks) {
    if (task.shares == 1) break;
    if (task.share == 0) first_shares.push_back(job.kept.size());
    const BlockRange keys(op.placement(task.sequence).keys, op.block_size());
    job.kept.emplace_back(grad, keys.count(), *set.kernels, executor);
  }
  write_padding(grad);
  parallel_for(executor, job.tasks.size(), work,
               [&] { return Worker(job, *set.kernels, executor); });

  const int64_t blocks = most_key_blocks(op);
  const auto sum = [&](int64_t at) { sum_shares(job, first_shares[at / blocks], at % blocks); };
  parallel_for(executor, first_shares.size() * blocks, work / 8, [&] { return sum; });
}

}  // namespace blocksparse::cpu
