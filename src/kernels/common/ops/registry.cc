// The list of all ops.
#include "kernels/common/core/error.h"
#include "kernels/common/ops/attention.h"
#include "kernels/common/ops/chain.h"
#include "kernels/common/ops/merge.h"

namespace blocksparse {

const std::vector<Op>& all_ops() {
  // Never destroyed: a framework's threads may still run ops while the process exits.
  static const auto* ops = [] {
    auto* all = new std::vector<Op>(chain_ops());
    for (const Op& op : attention_ops()) all->push_back(op);
    for (const Op& op : merge_ops()) all->push_back(op);
    return all;
  }();
  return *ops;
}

const Op& op_named(std::string_view name) {
  for (const Op& op : all_ops()) {
    if (op.name == name) return op;
  }
  fail(ErrorCode::kBadValue, "there is no op named ", name);
}

}  // namespace blocksparse
