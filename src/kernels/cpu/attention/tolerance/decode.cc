#include "kernels/cpu/attention/tolerance/decode.h"

#include <deque>

#include "kernels/common/attention/softmax_state.h"
#include "kernels/cpu/attention/decode/worker.h"
#include "kernels/cpu/attention/tolerance/left_out.h"
#include "kernels/cpu/runtime/huge_pages.h"
#include "kernels/cpu/runtime/parallel.h"

namespace blocksparse::cpu {
namespace {

// Covers the rounding of a float32 sum over the spans of 2^24 keys.
constexpr float kRoundingAllowance = 0.9f;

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
class Scored {
 public:
  struct Span {
    ValueRows* rows;
    float* weights;  // [queries, kSpanKeys]
    float* tops;     // [queries], to which the weights are relative
    uint64_t* kept;  // for each key head, the keys that some query keeps
  };

  static int64_t bytes(int queries, int64_t spans) {
    return lines(queries * sizeof(Seen)) + spans * span_bytes(queries);
  }

  char* memory = nullptr;
  int queries = 0;
  int64_t spans = 0;

  Seen* seen() const { return reinterpret_cast<Seen*>(memory); }
  Span span(int64_t n) const {
    char* start = memory + bytes(queries, n);
    float* weights = reinterpret_cast<float*>(start);
    auto* rows = reinterpret_cast<ValueRows*>(weights + queries * kSpanKeys);
    auto* kept = reinterpret_cast<uint64_t*>(rows + 1);
    return {rows, weights, reinterpret_cast<float*>(kept + queries), kept};
  }

 private:
  static int64_t lines(int64_t bytes) { return round_up(bytes, kCacheLine); }
  static int64_t span_bytes(int queries) {
    return lines(sizeof(ValueRows) +
                 queries * ((kSpanKeys + 1) * sizeof(float) + sizeof(uint64_t)));
  }
};

// The memory of the tasks that run together.
struct Pool {
  char* memory;
  std::atomic<int64_t> used{0};
  std::vector<Scored> of_tasks;
};

class Worker : DecodingWorker {
 public:
  Worker(const Attention& op, const Microkernels& kernels, DecodingPlan& plan, Totals of_parts,
         Pool& pool, Executor& executor)
      : DecodingWorker(op, kernels, plan, of_parts, executor),
        pool_(pool),
        least_(plan.most_queries()) {}

  void score(int64_t index) {
    const Task task = task_at(index);
    begin(task);
    Scored& scored = pool_.of_tasks[index];
    const int64_t bytes = Scored::bytes(task.queries, ceil_div(walk_.most_keys(), kSpanKeys));
    scored = {pool_.memory + pool_.used.fetch_add(bytes, std::memory_order_relaxed), task.queries};
    Seen* seen = scored.seen();
    std::fill_n(seen, task.queries, Seen{});
    const Totals without_values{totals_.top, totals_.weight, nullptr, 0};
    for_each_span([&](const KeySpan& span, const KeySpan& next) {
      const Scored::Span own = scored.span(scored.spans++);
      weigh(task, span, reader_.keys_of(next), own.weights, without_values);
      own.rows->count = span.count;
      std::copy_n(span.values, kSpanKeys, own.rows->starts);
      std::copy_n(totals_.top, task.queries, own.tops);
      for (int n = 0; n < task.queries; ++n) {
        const uint64_t visible = span.visible[queries_[n].viewer];
        seen[n].keys += ~visible ? __builtin_popcountll(visible) : kSpanKeys;
      }
    });
    for (int n = 0; n < task.queries; ++n) seen[n].softmax = {totals_.top[n], totals_.weight[n]};
  }

  // Once all parts of its row have been scored.
  void read_values(int64_t index) {
    const Task task = task_at(index);
    const Scored& scored = pool_.of_tasks[index];
    clear_totals(task.queries);
    find_least_weights(task, &scored - task.part);
    const auto [rows, kept_rows] = drop_light_keys(task, scored);
    if (kept_rows > tuning::kMostGatheredValues * rows) {
      read_all(task, scored);
    } else {
      read_kept(task, scored);
    }
    finish(task);
  }

 private:
  // Up to kSpanKeys kept keys of one key head.
  struct Gathered {
    ValueRows rows;
    const float* weights[kSpanKeys];  // of the head's first query
    int head;
  };

  CacheReader::Stretch rows_of(const ValueRows& rows) const {
    return reader_.values_at(rows.starts, rows.count);
  }

  // Also sets each query's top to that of its whole row.
  void find_least_weights(const Task& task, const Scored* parts) {
    for (int n = 0; n < task.queries; ++n) {
      Seen whole{};
      for (int part = 0; part < task.parts; ++part) {
        whole.softmax.merge(parts[part].seen()[n].softmax);
        whole.keys += parts[part].seen()[n].keys;
      }
      totals_.top[n] = whole.softmax.top;
      least_[n] = whole.keys < tuning::kLeastDecodedKeys
                      ? 0
                      : kRoundingAllowance * op_.tolerance() * whole.softmax.sum / whole.keys;
    }
  }

  // Returns how many rows of values the task has, and how many of them some query keeps.
  std::pair<int64_t, int64_t> drop_light_keys(const Task& task, const Scored& scored) {
    int64_t rows = 0, kept_rows = 0, left_out = 0;
    for (int n = 0; n < task.queries; ++n) left_out += scored.seen()[n].keys;
    for (int64_t n = 0; n < scored.spans; ++n) {
      const Scored::Span span = scored.span(n);
      const KeptKeys kept =
          kernels_.decoding.drop({span.weights, span.tops, least_.data(), span.rows->count,
                                  task.key_heads, task.sharing, span.kept},
                                 totals_);
      rows += span.rows->count * task.key_heads;
      kept_rows += kept.rows;
      left_out -= kept.scores;
    }
    keys_left_out.fetch_add(std::max<int64_t>(left_out, 0), std::memory_order_relaxed);
    return {rows, kept_rows};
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

  Pool& pool_;
  std::vector<float> least_;  // a query drops the keys whose weights are at most this
};

// Adjacent tasks that have all the parts of their rows.
struct Wave {
  int64_t first, end, bytes;
};

// The weights of a large batch would outgrow the caches, so a few rows go at a time.
std::vector<Wave> waves_of(const Attention& op, const DecodingPlan& plan, int threads) {
  std::vector<Wave> waves;
  KeyWalk walk(op, plan.most_positions());
  for (size_t index = 0; index < plan.tasks().size(); index = waves.back().end) {
    const DecodingTask& task = plan.tasks()[index];
    const Sequence sequence(op, task.sequence, task.first_key_head * op.heads_per_key_head);
    walk.start(sequence);
    const int queries = task.key_heads * op.heads_per_key_head * sequence.queries.count;
    const int64_t bytes = Scored::bytes(queries, walk.most_keys() / kSpanKeys) +
                          task.parts * Scored::bytes(queries, 1);
    if (waves.empty() ||
        (waves.back().bytes >= threads * tuning::kWaveBytesPerThread &&
         waves.back().end - waves.back().first >= threads * tuning::kWaveTasksPerThread)) {
      waves.push_back({int64_t(index), int64_t(index), 0});
    }
    waves.back().end += task.parts;
    waves.back().bytes += bytes;
  }
  return waves;
}

}  // namespace

void decode_kept(const Attention& op, const InstructionSet& set, Executor& executor) {
  if (op.tolerance() == 0) return;
  DecodingPlan plan(op, executor.threads(), decodes_kept);
  if (plan.tasks().empty()) return;
  const std::vector<Wave> waves = waves_of(op, plan, executor.threads());
  int64_t bytes = 0;
  for (const Wave& wave : waves) bytes = std::max(bytes, wave.bytes);
  Pool pool{executor.scratch<char>(bytes), {}, std::vector<Scored>(plan.tasks().size())};
  ask_for_huge_pages(pool.memory, bytes);

  const Microkernels& kernels = decoding_kernels(op, set);
  const Totals of_parts = allocate_totals(op, kernels, plan.kept_totals(), executor);
  std::deque<Worker> workers;
  for (const Wave& wave : waves) {
    pool.used = 0;
    for (const auto stage : {&Worker::score, &Worker::read_values}) {
      const int64_t tasks = wave.end - wave.first;
      size_t hired = 0;
      parallel_for(executor, tasks, plan.work() * tasks / plan.tasks().size(), [&] {
        if (hired == workers.size())
          workers.emplace_back(op, kernels, plan, of_parts, pool, executor);
        return [&, worker = &workers[hired++]](int64_t n) { (worker->*stage)(wave.first + n); };
      });
    }
  }
}

}  // namespace blocksparse::cpu
