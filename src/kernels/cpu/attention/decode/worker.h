// The steps of a decoding task, and one thread's memory for them.
#pragma once

#include "kernels/cpu/attention/bias/span.h"
#include "kernels/cpu/attention/decode/cache_reader.h"
#include "kernels/cpu/attention/decode/plan.h"
#include "kernels/cpu/runtime/instruction_set.h"

namespace blocksparse::cpu {

// For few queries, those that read the rows of k and v without copies, if any do.
const Microkernels& decoding_kernels(const Attention& op, const DecodingPlan& plan,
                                     const InstructionSet& set);

Totals allocate_totals(const Attention& op, const Microkernels& kernels, int64_t queries,
                       Executor& executor);

// Here "queries" are those of all the task's heads, numbered by head and then by position.
class DecodingWorker {
 public:
  DecodingWorker(const Attention& op, const Microkernels& kernels, DecodingPlan& plan,
                 Totals of_parts, Executor& executor);

  // A whole task of exact attention.
  void operator()(int64_t index);

 protected:
  struct Task : DecodingTask {
    int64_t index;
    Sequence first;        // of its heads
    int sharing, queries;  // of each key head, and of all
    bool copies_spans;     // for SpanProducts
  };

  Task task_at(int64_t index) const;
  // Loads the queries, starts the walk and clears the totals. `task` must outlast the walk.
  void begin(const Task& task);
  void clear_totals(int queries);

  // Calls visit(span, the next one) along the walk.
  template <class Visit>
  void for_each_span(const Task& task, Visit visit) {
    KeySpan *span = &spans_[0], *next = &spans_[1];
    for (walk_.fill(*span); span->count > 0; std::swap(span, next)) {
      walk_.fill(*next);
      // A thread mostly goes on with the next part.
      if (next->count == 0 && task.part + 1 < task.parts) walk_.guess(*span, *next);
      visit(*span, *next);
    }
  }
  // Both prefetch the rows that follow. The dot products and the weights are [queries,
  // kSpanKeys].
  SpanScores multiply_keys(const Task& task, const KeySpan& span, const KeySpan& next, float* dots);
  void add_values(const Task& task, CacheReader::Stretch values, CacheReader::Stretch then,
                  const float* weights);
  // Writes the results, or keeps the totals for the part of the row that ends last.
  void finish(const Task& task);

  const Attention& op_;
  const Microkernels& kernels_;
  KeyWalk walk_;
  CacheReader reader_;
  std::vector<DecodingQuery> queries_;
  float* weights_;
  Totals totals_;

 private:
  void load_queries(const Task& task);
  void keep_totals(Totals to, int queries) const;
  void merge(Totals first_part, int parts, int queries);
  void write_results(const Sequence& sequence, int heads);

  DecodingPlan& plan_;
  Totals of_parts_;
  KeySpan spans_[2];  // the current one, and the next, for prefetching
  int64_t key_columns_;
  float* query_tile_;
  const SpanProducts& products_;
  float *copy_ = nullptr, *paired_ = nullptr;  // their room
  SpanBiases biases_;
};

}  // namespace blocksparse::cpu
