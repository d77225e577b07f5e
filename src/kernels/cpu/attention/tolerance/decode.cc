#include "kernels/cpu/attention/tolerance/decode.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <utility>

#include "kernels/common/attention/softmax_state.h"
#include "kernels/cpu/attention/decode/worker.h"
#include "kernels/cpu/attention/tolerance/left_out.h"
#include "kernels/cpu/attention/tolerance/microkernels.h"
#include "kernels/cpu/runtime/huge_pages.h"
#include "kernels/cpu/runtime/prefetch.h"
#include "kernels/cpu/runtime/stage.h"

namespace blocksparse::cpu {
namespace {

// Covers the rounding of a float32 sum over the spans of 2^24 keys.
constexpr float kRoundingAllowance = 0.9f;

// Without the processor's own instruction, counting is slow.
int count_of(uint64_t bits) { return ~bits == 0 ? 64 : __builtin_popcountll(bits); }

// Of a query's scores for a span.
int count_unmasked(const float* scores) {
  int count = 0;
  for (int key = 0; key < kSpanKeys; ++key) count += scores[key] > kMaskedScore;
  return count;
}

// The values of a span.
struct ValueRows {
  const char* starts[kSpanKeys];
  int count;
};

// What one query has seen in a task's part of the keys.
struct Seen {
  SoftmaxState<> softmax;
  int keys;
};

// What the scoring of a task leaves for the reading of its values.
struct Scored {
  struct Span {
    float* weights;  // [queries, kSpanKeys], relative to the top of what each has Seen
    ValueRows* rows;
    uint64_t* kept;  // for each key head, the keys that some query keeps
  };

  static int64_t span_bytes(int queries) {
    return round_up(queries * (kSpanKeys * sizeof(float) + sizeof(uint64_t)) + sizeof(ValueRows),
                    kCacheLine);
  }
  static int64_t bytes(int queries, int64_t spans) {
    return round_up(queries * sizeof(Seen), kCacheLine) + spans * span_bytes(queries);
  }

  char* memory = nullptr;
  int queries = 0;
  int64_t spans = 0;

  Seen* seen() const { return reinterpret_cast<Seen*>(memory); }
  Span span(int64_t n) const {
    float* weights = reinterpret_cast<float*>(memory + bytes(queries, n));
    auto* rows = reinterpret_cast<ValueRows*>(weights + queries * kSpanKeys);
    return {weights, rows, reinterpret_cast<uint64_t*>(rows + 1)};
  }
  AcrossSpans of_query(int query, int key_head) const {
    return {span(0).weights + query * kSpanKeys, span(0).kept + key_head, spans,
            span_bytes(queries)};
  }
};

// The weights of a large batch would outgrow the caches, so its rows go in waves, which use the
// same memory in turn. A wave is a run of tasks that has all the parts of their rows.
struct Wave {
  int64_t first;
  Stage scoring,
      reading;  // a thread mostly gets the same tasks in both, and finds their weights in its cache

  Wave(int64_t first, int64_t tasks, int threads)
      : first(first), scoring(tasks, threads), reading(tasks, threads) {}
};

struct Schedule {
  std::deque<Wave> waves;
  std::vector<Scored> of_tasks;

  Schedule(const Attention& op, const DecodingPlan& plan, Executor& executor) {
    const int threads = executor.threads();
    KeyWalk walk(op, plan.most_positions());
    std::vector<int64_t> offsets;
    int64_t first = 0, bytes = 0, most_bytes = 0;
    for (const DecodingTask& task : plan.tasks()) {
      const Sequence sequence(op, task.sequence, task.first_head);
      walk.start(sequence, task.sharers);
      walk.narrow(task.part, task.parts);
      const int queries = task.key_heads * task.sharers * sequence.queries.count;
      of_tasks.push_back({nullptr, queries});
      offsets.push_back(bytes);
      bytes += Scored::bytes(queries, ceil_div(walk.most_keys(), kSpanKeys));
      most_bytes = std::max(most_bytes, bytes);
      const int64_t count = of_tasks.size() - first;
      const bool is_full =
          bytes / threads >= kWaveBytesPerThread && count / threads >= kWaveTasksPerThread;
      if (task.part + 1 == task.parts && (is_full || &task == &plan.tasks().back())) {
        waves.emplace_back(first, count, threads);
        first += count, bytes = 0;
      }
    }
    char* memory = executor.scratch<char>(most_bytes);
    ask_for_huge_pages(memory, most_bytes);
    for (size_t n = 0; n < of_tasks.size(); ++n) of_tasks[n].memory = memory + offsets[n];
  }
};

class Worker : DecodingWorker {
 public:
  Worker(const Attention& op, const Microkernels& kernels, DecodingPlan& plan, Totals of_parts,
         Schedule& schedule, Executor& executor)
      : DecodingWorker(op, kernels, plan, of_parts, executor),
        schedule_(schedule),
        tops_(executor.scratch<float>(plan.most_queries() * kernels.lanes)),
        wholes_(plan.most_queries()) {}

  void operator()(int64_t thread) {
    for (Wave& wave : schedule_.waves) {
      wave.scoring.run(thread, [&](int64_t n) { score(task_at(wave.first + n)); });
      wave.reading.run(thread, [&](int64_t n) { read_values(task_at(wave.first + n)); });
    }
    keys_left_out.fetch_add(std::exchange(left_out_, 0), std::memory_order_relaxed);
  }

 private:
  // Up to kSpanKeys kept keys of one key head.
  struct Gathered {
    ValueRows rows;
    const float* weights[kSpanKeys];  // of the head's first query
    int head;
  };

  void score(const Task& task) {
    begin(task);
    Scored scored = schedule_.of_tasks[task.index];
    Seen* seen = scored.seen();
    std::fill_n(seen, task.queries, Seen{});
    std::fill_n(tops_, task.queries * kernels_.lanes, -kInfinity);
    for_each_span(task, [&](const KeySpan& span, const KeySpan& next) {
      const Scored::Span own = scored.span(scored.spans++);
      kernels_.decoding.score(multiply_keys(task, span, next, own.weights), tops_);
      own.rows->count = span.count;
      std::copy_n(span.values, kSpanKeys, own.rows->starts);
      std::fill_n(own.kept, task.key_heads, 0);
      for (int n = 0; n < task.queries; ++n) {
        seen[n].keys += op_.scores.biases.are_given() ? count_unmasked(own.weights + n * kSpanKeys)
                                                      : count_of(span.visible[queries_[n].viewer]);
      }
    });
    for (int n = 0; n < task.queries; ++n) {
      const auto [top, sum] =
          kernels_.decoding.exponentiate(scored.of_query(n, 0), tops_ + n * kernels_.lanes);
      seen[n].softmax = {top, sum};
    }
    schedule_.of_tasks[task.index] = scored;
  }

  void read_values(const Task& task) {
    const Scored& scored = schedule_.of_tasks[task.index];
    clear_totals(task.queries);
    join_parts(task);
    int64_t seen = 0, kept = 0;
    for (int n = 0; n < task.queries; ++n) {
      const Seen& own = scored.seen()[n];
      totals_.top[n] = own.softmax.top;
      totals_.weight[n] =
          kernels_.decoding.drop(scored.of_query(n, n / task.sharing), least_weight(n), kept);
      seen += own.keys;
    }
    left_out_ += std::max<int64_t>(seen - kept, 0);
    int64_t rows = 0, kept_rows = 0;
    for (int64_t n = 0; n < scored.spans; ++n) {
      const Scored::Span span = scored.span(n);
      rows += span.rows->count * task.key_heads;
      for (int head = 0; head < task.key_heads; ++head)
        kept_rows += count_of(span.kept[head] &= first_bits(span.rows->count));
    }
    kept_rows > kMostGatheredValues* rows ? read_all(task, scored) : read_kept(task, scored);
    for (int n = 0; n < task.queries; ++n) {
      const float* sums = totals_.from(n).values;
      if (!std::all_of(sums, sums + totals_.columns, [](float x) { return std::isfinite(x); }))
        read_alone(task, scored, n);
    }
    finish(task);
  }

  // Finds what the queries have seen in their whole row, unless an earlier task has.
  void join_parts(const Task& task) {
    const int64_t first = task.index - task.part;
    if (std::exchange(joined_, first) == first) return;
    for (int n = 0; n < task.queries; ++n) {
      Seen& whole = wholes_[n] = {};
      for (int part = 0; part < task.parts; ++part) {
        const Seen& own = schedule_.of_tasks[first + part].seen()[n];
        whole.softmax.merge(own.softmax);
        whole.keys += own.keys;
      }
    }
  }

  // A query drops the keys whose weights in its current part are at most this.
  float least_weight(int query) const {
    const Seen& whole = wholes_[query];
    if (whole.keys < kLeastDecodedKeys) return 0;
    // The keys that were not counted must have no weight.
    if (whole.softmax.top < kMaskedScore / 2) return 0;
    const float average = whole.softmax.sum / whole.keys;
    return kRoundingAllowance * op_.tolerance() * average /
           whole.softmax.weight(totals_.top[query]);
  }

  CacheReader::Stretch rows_of(const ValueRows& rows) const {
    return reader_.values_at(rows.starts, rows.count);
  }

  // Memory streams faster than it gives single rows. The dropped keys' weights are 0.
  void read_all(const Task& task, const Scored& scored) {
    const ValueRows none{};
    for (int64_t n = 0; n < scored.spans; ++n) {
      const Scored::Span span = scored.span(n);
      const ValueRows& next = n + 1 < scored.spans ? *scored.span(n + 1).rows : none;
      add_values(task, rows_of(*span.rows), rows_of(next), span.weights);
    }
  }

  void read_kept(const Task& task, const Scored& scored) {
    int head = 0;
    int64_t passed = 0;  // spans of that head
    const auto gather = [&](Gathered& to) {
      int count = 0;
      for (; head < task.key_heads; ++head, passed = 0) {
        for (to.head = head; passed < scored.spans; ++passed) {
          const Scored::Span span = scored.span(passed);
          for (uint64_t& left = span.kept[head]; left != 0; left &= left - 1) {
            if (count == kSpanKeys) return count;
            const int key = __builtin_ctzll(left);
            to.rows.starts[count] = span.rows->starts[key] + head * op_.v.head_bytes;
            to.weights[count++] = span.weights + head * task.sharing * kSpanKeys + key;
          }
        }
        if (count == 0) continue;
        std::fill(to.rows.starts + count, to.rows.starts + kSpanKeys, to.rows.starts[count - 1]);
        break;
      }
      return count;
    };
    Gathered both[2], *now = &both[0], *next = &both[1];
    for (now->rows.count = gather(*now); now->rows.count > 0; std::swap(now, next)) {
      next->rows.count = gather(*next);
      for (int query = 0; query < task.sharing; ++query) {
        for (int n = 0; n < now->rows.count; ++n)
          weights_[query * kSpanKeys + n] = now->weights[n][query * kSpanKeys];
      }
      float* sums = totals_.from(now->head * task.sharing).values;
      CacheReader::read(rows_of(now->rows), rows_of(next->rows), 1,
                        [&](const CacheStep& step, int key, int64_t) {
                          kernels_.decoding.add_values(step, weights_ + key, task.sharing, sums);
                        });
    }
  }

  // Those two give a query 0 times the values that it drops, if they read them for others. That is
  // NaN where a value is not finite, so such a query starts again, with only the keys that it
  // keeps.
  void read_alone(const Task& task, const Scored& scored, int query) {
    float* sums = totals_.from(query).values;
    std::fill_n(sums, totals_.columns, 0.f);
    const ValueRows none{};
    for (int64_t n = 0; n < scored.spans; ++n) {
      const Scored::Span span = scored.span(n);
      ValueRows own{};
      for (int key = 0; key < span.rows->count; ++key) {
        const float weight = span.weights[query * kSpanKeys + key];
        if (weight == 0) continue;
        own.starts[own.count] = span.rows->starts[key] + query / task.sharing * op_.v.head_bytes;
        weights_[own.count++] = weight;
      }
      if (own.count == 0) continue;
      std::fill(own.starts + own.count, own.starts + kSpanKeys, own.starts[own.count - 1]);
      CacheReader::read(rows_of(own), rows_of(none), 1,
                        [&](const CacheStep& step, int key, int64_t) {
                          kernels_.decoding.add_values(step, weights_ + key, 1, sums);
                        });
    }
  }

  Schedule& schedule_;
  float* tops_;  // a vector for each query
  std::vector<Seen> wholes_;
  int64_t left_out_ = 0;
  int64_t joined_ = -1;  // the first task of their row
};

}  // namespace

void decode_kept(const Attention& op, const InstructionSet& set, Executor& executor) {
  if (op.tolerance() == 0) return;
  const int threads = executor.threads();
  DecodingPlan plan(op, threads, std::min(kMostParts, kPartsPerThread * threads), decodes_kept);
  if (plan.tasks().empty()) return;
  Schedule schedule(op, plan, executor);
  const Microkernels& kernels = decoding_kernels(op, plan, set);
  const Totals of_parts = allocate_totals(op, kernels, plan.kept_totals(), executor);
  parallel_for(executor, std::min<int64_t>(threads, plan.tasks().size()), plan.work(),
               [&] { return Worker(op, kernels, plan, of_parts, schedule, executor); });
}

}  // namespace blocksparse::cpu
