// The fused op's table `row_groups`, checked as far as a call reads it.
#pragma once

#include <vector>

#include "kernels/common/attention/attention.h"

namespace blocksparse::cpu {

class RowGroups {
 public:
  // Throws unless each row of the layout is a member of one group.
  explicit RowGroups(const Attention& op);

  uint32_t group_of(int row) const { return group_of_row_[row]; }
  // Throws unless the group has the same members in each head, and sound entries.
  void check(uint32_t group);

 private:
  const Attention& op_;
  std::vector<uint32_t> group_of_row_;
  std::vector<bool> is_checked_;  // those made for this call need no check
};

}  // namespace blocksparse::cpu
