#include "kernels/cpu/attention/decode/worker.h"

#include "kernels/common/attention/softmax_state.h"
#include "kernels/cpu/attention/decode/forward.h"

namespace blocksparse::cpu {
namespace {

// The rows of the sequence's one head, in a tensor like q.
Patch patch_of(const Sequence& sequence, const Dense& dense) {
  const Rows rows = sequence.query_rows(dense);
  const Extent queries = sequence.queries;
  return {rows.at(queries.row_of(queries.first)), rows.stride(), queries.count, rows.size};
}

const SpanProducts& span_products(const Attention& op, const Microkernels& kernels) {
  const DecodingKernels& decoding = kernels.decoding;
  return op.k.elements.dtype == DType::kBFloat16 ? decoding.bfloat16 : decoding.floats;
}

}  // namespace

const Microkernels& decoding_kernels(const Attention& op, const DecodingPlan& plan,
                                     const InstructionSet& set) {
  const int columns = set.kernels->decoding.columns;
  const bool are_whole = op.k.size % columns == 0 && op.v.size % columns == 0;
  const bool copies_anyway = plan.most_sharing() >= span_products(op, *set.kernels).least_queries;
  return *(are_whole || copies_anyway ? set.kernels : set.narrow_kernels);
}

Totals allocate_totals(const Attention& op, const Microkernels& kernels, int64_t queries,
                       Executor& executor) {
  const int64_t columns = round_up(op.v.size, kernels.decoding.columns);
  queries = round_up(queries, kernels.lanes);
  float* values = executor.scratch<float>(queries * (columns + 2));
  float* top = values + queries * columns;
  return {top, top + queries, values, columns};
}

DecodingWorker::DecodingWorker(const Attention& op, const Microkernels& kernels, DecodingPlan& plan,
                               Totals of_parts, Executor& executor)
    : op_(op),
      kernels_(kernels),
      walk_(op, plan.most_positions()),
      reader_(op, kernels.decoding, executor),
      queries_(plan.most_queries()),
      weights_(executor.scratch<float>(queries_.size() * kSpanKeys)),
      totals_(allocate_totals(op, kernels, queries_.size(), executor)),
      plan_(plan),
      of_parts_(of_parts),
      key_columns_(round_up(op.k.size, kernels.decoding.columns)),
      query_tile_(executor.scratch<float>(queries_.size() * key_columns_)),
      products_(span_products(op, kernels)),
      biases_(op, kernels, queries_.size(), executor) {
  if (plan.most_sharing() >= products_.least_queries) {
    copy_ = executor.scratch<float>(kSpanKeys * std::max<int64_t>(key_columns_, kSpanKeys));
    paired_ = executor.scratch<float>(plan.most_sharing() * kSpanKeys / 2);
  }
  for (KeySpan& span : spans_) span.visible.resize(viewing_heads(op) * plan.most_positions());
}

void DecodingWorker::operator()(int64_t index) {
  const Task task = task_at(index);
  begin(task);
  for_each_span(task, [&](const KeySpan& span, const KeySpan& next) {
    kernels_.decoding.weigh(multiply_keys(task, span, next, weights_), totals_);
    add_values(task, reader_.values_of(span), reader_.values_of(next), weights_);
  });
  finish(task);
}

DecodingWorker::Task DecodingWorker::task_at(int64_t index) const {
  const DecodingTask& task = plan_.tasks()[index];
  const Sequence sequence(op_, task.sequence, task.first_head);
  const int sharing = task.sharers * sequence.queries.count;
  return {
      task, index, sequence, sharing, sharing * task.key_heads, sharing >= products_.least_queries};
}

void DecodingWorker::begin(const Task& task) {
  load_queries(task);
  walk_.start(task.first, task.sharers);
  walk_.narrow(task.part, task.parts);
  clear_totals(task.queries);
}

void DecodingWorker::load_queries(const Task& task) {
  const int count = task.first.queries.count;
  const Arithmetic& arithmetic =
      task.copies_spans ? kernels_.arithmetic_for(op_.k.elements.dtype) : kernels_.floats;
  const int64_t stride = key_columns_ / arithmetic.packing, size = stride * task.queries;
  if (key_columns_ != op_.q.size) std::fill_n(query_tile_, size, 0.f);
  for (int head = 0; head < task.key_heads * task.sharers; ++head) {
    const Sequence own = task.first.sharer(head);
    arithmetic.load_along(patch_of(own, op_.q), {query_tile_ + head * count * stride, stride});
    const int first_viewer = viewing_heads(op_) == 1 ? 0 : head * count;
    DecodingQuery query{own.score_rule(), own.dropout(), own.queries.first + own.q_shift,
                        first_viewer};
    for (int n = 0; n < count; ++n, ++query.position, ++query.viewer) {
      queries_[head * count + n] = query;
    }
  }
  if (!task.copies_spans)
    kernels_.decoding.to_unpacked_order(op_.k.elements.dtype, query_tile_, size);
}

void DecodingWorker::clear_totals(int queries) {
  std::fill_n(totals_.top, round_up(queries, kernels_.lanes), -kInfinity);
  std::fill_n(totals_.weight, round_up(queries, kernels_.lanes), 0.f);
  std::fill_n(totals_.values, queries * totals_.columns, 0.f);
}

SpanScores DecodingWorker::multiply_keys(const Task& task, const KeySpan& span, const KeySpan& next,
                                         float* dots) {
  const CacheReader::Stretch keys = reader_.keys_of(span), then = reader_.keys_of(next);
  if (task.copies_spans) {
    CacheReader::read_whole(
        keys, then, task.key_heads, copy_, [&](const CacheSpan& whole, int64_t head) {
          const int64_t first = head * task.sharing;
          products_.dots(whole, query_tile_ + first * whole.columns / products_.packing,
                         task.sharing, dots + first * kSpanKeys);
        });
  } else {
    CacheReader::read(keys, then, task.key_heads,
                      [&](const CacheStep& step, int key, int64_t head) {
                        const int64_t first = head * task.sharing;
                        kernels_.decoding.dots(step, query_tile_ + first * key_columns_,
                                               task.sharing, dots + first * kSpanKeys + key);
                      });
  }
  const float* biases = biases_.look_up(task.first, span, queries_.data(), task.queries);
  return {dots,       biases,         queries_.data(),    task.queries,
          span.count, span.positions, span.visible.data()};
}

void DecodingWorker::add_values(const Task& task, CacheReader::Stretch values,
                                CacheReader::Stretch then, const float* weights) {
  if (task.copies_spans) {
    return CacheReader::read_whole(
        values, then, task.key_heads, copy_, [&](const CacheSpan& whole, int64_t head) {
          const int64_t first = head * task.sharing;
          products_.add_values(whole, weights + first * kSpanKeys, paired_, task.sharing,
                               totals_.from(first).values);
        });
  }
  CacheReader::read(values, then, task.key_heads,
                    [&](const CacheStep& step, int key, int64_t head) {
                      const int64_t first = head * task.sharing;
                      kernels_.decoding.add_values(step, weights + first * kSpanKeys + key,
                                                   task.sharing, totals_.from(first).values);
                    });
}

void DecodingWorker::finish(const Task& task) {
  if (task.parts > 1) {
    const Totals first_part = of_parts_.from(task.first_total);
    keep_totals(first_part.from(task.part * task.queries), task.queries);
    if (!plan_.finishes_last(task.index)) return;
    merge(first_part, task.parts, task.queries);
  }
  write_results(task.first, task.key_heads * task.sharers);
}

void DecodingWorker::keep_totals(Totals to, int queries) const {
  std::copy_n(totals_.top, queries, to.top);
  std::copy_n(totals_.weight, queries, to.weight);
  std::copy_n(totals_.values, queries * totals_.columns, to.values);
}

// Merges the parts' softmax states in their order, and adds up their sums of values.
void DecodingWorker::merge(Totals first_part, int parts, int queries) {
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
      const CacheStep step{{starts, 0}, starts, DType::kFloat32, count, total.columns};
      kernels_.decoding.add_values(step, factors, 1, total.values);
    }
    *total.top = softmax.top, *total.weight = softmax.sum;
  }
}

void DecodingWorker::write_results(const Sequence& sequence, int heads) {
  const Extent queries = sequence.queries;
  kernels_.decoding.to_natural_order(op_.v.elements.dtype, totals_.values,
                                     totals_.columns * queries.count * heads);
  for (int head = 0; head < heads; ++head) {
    const Sequence own = sequence.sharer(head);
    const Totals totals = totals_.from(head * queries.count);
    float factors[kMostChunkQueries];
    for (int n = 0; n < queries.count; ++n) {
      const SoftmaxState<> softmax{totals.top[n], totals.weight[n]};
      op_.lse[own.lse_index(queries.row_of(queries.first + n))] = softmax.lse();
      factors[n] = softmax.normalizer();
    }
    kernels_.store({totals.values, totals.columns}, patch_of(own, op_.out), factors);
  }
}

}  // namespace blocksparse::cpu
