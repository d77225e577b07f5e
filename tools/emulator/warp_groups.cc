#include "emulator/warp_groups.h"

#include <algorithm>
#include <vector>

#include "emulator/descriptors.h"
#include "emulator/device.h"
#include "emulator/lane_maps.h"
#include "emulator/numbers.h"
#include "emulator/shared_memory.h"

namespace emulator {
namespace {

constexpr int kGroupWarps = 4, kDepth = 16, kMostColumns = 256, kChunk = 8;
constexpr uint32_t kPendingBits = 0x7fc0ffee;  // a NaN that no arithmetic gives

// Sums on their way into one array of registers.
struct Pending {
  float* registers[kWarp];
  std::vector<float> values;  // lane by lane
  bool is_in_closed_batch = false;
};

struct WarpState {
  bool is_open = false;
  std::vector<Pending> pending;
  std::vector<int> chunks;         // of shared memory, that those read
  std::vector<uint64_t> launched;  // descriptors, since the last barrier
};

WarpState states[kMaxThreads / kWarp];

// What each lane brings to an instruction.
struct Lane {
  int warp;
  GroupProduct product;
};

const Lane& lane_of(void* const* lanes, int lane) { return *static_cast<const Lane*>(lanes[lane]); }

float value_of(uint16_t bits, blocksparse::DType dtype) {
  return dtype == blocksparse::DType::kFloat16 ? from_float16(bits) : float_of_bits(bits << 16);
}

// Calls put(outer, depth, value) for `count` rows of a left operand, or columns of a right one.
template <class Put>
void read_operand(const Lane& lane, uint64_t descriptor, bool is_transposed, int first, int count,
                  Put put) {
  if (!has_wide_swizzle(descriptor)) fault("a descriptor names another swizzle");
  for (int outer = 0; outer < count; outer += is_transposed ? kChunk : 1) {
    for (int depth = 0; depth < kDepth; depth += is_transposed ? 1 : kChunk) {
      const int address = described_address(descriptor, is_transposed, first + outer, depth);
      uint16_t chunk[kChunk];
      std::memcpy(chunk, lend_chunk(address), sizeof chunk);
      states[lane.warp].chunks.push_back(address);
      for (int n = 0; n < kChunk; ++n)
        put(outer + n * is_transposed, depth + n * !is_transposed,
            value_of(chunk[n], lane.product.dtype));
    }
  }
}

Pending& pending_for(void* const* lanes) {
  const auto& [warp, product] = lane_of(lanes, 0);
  for (Pending& pending : states[warp].pending) {
    if (pending.registers[0] == product.c) return pending;
  }
  Pending& pending = states[warp].pending.emplace_back();
  for (int lane = 0; lane < kWarp; ++lane) {
    float* c = pending.registers[lane] = lane_of(lanes, lane).product.c;
    pending.values.insert(pending.values.end(), c, c + product.columns / 2);
    std::fill_n(c, product.columns / 2, float_of_bits(kPendingBits));
  }
  return pending;
}

void multiply(void* const* lanes) {
  const Lane& first = lane_of(lanes, 0);
  const GroupProduct& product = first.product;
  WarpState& state = states[first.warp];
  if (settings().compute_capability != 9) fault("this chip has no wgmma");
  if (!state.is_open) fault("a product starts without a fence for its registers");
  state.launched.insert(state.launched.end(), {product.left, product.right});

  double a[16][kDepth], b[kDepth][kMostColumns];
  for (int lane = 0; lane < kWarp; ++lane) {
    const GroupProduct& own = lane_of(lanes, lane).product;
    if (own.left != product.left || own.right != product.right)
      fault("lanes differ in a descriptor");
    for (int value = 0; own.held && value < 8; ++value) {
      const Element at = left_element(lane, value, 2);
      a[at.row][at.column] = value_of(own.held[value / 2] >> value % 2 * 16, own.dtype);
    }
  }
  if (!product.held) {
    read_operand(first, product.left, false, first.warp % kGroupWarps * 16, 16,
                 [&](int row, int depth, float x) { a[row][depth] = x; });
  }
  read_operand(first, product.right, product.held, 0, product.columns,
               [&](int column, int depth, float x) { b[depth][column] = x; });

  double c[16][kMostColumns];
  for (int i = 0; i < 16; ++i) {
    for (int first_column = 0; first_column < product.columns; first_column += 8) {
      double sums[8] = {};
      for (int k = 0; k < kDepth; ++k) {
        for (int j = 0; j < 8; ++j) sums[j] += a[i][k] * b[k][first_column + j];
      }
      std::copy_n(sums, 8, c[i] + first_column);
    }
  }
  Pending& pending = pending_for(lanes);
  pending.is_in_closed_batch = false;
  float* sum = pending.values.data();
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int value = 0; value < product.columns / 2; ++value, ++sum) {
      const Element at = group_sum_element(lane, value);
      *sum = truncated((product.adds ? *sum : 0) + c[at.row][at.column]);
    }
  }
  ++counters().matrix_instructions;
  counters().matrix_flops += 2 * 16 * product.columns * kDepth;
}

void deliver(WarpState& state) {
  for (const Pending& pending : state.pending) {
    if (!pending.is_in_closed_batch) fault("a wait leaves out a product whose batch is not closed");
    const float* value = pending.values.data();
    for (float* c : pending.registers) {
      for (size_t n = 0; n < pending.values.size() / kWarp; ++n) {
        if (bits_of_float(c[n]) != kPendingBits)
          fault("a sum is changed before the wait for its product");
        c[n] = *value++;
      }
    }
  }
  for (int address : state.chunks) return_chunk(address);
  state.pending.clear();
  state.chunks.clear();
}

void open(WarpState& state) { state.is_open = true; }

void close(WarpState& state) {
  state.is_open = false;
  for (Pending& pending : state.pending) pending.is_in_closed_batch = true;
}

template <void (*kChange)(WarpState&)>
void change_state(Site site) {
  Lane lane{thread_index() / kWarp, {}};
  run_with_warp([](void* const* lanes) { kChange(states[lane_of(lanes, 0).warp]); }, &lane, site);
}

}  // namespace

void wgmma(GroupProduct product, Site site) {
  Lane lane{thread_index() / kWarp, product};
  run_with_warp(multiply, &lane, site);
}

void open_batch(Site site) { change_state<open>(site); }
void close_batch(Site site) { change_state<close>(site); }
void wait_for_batches(Site site) { change_state<deliver>(site); }

void reset_warp_groups() {
  for (WarpState& state : states) state = {};
}

void require_same_products(int warps, bool has_ended) {
  for (int warp = 0; warp < warps; ++warp) {
    const WarpState& state = states[warp];
    if (state.launched != states[warp ^ 1].launched || state.launched != states[warp ^ 2].launched)
      fault("the warps of a group make different products");
    if (has_ended && !state.pending.empty()) fault("the kernel ends before the wait for a product");
  }
  for (int warp = 0; warp < warps; ++warp) states[warp].launched.clear();
}

}  // namespace emulator
