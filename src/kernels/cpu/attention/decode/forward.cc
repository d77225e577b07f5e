#include "kernels/cpu/attention/decode/forward.h"

#include "kernels/common/attention/softmax_state.h"
#include "kernels/cpu/attention/bias/span.h"
#include "kernels/cpu/attention/decode/cache_reader.h"
#include "kernels/cpu/attention/decode/plan.h"
#include "kernels/cpu/attention/padding.h"
#include "kernels/cpu/checks/sequences.h"
#include "kernels/cpu/runtime/parallel.h"

namespace blocksparse::cpu {
namespace {

Totals allocate_totals(int64_t queries, int64_t columns, Executor& executor) {
  float* values = executor.scratch<float>(queries * (columns + 2));
  float* top = values + queries * columns;
  return {top, top + queries, values, columns};
}

// Here "queries" are those of all the task's heads, numbered by head and then by position.
class Worker {
 public:
  Worker(const Attention& op, const Microkernels& kernels, DecodingPlan& plan, Totals of_parts,
         Executor& executor)
      : op_(op),
        kernels_(kernels),
        plan_(plan),
        of_parts_(of_parts),
        walk_(op, plan.most_positions()),
        reader_(op, kernels.decoding, executor),
        key_columns_(round_up(op.k.size, kernels.decoding.columns)),
        queries_(plan.most_queries()),
        query_tile_(executor.scratch<float>(queries_.size() * key_columns_)),
        scores_(executor.scratch<float>(queries_.size() * kSpanKeys)),
        biases_(op, kernels, queries_.size(), executor),
        totals_(allocate_totals(queries_.size(), of_parts.columns, executor)) {
    for (KeySpan& span : spans_) span.visible.resize(viewing_heads(op) * plan.most_positions());
  }

  void operator()(int64_t index) {
    const DecodingTask& task = plan_.tasks()[index];
    const Sequence sequence(op_, task.sequence, task.first_key_head * op_.heads_per_key_head);
    const int heads = task.key_heads * op_.heads_per_key_head;
    const int queries = heads * sequence.queries.count;
    load_queries(sequence, heads);
    walk_.start(sequence);
    walk_.narrow(task.part, task.parts);
    clear_totals(queries);
    attend(sequence, task.key_heads, queries / task.key_heads);
    if (task.parts > 1) {
      const Totals first_part = of_parts_.from(task.first_total);
      keep_totals(first_part.from(task.part * queries), queries);
      if (!plan_.finishes_last(index)) return;
      merge(first_part, task.parts, queries);
    }
    write_results(sequence, heads);
  }

 private:
  // The rows of the sequence's one head, in a tensor like q.
  static Patch patch_of(const Sequence& sequence, const Dense& dense) {
    const Rows rows = sequence.query_rows(dense);
    const Extent queries = sequence.queries;
    return {rows.at(queries.row_of(queries.first)), rows.stride(), queries.count, rows.size};
  }

  void load_queries(const Sequence& sequence, int heads) {
    const int count = sequence.queries.count;
    const int64_t size = key_columns_ * count * heads;
    if (key_columns_ != op_.q.size) std::fill_n(query_tile_, size, 0.f);
    for (int head = 0; head < heads; ++head) {
      const Sequence own = sequence.sharer(head);
      kernels_.floats.load_along(patch_of(own, op_.q),
                                 {query_tile_ + head * count * key_columns_, key_columns_});
      const int first_viewer = viewing_heads(op_) == 1 ? 0 : head * count;
      DecodingQuery query{own.score_rule(), own.dropout(), own.queries.first + own.q_shift,
                          first_viewer};
      for (int n = 0; n < count; ++n, ++query.position, ++query.viewer) {
        queries_[head * count + n] = query;
      }
    }
    kernels_.decoding.to_unpacked_order(op_.k.elements.dtype, query_tile_, size);
  }

  void clear_totals(int queries) {
    std::fill_n(totals_.top, queries, -kInfinity);
    std::fill_n(totals_.weight, queries, 0.f);
    std::fill_n(totals_.values, queries * totals_.columns, 0.f);
  }

  // `sharing` queries have each key head.
  void attend(const Sequence& sequence, int key_heads, int sharing) {
    const DecodingKernels& kernels = kernels_.decoding;
    const auto scores_at = [&](int key, int64_t head) {
      return scores_ + head * sharing * kSpanKeys + key;
    };
    KeySpan *span = &spans_[0], *next = &spans_[1];
    for (walk_.fill(*span); span->count > 0; std::swap(span, next)) {
      walk_.fill(*next);
      reader_.read_keys(*span, key_heads, [&](const CacheStep& step, int key, int64_t head) {
        kernels.dots(step, query_tile_ + head * sharing * key_columns_, sharing,
                     scores_at(key, head));
      });
      const int queries = key_heads * sharing;
      const float* biases = biases_.look_up(sequence, *span, queries_.data(), queries);
      kernels.weigh({scores_, biases, queries_.data(), queries, span->count, span->positions,
                     span->visible.data()},
                    totals_);
      reader_.read_values(*span, *next, key_heads,
                          [&](const CacheStep& step, int key, int64_t head) {
                            kernels.add_values(step, scores_at(key, head), sharing,
                                               totals_.from(head * sharing).values);
                          });
    }
  }

  void keep_totals(Totals to, int queries) const {
    std::copy_n(totals_.top, queries, to.top);
    std::copy_n(totals_.weight, queries, to.weight);
    std::copy_n(totals_.values, queries * totals_.columns, to.values);
  }

  // Attends once more, with the parts for keys, their tops for scores and their sums for values.
  void merge(Totals first_part, int parts, int queries) {
    clear_totals(queries);
    for (int query = 0; query < queries; ++query) {
      const Totals total = totals_.from(query);
      const auto of_part = [&](int64_t part) { return first_part.from(part * queries + query); };
      SoftmaxState<> softmax;  // starts at the largest top, so that no sum of values is rescaled
      for (int part = 0; part < parts; ++part)
        softmax.top = std::max(softmax.top, *of_part(part).top);
      for (int first = 0; first < parts; first += kStepKeys) {
        const int count = std::min(kStepKeys, parts - first);
        const char* starts[kStepKeys];
        float factors[kStepKeys];
        for (int n = 0; n < count; ++n) {
          const Totals part = of_part(first + n);
          starts[n] = reinterpret_cast<const char*>(part.values);
          factors[n] = softmax.merge({*part.top, *part.weight}).other;
        }
        CacheStep step{{starts, 0}, {}, DType::kFloat32, count, total.columns};
        std::fill_n(step.upcoming, kStreams, starts[0]);
        kernels_.decoding.add_values(step, factors, 1, total.values);
      }
      *total.top = softmax.top, *total.weight = softmax.sum;
    }
  }

  void write_results(const Sequence& sequence, int heads) {
    const Extent queries = sequence.queries;
    kernels_.decoding.to_natural_order(op_.v.elements.dtype, totals_.values,
                                       totals_.columns * queries.count * heads);
    for (int head = 0; head < heads; ++head) {
      const Sequence own = sequence.sharer(head);
      const Totals totals = totals_.from(head * queries.count);
      float factors[kMostDecodedQueries];
      for (int n = 0; n < queries.count; ++n) {
        const SoftmaxState<> softmax{totals.top[n], totals.weight[n]};
        op_.lse[own.lse_index(queries.row_of(queries.first + n))] = softmax.lse();
        factors[n] = softmax.normalizer();
      }
      kernels_.store({totals.values, totals.columns}, patch_of(own, op_.out), factors);
    }
  }

  const Attention& op_;
  const Microkernels& kernels_;
  DecodingPlan& plan_;
  Totals of_parts_;
  KeyWalk walk_;
  KeySpan spans_[2];  // the current one, and the next, for prefetching
  CacheReader reader_;
  int64_t key_columns_;
  std::vector<DecodingQuery> queries_;
  float *query_tile_, *scores_;
  SpanBiases biases_;
  Totals totals_;
};

}  // namespace

bool is_decoding(const Attention& op) {
  // Tiles cost a copy of the keys, but then multiply faster. Against 4,096 keys they draw level at
  // 16 to 32 positions, and against 128 at about 8.
  constexpr int kAlways = 4, kKeysPerPosition = 32;
  int positions = 0;
  int64_t keys = 0;
  for (int64_t index = 0; index < op.sequences && positions <= kMostDecodedQueries; ++index) {
    const Placement placement = op.placement(index);
    positions = std::max(positions, placement.queries.count);
    keys += placement.keys.count;
  }
  if (positions == 0 || positions > kMostDecodedQueries) return false;
  return positions <= kAlways || keys >= op.sequences * positions * kKeysPerPosition;
}

void decode(const Attention& op, const InstructionSet& set, Executor& executor) {
  check_sequences(op);
  write_padding(op);
  const auto fits = [&](const Microkernels* kernels) {
    return op.k.size % kernels->decoding.columns == 0 && op.v.size % kernels->decoding.columns == 0;
  };
  const Microkernels& kernels = *(fits(set.kernels) ? set.kernels : set.narrow_kernels);
  DecodingPlan plan(op, executor.threads());
  const Totals of_parts =
      allocate_totals(plan.kept_totals(), round_up(op.v.size, kernels.decoding.columns), executor);
  parallel_for(executor, plan.tasks().size(), plan.work(),
               [&] { return Worker(op, kernels, plan, of_parts, executor); });
}

}  // namespace blocksparse::cpu
