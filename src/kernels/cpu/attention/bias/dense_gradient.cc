// The gradient of the dense bias: runs the tasks of plan.h, and adds up their shares.
#include <algorithm>

#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/attention/bias/cells.h"
#include "kernels/cpu/attention/bias/plan.h"
#include "kernels/cpu/attention/tiled/bundle.h"
#include "kernels/cpu/attention/tiled/score_gradients.h"
#include "kernels/cpu/checks/sequences.h"
#include "kernels/cpu/runtime/parallel.h"

namespace blocksparse::cpu {
namespace {

// A vector that every processor has. Left to itself, g++ 12 mixes widths, and its loads then wait
// for its stores.
using Four = float __attribute__((vector_size(16), aligned(4), may_alias));
const Four& four_at(const float* at) { return *reinterpret_cast<const Four*>(at); }

void add_floats(const float* from, int count, float* to) {
  int n = 0;
  _Pragma("GCC unroll 4") for (; n + 4 <= count; n += 4) {
    *reinterpret_cast<Four*>(to + n) += four_at(from + n);
  }
  for (; n < count; ++n) to[n] += from[n];
}

float sum_of_units(const float* lanes, Units units) {
  static_assert(kUnit == 8);
  Four sums{};
  for_each_bit(units, [&](int unit) {
    sums += four_at(lanes + unit * kUnit) + four_at(lanes + unit * kUnit + 4);
  });
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Adds what one tile of queries gives to the gradient. A Bundle drives it.
class TileBiasGradient {
 public:
  using State = ScoreGradients::State;

  TileBiasGradient(const BiasGrad& grad, const Microkernels& kernels, Executor& executor)
      : d_bias_(grad.d_bias),
        kernels_(kernels),
        scores_(grad.forward, grad.d_out, grad.d_lse, true, kernels, executor),
        by_query_(executor.scratch<float>(kPanelScores)) {}
  State state(Executor& executor) const { return scores_.state(executor); }

  int lanes() const { return kernels_.lanes; }
  int64_t reach() const { return scores_.reach(); }
  Lookahead& lookahead() { return scores_.products().lookahead(); }

  // Where the following tiles add their parts: memory in the shape of the gradient.
  void sum_into(float* sums) { sums_ = sums; }

  void look_ahead(const QueryTile& next) {
    scores_.look_ahead(next, {&next.sequence.op().k, &next.sequence.op().v});
  }
  void begin(const QueryTile& tile, State& state) { scores_.begin(tile, state, reach()); }
  void finish(const RowWalk&, const State&) const {}

  void add(const RowWalk& walk, const State& state) {
    const BiasCells cells(walk);
    DenseBias sums = d_bias_;
    sums.elements.data = sums_;
    cells.expect_next(sums, lookahead());
    scores_.find(walk, state);
    d_bias_.rows == 1 ? add_to_shared_row(walk, cells) : add_to_rows(walk.panel(), cells);
  }

 private:
  void add_to_rows(const ScorePanel& panel, const BiasCells& cells) const {
    kernels_.floats.load_transposed(
        {{scores_.d_biases(), DType::kFloat32}, panel.width, panel.keys, panel.width},
        {by_query_, kPanelKeys});
    cells.for_each(d_bias_, [&](int lane, int64_t row, BiasCells::Keys keys) {
      add_floats(by_query_ + lane * kPanelKeys + keys.first, keys.count, sums_ + row + keys.column);
    });
  }

  // The tile's queries are summed apart, so that the row loses fewer bits. A lane without a query
  // adds 0.
  void add_to_shared_row(const RowWalk& walk, const BiasCells& cells) const {
    const Sequence& sequence = walk.tile().sequence;
    float* row = sums_ + d_bias_.row_index(sequence.sample, sequence.head, 0);
    for (const BiasCells::Keys& keys : cells) {
      for (int n = 0; n < keys.count; ++n) {
        const float* terms = scores_.d_biases() + (keys.first + n) * walk.panel().width;
        row[keys.column + n] += sum_of_units(terms, keys.seeing);
      }
    }
  }

  const DenseBias& d_bias_;
  const Microkernels& kernels_;
  ScoreGradients scores_;
  float* by_query_;  // [lanes, kPanelKeys]
  float* sums_ = nullptr;
};

// The sums of each share. Those of the first are the gradient itself.
using Copies = std::vector<float*>;

class Worker {
 public:
  Worker(const BiasGrad& grad, const BiasPlan& plan, const Copies& copies,
         const Microkernels& kernels, Executor& executor)
      : plan_(plan),
        copies_(copies),
        gradient_(grad, kernels, executor),
        bundle_(gradient_, 1, executor) {}

  void operator()(int64_t number) {
    const BiasPlan::Task task = plan_.task(number);
    gradient_.sum_into(copies_[task.share]);
    for (int64_t step = task.first; step < task.end;)
      step = bundle_.run(gradient_, step, task.end, task.end,
                         [&](int64_t n) { return plan_.tile(task, n); });
  }

 private:
  const BiasPlan& plan_;
  const Copies& copies_;
  TileBiasGradient gradient_;
  Bundle<TileBiasGradient> bundle_;
};

constexpr int64_t kPieceFloats = 1024;

// Calls visit(first, count) for pieces that cover `size` elements, in parallel.
template <class Visit>
void for_each_piece(Executor& executor, int64_t size, const Copies& copies, Visit visit) {
  const auto piece = [&](int64_t n) {
    visit(n * kPieceFloats, std::min(kPieceFloats, size - n * kPieceFloats));
  };
  parallel_for(executor, ceil_div(size, kPieceFloats), kWorkPerSummedFloat * size * copies.size(),
               [&] { return piece; });
}

}  // namespace

void run(const BiasGrad& grad, const InstructionSet& set, Executor& executor) {
  const Attention& op = grad.forward;
  const DenseBias& d_bias = grad.d_bias;
  const int64_t size = d_bias.samples * d_bias.heads * d_bias.rows * op.k_side.rows;
  const double work =
      check_sequences(op) * op.block_size() * op.block_size() * (op.k.size + op.v.size);
  const BiasPlan plan(grad, size, work, executor.threads());
  Copies copies{static_cast<float*>(d_bias.elements.data)};
  for (int share = 1; share < plan.shares(); ++share)
    copies.push_back(executor.scratch<float>(size));

  for_each_piece(executor, size, copies, [&](int64_t first, int64_t count) {
    for (float* copy : copies) std::fill_n(copy + first, count, 0.f);
  });
  parallel_for(executor, plan.tasks(), work,
               [&] { return Worker(grad, plan, copies, *set.kernels, executor); });
  if (copies.size() == 1) return;
  for_each_piece(executor, size, copies, [&](int64_t first, int64_t count) {
    double totals[kPieceFloats] = {};
    for (const float* copy : copies) {
      for (int64_t n = 0; n < count; ++n) totals[n] += copy[first + n];
    }
    std::copy_n(totals, count, copies[0] + first);
  });
}

}  // namespace blocksparse::cpu
