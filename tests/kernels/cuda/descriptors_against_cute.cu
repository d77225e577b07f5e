// Counts where our tiles and descriptors for `wgmma`, and the emulator's reading of those, differ
// from NVIDIA's. It runs on the host.
#include <cstdio>
#include <cute/tensor.hpp>

#include "emulator/descriptors.h"
#include "kernels/cuda/attention/hopper/descriptor.h"

namespace {

using namespace cute;

constexpr int kRows = 64;
int compared = 0, different = 0;

void expect(uint64_t got, uint64_t want) {
  ++compared;
  different += got != want;
}

// A tile of kRows by kSize, as the operand of each product over a depth of 16. If kTransposed, the
// depth runs down its columns, and CuTe indexes it by (column, row).
template <int kSize, bool kTransposed>
void compare() {
  constexpr auto kMajor = kTransposed ? GMMA::Major::MN : GMMA::Major::K;
  constexpr int kOuter = kTransposed ? kSize : kRows, kDeep = kTransposed ? kRows : kSize;
  alignas(1024) static half_t memory[kRows * kSize];
  // The spans of 8 rows follow each other, and then come the next rows.
  using Order = std::conditional_t<kTransposed, Step<_1, _2>, Step<_2, _1>>;
  const auto tile =
      make_tensor(make_smem_ptr(memory), tile_to_shape(GMMA::Layout_SW128_Atom<half_t, kMajor>{},
                                                       Shape<Int<kOuter>, Int<kDeep>>{}, Order{}));
  const blocksparse::cuda::hopper::Descriptor<2 * kSize> ours(0);
  for (int first = 0; first < kDeep; first += 16) {
    const auto part = local_tile(tile, Shape<Int<kOuter>, _16>{}, make_coord(0, first / 16));
    const uint64_t descriptor = kTransposed ? ours.at(first, 0) : ours.at(0, 2 * first);
    // On the host CuTe has no address to put in. The leading stride counts only between spans.
    const uint64_t fields = ~uint64_t{0} << (kTransposed && kSize > 64 ? 16 : 32);
    expect(descriptor & fields, GMMA::make_gmma_desc<kMajor>(part).desc_ & fields);
    for (int outer = 0; outer < kOuter; ++outer) {
      for (int depth = 0; depth < 16; ++depth) {
        expect(emulator::described_address(descriptor, kTransposed, outer, depth),
               2 * (&part(outer, depth) - memory));
      }
    }
  }
}

}  // namespace

int main() {
  compare<64, false>();
  compare<128, false>();
  compare<64, true>();
  compare<128, true>();
  std::fprintf(stderr, "%d compared, %d different\n", compared, different);
}
