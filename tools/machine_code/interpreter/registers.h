// A warp's registers, and the claims of the HGMMAs that are still at work on them.
#pragma once

#include <bitset>

#include "machine_code/interpreter/fault.h"
#include "machine_code/interpreter/instruction.h"
#include "machine_code/interpreter/lanes.h"

namespace machine {

struct RegisterRange {
  int first = 0, count = 0;
  int end() const { return first + count; }
};

class Registers {
 public:
  Registers() {
    values_.fill(same(~0u));  // NaN
    values_[kZeroRegister] = same(0u);
    unfenced_.set();
  }

  const Words& read(int index) const {
    if (claims_.at(index).as_sum) fault("it reads R", index, " between an HGMMA and its wait");
    return values_[index];
  }

  // A uniform register is kept for each lane too.
  void write(int index, const Words& value, Mask lanes) {
    if (index == kZeroRegister) return;
    if (claims_.at(index).as_sum || claims_[index].as_operand) {
      fault("it changes R", index, " between an HGMMA and its wait");
    }
    unfenced_[index] = true;
    if (index >= kFirstUniform) {
      values_[index] = same(value[first_lane(lanes)]);
    } else if (lanes == kAllLanes) {
      values_[index] = value;
    } else {
      for_lanes(lanes, [&](int lane) { values_[index][lane] = value[lane]; });
    }
  }

  // For `wgmma.fence`.
  void fence() { unfenced_.reset(); }

  // The accumulators, which HGMMAs of one shape may share without a wait.
  Words* claim(RegisterRange sums, RegisterRange operand) {
    for (int index = operand.first; index < operand.end(); ++index) ++fenced(index).as_operand;
    for (int index = sums.first; index < sums.end(); ++index) {
      Claims& claims = fenced(index);
      const bool is_alike = claims.sums.first == sums.first && claims.sums.count == sums.count;
      if (claims.as_operand || (claims.as_sum && !is_alike)) {
        fault("it changes R", index, " between another HGMMA and its wait");
      }
      ++claims.as_sum;
      claims.sums = sums;
    }
    return &values_[sums.first];
  }

  void release(RegisterRange sums, RegisterRange operand) {
    for (int index = operand.first; index < operand.end(); ++index) --claims_[index].as_operand;
    for (int index = sums.first; index < sums.end(); ++index) --claims_[index].as_sum;
  }

 private:
  struct Claims {
    int as_sum = 0, as_operand = 0;
    RegisterRange sums;  // that this one is among
  };

  Claims& fenced(int index) {
    if (unfenced_.test(index))
      fault("it uses R", index, " with no wgmma.fence since it was written");
    return claims_[index];
  }

  std::array<Words, kRegisters> values_;
  std::array<Claims, kRegisters> claims_;
  std::bitset<kRegisters> unfenced_;
};

}  // namespace machine
