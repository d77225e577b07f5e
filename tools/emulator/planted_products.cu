// A product of a warp group with one known fault, to show that the emulator finds it.
#include "emulator/planted.h"
#include "kernels/cuda/attention/hopper/descriptor.h"
#include "kernels/cuda/attention/hopper/ptx.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/primitives/sums.h"
#include "kernels/cuda/primitives/tile.h"

namespace emulator {
namespace {

using namespace blocksparse::cuda;

constexpr int kRows = 64, kRowBytes = 256, kSize = kRowBytes / 2;

// Multiplies a matrix [kRows, kSize] in bfloat16 by its transpose.
struct Gram {
  static constexpr int kThreads = 128, kResident = 1;

  const char* input;
  float* output;
  std::string_view fault;

  template <class Order>
  void copy() const {
    for (int at = thread_index() * kChunkBytes; at < kRows * kRowBytes;
         at += kThreads * kChunkBytes) {
      const Tile<kRowBytes, Order> tile{shared_address(0)};
      blocksparse::cuda::copy_async<kChunkBytes>(tile.address(at / kRowBytes, at % kRowBytes),
                                                 input + at, true);
    }
  }

  uint64_t descriptor(int byte) const {
    const uint64_t right = hopper::Descriptor<kRowBytes>(shared_address(0)).at(0, byte);
    if (fault == "wrong stride") return right - (uint64_t{1024 / 16} << 32);
    if (fault == "wrong start") return right + 1024 / 16;
    return fault == "wrong swizzle" ? right ^ uint64_t{3} << 62 : right;
  }

  void operator()(blocksparse::HeadTask) const {
    fault == "wrong order" ? copy<RowOrder>() : copy<SpanOrder>();
    if (fault == "fence before the copies arrive") hopper::publish_shared();
    wait_for_copies();
    if (fault != "missing fence" && fault != "fence before the copies arrive")
      hopper::publish_shared();
    sync_threads();
    Sums<kRows> sums;
    if (fault != "missing fence for registers") hopper::open_batch();
    for (int byte = 0; byte < kRowBytes && !(fault == "idle warp" && warp_index() == 2); byte += 32)
      hopper::wgmma<blocksparse::BFloat16, true>(sums.at, descriptor(byte), descriptor(byte));
    if (fault != "missing commit") hopper::close_batch();
    if (fault == "sum changed before the wait") sums.at[0][0] = 0;
    if (fault == "tile changed before the wait") store_shared(shared_address(0), 0);
    if (fault != "missing wait" && fault != "late wait") hopper::wait_for_batches();
    sums.for_each_cell([&](Cell cell) {
      const int row = 16 * warp_index() + 8 * cell.half + quad_index();
      store_global(output + row * kRows + 8 * cell.unit + cell.column_in_unit(), sums[cell]);
    });
    if (fault == "late wait") hopper::wait_for_batches();
  }
};

}  // namespace

std::vector<float> run_planted_product(const std::array<uint16_t, kRows * kSize>& matrix,
                                       const std::string& fault) {
  std::vector<float> values(kRows * kRows);
  const Buffer input("input", kRows * kRowBytes, matrix.data(), false);
  const Buffer output("output", 4 * values.size(), nullptr, true);
  const Gram kernel{static_cast<char*>(input.data()), static_cast<float*>(output.data()), fault};
  blocksparse::cuda::launch(kernel, {1, 1, 1}, 2 * kRows * kRowBytes, {});
  output.copy_to(values.data());
  return values;
}

}  // namespace emulator
