// The fused backward pass: five products for each live block, with the weights recomputed.
//
// One task owns a key head, and adds to its gradients in a fixed order. When key heads are too few
// for the threads, the rows of each are cut into shares of equal work. A key block that several
// shares use is then summed afterwards, in their order.
#include <numeric>
#include <optional>
#include <tuple>

#include "kernels/cpu/attention.h"
#include "kernels/cpu/key_gradients.h"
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

    TileCache& keys_across = keys_across_ ? *keys_across_ : keys_;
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
  TileCache keys_, values_;
  std::optional<TileCache> keys_across_;  // where that form differs
  QueryOperand q_transposed_, q_, d_out_transposed_, d_out_, dq_;
  float *weights_, *d_scores_;
};

class Worker {
 public:
  // `kept` has the sums of each task if a key head has several shares, and is empty otherwise.
  Worker(const AttentionGrad& grad, int shares, std::vector<KeyGradients>& kept,
         const Microkernels& kernels, Executor& executor)
      : op_(grad.forward),
        shares_(shares),
        kept_(kept),
        tiles_(grad, kernels, executor),
        uses_(op_.k.axis.blocks) {
    if (kept.empty()) own_.emplace(grad, kernels, executor);
  }

  void operator()(int64_t index) {
    const auto task = HeadTask::numbered(index, op_.k.heads, shares_);
    KeyGradients& gradients = own_ ? *own_ : kept_[index];
    int64_t first, end;  // in C++17, a lambda may not capture a structured binding
    std::tie(first, end) = survey(task);
    for (uint32_t block = 0; block < uses_.size() && task.part == 0; ++block) {
      if (uses_[block].last < 0) gradients.write(task.sample, task.head, block);
    }
    for (int64_t step = first; step < end; ++step) {
      const QueryTile tile = tile_at(task, step);
      if (tile.run.count > 0) {
        if (step + 1 < end) tiles_.look_ahead(tile, tile_at(task, step + 1));
        tiles_.add(tile, gradients);
      }
      tile.for_each_block([&](uint32_t block) {
        if (uses_[block].last != step) return;
        if (uses_[block].first < first) {
          gradients.open_as_zero(block);  // so that the final sum writes it
        } else {
          gradients.write(task.sample, task.head, block);
          gradients.close(block);
        }
      });
    }
  }

 private:
  struct Steps {
    int64_t first, last;
  };

  // Row by row, and in each row the heads that share the key head, so that a key block's uses end.
  QueryTile tile_at(const HeadTask& task, int64_t step) const {
    const int64_t heads = op_.heads_per_key_head;
    return {op_, task.sample, task.head * heads + step % heads, step / heads};
  }

  // Notes the steps that use each key block, and returns where this task's steps begin and end.
  std::pair<int64_t, int64_t> survey(const HeadTask& task) {
    const int64_t steps = op_.query_blocks() * op_.heads_per_key_head;
    std::fill(uses_.begin(), uses_.end(), Steps{steps, -1});
    int64_t total = 0;
    for (int64_t step = 0; step < steps; ++step) {
      const QueryTile tile = tile_at(task, step);
      total += tile.entries.count + 1;
      tile.for_each_block(
          [&](uint32_t block) { uses_[block] = {std::min(uses_[block].first, step), step}; });
    }
    if (shares_ == 1) return {0, steps};
    int64_t first = 0, end = 0;
    for (int64_t step = 0, before = 0; step < steps; ++step) {
      const int64_t share = before * shares_ / total;
      first += share < task.part;
      end += share <= task.part;
      before += tile_at(task, step).entries.count + 1;
    }
    return {first, end};
  }

  const Attention& op_;
  int shares_;
  std::vector<KeyGradients>& kept_;
  std::optional<KeyGradients> own_;
  TileGradients tiles_;
  std::vector<Steps> uses_;
};

int shares_for(int64_t key_heads, double work, int threads) {
  if (key_heads >= 4 * threads) return 1;
  return clamp<int64_t>(work / key_heads / kWorkPerThread, 1,
                        threads / std::gcd<int64_t>(key_heads, threads));
}

}  // namespace

void run(const AttentionGrad& grad, const InstructionSet& set, Executor& executor) {
  const Attention& op = grad.forward;
  const double work =
      check_sequences(op) * op.block_size() * op.block_size() * 2.5 * (op.k.size + op.v.size);
  const int64_t key_heads = op.batch * op.k.heads, blocks = op.k.axis.blocks;
  const int shares = shares_for(key_heads, work, executor.threads());
  std::vector<KeyGradients> kept;
  kept.reserve(shares > 1 ? key_heads * shares : 0);
  for (int64_t task = 0; shares > 1 && task < key_heads * shares; ++task)
    kept.emplace_back(grad, *set.kernels, executor);
  parallel_for(executor, key_heads * shares, work,
               [&] { return Worker(grad, shares, kept, *set.kernels, executor); });
  if (shares == 1) return;

  const auto sum_shares = [&](int64_t index) {
    const auto task = HeadTask::numbered(index, op.k.heads, blocks);
    KeyGradients* total = nullptr;
    for (int share = 0; share < shares; ++share) {
      KeyGradients& own = kept[index / blocks * shares + share];
      if (!own.has(task.part)) continue;
      total ? total->add(task.part, own) : void(total = &own);
    }
    if (total) total->write(task.sample, task.head, task.part);
  };
  parallel_for(executor, key_heads * blocks, work / 8, [&] { return sum_shares; });
}

}  // namespace blocksparse::cpu
