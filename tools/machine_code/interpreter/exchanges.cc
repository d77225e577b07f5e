// Votes, shuffles and reductions across a warp's lanes.
#include "machine_code/interpreter/opcodes.h"

namespace machine {
namespace {

void vote(Warp& warp, const Instruction& in) {
  const Mask votes = warp.flag(in[-1]) & warp.active;
  if (in.size() == 3) warp.set(in[0], same(votes));
  warp.set_flag(in[-2], (in.has("ANY") ? votes != 0 : votes == warp.active) ? kAllLanes : 0);
}

// The compiler also shuffles among some lanes, to join their atomic additions.
void shuffle(Warp& warp, const Instruction& in) {
  const Words values = warp.word(in[2]), distances = warp.word(in[3]), limits = warp.word(in[4]);
  const bool is_butterfly = in.has("BFLY"), is_indexed = in.has("IDX"), is_up = in.has("UP");
  Words results;
  Mask valid = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int by = distances[lane] & 31, segment = limits[lane] >> 8 & 31;
    const int bound = (lane & segment) | (limits[lane] & 31 & ~segment);
    const int source = is_butterfly ? lane ^ by
                       : is_indexed ? (lane & segment) | (by & ~segment)
                       : is_up      ? lane - by
                                    : lane + by;
    const bool is_valid = is_up ? source >= bound : source <= bound;
    if (is_valid && warp.active >> lane & 1 && !(warp.active >> source & 1))
      fault("lane ", lane, " reads lane ", source, ", which takes no part");
    results[lane] = values[is_valid ? source : lane];
    valid |= Mask{is_valid} << lane;
  }
  warp.set(in[1], results);
  warp.set_flag(in[0], valid);
}

void reduce(Warp& warp, const Instruction& in) {
  const Each<int64_t> values = warp.number(in[1], !in.has("S32"));
  int64_t total = values[first_lane(warp.active)];
  for_lanes(warp.active & (warp.active - 1), [&](int lane) {
    const int64_t x = values[lane];
    total = in.has("SUM")   ? total + x
            : in.has("MIN") ? std::min(total, x)
            : in.has("MAX") ? std::max(total, x)
            : in.has("OR")  ? total | x
            : in.has("XOR") ? total ^ x
                            : total & x;
  });
  warp.set(in[0], same(total));
}

}  // namespace

Opcodes exchange_opcodes() {
  return {
      {"VOTE VOTEU", vote, "ANY ALL"},
      {"SHFL", shuffle, "BFLY IDX UP DOWN"},
      {"REDUX", reduce, "SUM MIN MAX OR XOR S32"},
  };
}

}  // namespace machine
