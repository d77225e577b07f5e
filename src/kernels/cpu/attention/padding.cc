#include "kernels/cpu/attention/padding.h"

#include <algorithm>
#include <cstring>

namespace blocksparse::cpu {
namespace {

// Calls visit(first row, count), with the rows of all samples counted through.
template <class Visit>
void for_each_padded_run(const Attention& op, const Side& side, Visit visit) {
  for (int64_t sample = 0; op.may_have_padding() && sample < op.batch; ++sample) {
    const auto [begin, end] = side.padding(sample, op.sequences);
    visit(sample * side.rows + begin, end - begin);
  }
}

// Outputs are contiguous.
void zero_rows(const Dense& output, int64_t first, int64_t count) {
  const int64_t bytes = output.heads * output.size * size_of(output.elements.dtype);
  if (count > 0) std::memset(output.elements.plus_bytes(first * bytes).data, 0, count * bytes);
}

}  // namespace

void write_padding(const Attention& op) {
  for_each_padded_run(op, op.q_side, [&](int64_t first, int64_t count) {
    zero_rows(op.out, first, count);
    std::fill_n(op.lse + first * op.q.heads, count * op.q.heads, -kInfinity);
  });
}

void write_padding(const AttentionGrad& grad) {
  const Attention& op = grad.forward;
  for_each_padded_run(op, op.q_side, [&](int64_t first, int64_t count) {
    zero_rows(grad.dq, first, count);
    std::fill_n(grad.d_scale + first * op.q.heads, count * op.q.heads, 0.f);
  });
  for_each_padded_run(op, op.k_side, [&](int64_t first, int64_t count) {
    zero_rows(grad.dk, first, count);
    zero_rows(grad.dv, first, count);
  });
}

}  // namespace blocksparse::cpu
