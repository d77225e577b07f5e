#include "kernels/cuda/attention/slots.h"

#include "kernels/cuda/launch.h"
#include "kernels/cuda/primitives/piece.h"

namespace blocksparse::cuda {
namespace {

// A task takes some slots of one tensor, and a warp one slot at a time.
struct CopyKernel {
  static constexpr int kThreads = 128, kResident = 8, kSlotsPerTask = 16, kMostCopies = 7;

  SlotCopies::Copy copies[kMostCopies];
  bool is_to_slots;

  BS_DEVICE void operator()(HeadTask task) const {
    const auto& [of_tokens, of_slots, tokens, spare] = copies[task.head];
    const uint32_t size = of_slots.size, pieces = (size + 7) / 8;
    for (int n = warp_index(); n < kSlotsPerTask; n += kThreads / 32) {
      const int slot = task.part * kSlotsPerTask + n;
      if (slot >= of_slots.axis.length) return;
      const uint32_t token = load_global<uint32_t>(tokens + slot);
      const bool has_token = token < static_cast<uint32_t>(of_tokens.axis.length);
      for (uint32_t at = lane_index(); at < of_slots.heads * pieces; at += 32) {
        const uint32_t head = at / pieces, column = at % pieces * 8;
        const auto piece = [&](const Dense& dense, uint32_t row) {
          return Piece{dense.rows(task.sample, head).at(row) + column, int(size - column)};
        };
        Eight x;
        for (float& value : x.at) value = spare;
        if (has_token) x = load(is_to_slots ? piece(of_tokens, token) : piece(of_slots, slot));
        if (has_token || is_to_slots)
          store(is_to_slots ? piece(of_slots, slot) : piece(of_tokens, token), x);
      }
    }
  }
};

// For one side: which slots have a real token, and their segments. Any pointer may be null.
struct FlagKernel {
  static constexpr int kThreads = 128, kResident = 8;

  const uint32_t* tokens;
  int rows, slots;
  const uint8_t* mask;
  const int64_t* segments;
  uint8_t* mask_of_slots;
  int64_t* segments_of_slots;

  BS_DEVICE void operator()(HeadTask task) const {
    const int slot = task.part * kThreads + thread_index();
    if (slot >= slots) return;
    const uint32_t token = load_global<uint32_t>(tokens + slot);
    const bool has_token = token < static_cast<uint32_t>(rows);
    const int64_t from = task.sample * rows + token, to = task.sample * slots + slot;
    if (mask_of_slots)
      store_global<uint8_t>(mask_of_slots + to,
                            has_token && (!mask || load_global<uint8_t>(mask + from)));
    if (segments_of_slots)
      store_global<int64_t>(segments_of_slots + to,
                            has_token ? load_global<int64_t>(segments + from) : 0);
  }
};

void copy(const std::vector<SlotCopies::Copy>& copies, bool is_to_slots, int64_t batch,
          const Stream& stream) {
  CopyKernel kernel{{}, is_to_slots};
  int64_t count = 0, slots = 0;
  for (const SlotCopies::Copy& one : copies) {
    kernel.copies[count++] = one;
    slots = std::max<int64_t>(slots, one.of_slots.axis.length);
  }
  launch(kernel, {batch, count, ceil_div(slots, kernel.kSlotsPerTask)}, 0, stream);
}

}  // namespace

Attention SlotCopies::shared_part(Role of_results) {
  Attention op = op_;
  op.q = of_queries(op_.q, Role::kInput);
  op.k = of_keys(op_.k, Role::kInput);
  op.v = of_keys(op_.v, Role::kInput);
  op.out = of_queries(op_.out, of_results);
  op.lse = per_query(op_.lse, of_results, -kInfinity);  // so a spare query has no weights
  op.q_side.rows = op.q_side.limit = op.queries.length;
  op.k_side.rows = op.k_side.limit = op.keys.length;
  copy_flags(op);
  return op;
}

Attention SlotCopies::in_slots(const Attention&) { return shared_part(Role::kOutput); }

AttentionGrad SlotCopies::in_slots(const AttentionGrad& grad) {
  AttentionGrad other = grad;
  other.forward = shared_part(Role::kInput);
  other.d_out = of_queries(grad.d_out, Role::kInput);
  other.d_lse = per_query(grad.d_lse, Role::kInput);
  other.dq = of_queries(grad.dq, Role::kOutput);
  other.dk = of_keys(grad.dk, Role::kOutput);
  other.dv = of_keys(grad.dv, Role::kOutput);
  other.d_scale = per_query(grad.d_scale, Role::kOutput);
  return other;
}

BiasGrad SlotCopies::in_slots(const BiasGrad& grad) {
  return {shared_part(Role::kInput), of_queries(grad.d_out, Role::kInput),
          per_query(grad.d_lse, Role::kInput), grad.d_bias};
}

void SlotCopies::copy_inputs() const { copy(inputs_, true, op_.batch, stream_); }
void SlotCopies::copy_outputs() const { copy(outputs_, false, op_.batch, stream_); }

Dense SlotCopies::of_queries(const Dense& dense, Role role, float spare) {
  return add(dense, op_.queries, op_.q_order, role, spare);
}

Dense SlotCopies::of_keys(const Dense& dense, Role role) {
  return add(dense, op_.keys, op_.k_order, role, 0);
}

// For float32 [batch, q_len, heads].
float* SlotCopies::per_query(const float* values, Role role, float spare) {
  const Elements elements{const_cast<float*>(values), DType::kFloat32};
  const Dense dense = Dense::contiguous(elements, op_.q.axis, 1, op_.q.heads);
  return static_cast<float*>(of_queries(dense, role, spare).elements.data);
}

Dense SlotCopies::add(const Dense& dense, const Axis& slots, const Order& order, Role role,
                      float spare) {
  Dense of_slots = Dense::contiguous(dense.elements, slots, dense.heads, dense.size);
  of_slots.elements.data = stream_.workspace<char>(op_.batch * of_slots.sample_bytes);
  (role == Role::kInput ? inputs_ : outputs_).push_back({dense, of_slots, order.tokens, spare});
  return of_slots;
}

// The slots always have a key mask, which hides those of the keys that the input lacks.
void SlotCopies::copy_flags(Attention& in_slots) const {
  const auto run = [&](FlagKernel kernel) {
    if (kernel.segments)
      kernel.segments_of_slots = stream_.workspace<int64_t>(op_.batch * kernel.slots);
    launch(kernel, {op_.batch, 1, ceil_div(kernel.slots, kernel.kThreads)}, 0, stream_);
    return kernel.segments_of_slots;
  };
  uint8_t* key_mask = stream_.workspace<uint8_t>(op_.batch * op_.keys.length);
  in_slots.key_mask = key_mask;
  in_slots.k_segments = run({op_.k_order.tokens, op_.k.axis.length, op_.keys.length, op_.key_mask,
                             op_.k_segments, key_mask, nullptr});
  // Without keys there are no segments of theirs, and nothing for the queries' to hide.
  in_slots.q_segments = !in_slots.k_segments || !op_.q_segments
                            ? nullptr
                            : run({op_.q_order.tokens, op_.q.axis.length, op_.queries.length,
                                   nullptr, op_.q_segments, nullptr, nullptr});
}

}  // namespace blocksparse::cuda
