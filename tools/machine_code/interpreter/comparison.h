// What the comparisons of integers and of floats have in common.
#pragma once

#include "machine_code/interpreter/warp.h"

namespace machine {

// By the first two letters of `relation`.
template <class T>
Mask compare(std::string_view relation, const Each<T>& x, const Each<T>& y) {
  relation = relation.substr(0, 2);
  if (relation == "LT") return where(std::less<T>(), x, y);
  if (relation == "LE") return where(std::less_equal<T>(), x, y);
  if (relation == "GT") return where(std::greater<T>(), x, y);
  if (relation == "GE") return where(std::greater_equal<T>(), x, y);
  return where(std::equal_to<T>(), x, y) ^ (relation == "NE" ? kAllLanes : 0);
}

// Joins the result, and its opposite, with the fifth operand into the first two.
inline void set_predicates(Warp& warp, const Instruction& in, Mask result) {
  const auto join = [&in, other = warp.flag(in[4])](Mask own) {
    return in.has("AND") ? own & other : in.has("OR") ? own | other : own ^ other;
  };
  warp.set_flag(in[0], join(result));
  warp.set_flag(in[1], join(~result));
}

template <class T>
Each<T> choose(Mask takes_first, const Each<T>& first, const Each<T>& second) {
  return each([](uint32_t takes, T x, T y) { return takes ? x : y; }, spread(takes_first), first,
              second);
}

}  // namespace machine
