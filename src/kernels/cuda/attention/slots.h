// Serves a reordered call with the kernels of the plain order: its rows are copied into their
// slots in workspace, and its results back to their tokens.
#pragma once

#include <vector>

#include "kernels/common/attention/attention.h"
#include "kernels/cuda/run.h"

namespace blocksparse::cuda {

class SlotCopies {
 public:
  SlotCopies(const Attention& op, const Stream& stream) : op_(op), stream_(stream) {}

  // The same calls, on tensors that have a row for each slot.
  Attention in_slots(const Attention& op);
  AttentionGrad in_slots(const AttentionGrad& grad);
  BiasGrad in_slots(const BiasGrad& grad);

  // Before and after the call on the slots.
  void copy_inputs() const;
  void copy_outputs() const;

  struct Copy {
    Dense of_tokens, of_slots;
    const uint32_t* tokens;
    float spare;  // an input's value in a slot that has no token
  };

 private:
  enum class Role { kInput, kOutput };

  Attention shared_part(Role of_results);  // which are `out` and `lse`
  Dense of_queries(const Dense& dense, Role role, float spare = 0);
  Dense of_keys(const Dense& dense, Role role);
  float* per_query(const float* values, Role role, float spare = 0);
  Dense add(const Dense& dense, const Axis& slots, const Order& order, Role role, float spare);
  void copy_flags(Attention& in_slots) const;

  const Attention& op_;
  const Stream& stream_;
  std::vector<Copy> inputs_, outputs_;
};

}  // namespace blocksparse::cuda
