// A value for each of a warp's 32 lanes.
#pragma once

#include <array>
#include <cstdint>

namespace machine {

constexpr int kLanes = 32;

template <class T>
using Each = std::array<T, kLanes>;
using Words = Each<uint32_t>;

using Mask = uint32_t;  // a bit for each lane
constexpr Mask kAllLanes = ~0u;

// Calls `function` with each lane's arguments.
template <class Function, class... T>
auto each(Function function, const Each<T>&... arguments) {
  Each<decltype(function(arguments[0]...))> results;
  for (int lane = 0; lane < kLanes; ++lane) results[lane] = function(arguments[lane]...);
  return results;
}

template <class T>
Each<T> same(T x) {
  return each([x] { return x; });
}

inline Words lane_numbers() {
  return each([lane = 0u]() mutable { return lane++; });
}

// As 0 or 1.
inline Words spread(Mask mask) {
  return each([mask](uint32_t lane) { return mask >> lane & 1; }, lane_numbers());
}

template <class Test, class... T>
Mask where(Test test, const Each<T>&... arguments) {
  Mask mask = 0;
  for (int lane = 0; lane < kLanes; ++lane) mask |= Mask{bool(test(arguments[lane]...))} << lane;
  return mask;
}

inline int first_lane(Mask mask) { return __builtin_ctz(mask); }

template <class Body>
void for_lanes(Mask mask, Body body) {
  for (; mask; mask &= mask - 1) body(first_lane(mask));
}

}  // namespace machine
