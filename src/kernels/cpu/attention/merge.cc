// The join of two results, and its gradient. A task is a run of rows that fits the L1 cache.
#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/runtime/parallel.h"

namespace blocksparse::cpu {
namespace {

constexpr int kRows = 32;

struct MergedRows {
  int64_t first, count, size;
  float of_a[kRows], of_b[kRows], lse[kRows];

  MergedRows(const MergedParts& op, const InstructionSet& set, int64_t first)
      : first(first), count(std::min<int64_t>(kRows, op.rows - first)), size(op.size) {
    float lse_b[kRows];
    for (int64_t r = 0, row = op.row_of_lse_b(first); r < count; ++r) {
      lse_b[r] = op.lse_b[row];
      if (++row == op.rows_of_lse_b) row = 0;
    }
    set.kernels->shares(op.lse_a + first, lse_b, count, of_a, of_b, lse);
  }

  // Has no data if the tensor has none.
  Patch in(Elements tensor) const {
    return {tensor.data ? tensor + first * size : tensor, size, count, size};
  }
};

template <class Body>
void for_each_run(const MergedParts& op, const InstructionSet& set, Executor& executor, Body body) {
  constexpr double kWorkPerElement = 16;  // in multiply-adds, since memory sets the pace
  parallel_for(executor, ceil_div(op.rows, kRows), kWorkPerElement * op.rows * op.size,
               [&] { return [&](int64_t task) { body(MergedRows(op, set, task * kRows)); }; });
}

}  // namespace

// `out` and `lse` may be the memory of `out_a` and `lse_a`.
void run(const Merge& op, const InstructionSet& set, Executor& executor) {
  for_each_run(op, set, executor, [&](const MergedRows& rows) {
    std::copy_n(rows.lse, rows.count, op.lse + rows.first);
    set.kernels->weighted_sum(rows.in(op.out_a), rows.of_a, rows.in(op.out_b), rows.of_b,
                              rows.in(op.out));
  });
}

void run(const MergeGrad& op, const InstructionSet& set, Executor& executor) {
  for_each_run(op, set, executor, [&](const MergedRows& rows) {
    const Patch d_out = rows.in(op.d_out);
    set.kernels->weighted_sum(d_out, rows.of_a, {}, nullptr, rows.in(op.d_out_a));
    if (op.d_out_b.data)
      set.kernels->weighted_sum(d_out, rows.of_b, {}, nullptr, rows.in(op.d_out_b));
    if (!op.d_lse_a) return;
    float dots_a[kRows] = {}, dots_b[kRows] = {};
    if (op.out_a.data) set.kernels->row_dots(rows.in(op.out_a), d_out, dots_a);
    if (op.out_b.data) set.kernels->row_dots(rows.in(op.out_b), d_out, dots_b);
    for (int64_t r = 0, row = rows.first; r < rows.count; ++r, ++row) {
      const Shares shares{rows.of_a[r], rows.of_b[r], rows.lse[r]};
      const float through_out = shares.through_out(dots_a[r] - dots_b[r]);
      op.d_lse_a[row] = shares.a * op.d_lse[row] + through_out;
      op.d_lse_b[row] = shares.b * op.d_lse[row] - through_out;
    }
  });
}

}  // namespace blocksparse::cpu
