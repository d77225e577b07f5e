// The tensor cores: HMMA is `mma.sync`, and HGMMA is `wgmma.mma_async`.
#include "emulator/numbers.h"
#include "machine_code/interpreter/descriptor.h"
#include "machine_code/interpreter/opcodes.h"

namespace machine {
namespace {

// A warp multiplies 16 rows with up to 256 columns. Either operand is [rows or columns, depth].
constexpr int kRows = 16, kMostColumns = 256, kDepth = 16;
using Line = std::array<float, kDepth>;

float widen(uint16_t bits, bool is_bfloat) {
  return is_bfloat ? emulator::float_of_bits(uint32_t{bits} << 16) : emulator::from_float16(bits);
}

// Lane 4 r + t has word t of line r.
void read_fragment(const Words& words, const Instruction& in, Line* lines, int step) {
  const bool is_tf32 = in.has("TF32"), is_bfloat = in.has("BF16");
  for (int lane = 0; lane < kLanes; ++lane) {
    float* to = &lines[lane / 4][8 * step + 2 * (lane % 4)];
    to[0] = is_tf32 ? emulator::float_of_bits(words[lane] & emulator::kTf32Bits)
                    : widen(words[lane], is_bfloat);
    to[1] = is_tf32 ? 0 : widen(words[lane] >> 16, is_bfloat);
  }
}

void read_left(const Warp& warp, const Instruction& in, Line* lines, int steps) {
  for (int n = 0; n < 2 * steps; ++n)
    read_fragment(warp.raw(in[1], n), in, lines + n % 2 * 8, n / 2);
}

// What the accumulator's register `n` becomes. Like the hardware, it truncates.
Words accumulate(const Words& before, const Line* left, const Line* right, int n) {
  const auto sum = [&](uint32_t bits, int lane) {
    const Line &row = left[lane / 4 + n / 2 % 2 * 8],
               &column = right[n / 4 * 8 + lane % 4 * 2 + n % 2];
    double parts[4] = {emulator::float_of_bits(bits)};
    for (int depth = 0; depth < kDepth; depth += 4) {
      for (int part = 0; part < 4; ++part)
        parts[part] += double{row[depth + part]} * column[depth + part];
    }
    return emulator::bits_of_float(emulator::truncated(parts[0] + parts[1] + parts[2] + parts[3]));
  };
  return each(sum, before, lane_numbers());
}

void require_float_sums(const Warp& warp, const Instruction& in) {
  warp.require_all_lanes();
  if (!in.has("F32")) fault("only float32 accumulators are modelled");
}

void warp_product(Warp& warp, const Instruction& in) {
  require_float_sums(warp, in);
  const int depth = in.has("16816") ? 16 : 8, steps = depth == 16 || in.has("TF32") ? 2 : 1;
  Line left[kRows] = {}, right[8] = {};
  read_left(warp, in, left, steps);
  for (int step = 0; step < steps; ++step) read_fragment(warp.raw(in[2], step), in, right, step);
  Words sums[4];
  for (int n = 0; n < 4; ++n) sums[n] = accumulate(warp.raw(in[3], n), left, right, n);
  for (int n = 0; n < 4; ++n) warp.set(in[0], sums[n], n);
  warp.matrix_flops += 2 * kRows * 8 * depth;
}

// `descriptors` names four uniform registers: two for the left operand, and two for the right.
void read_tile(Warp& warp, const Instruction& in, const Operand& descriptors, bool is_right,
               int first, int count, Line* lines, AsyncProduct& product) {
  const auto half = [&](int n) -> uint64_t {
    return warp.raw(descriptors.terms.at(0), 2 * is_right + n)[0];
  };
  const Descriptor descriptor(half(1) << 32 | half(0));
  const bool is_transposed =
      descriptors.name.find(is_right ? "tnspB" : "tnspA") != std::string::npos;
  const bool is_bfloat = in.has("BF16");
  for (int row = 0; row < count; row += is_transposed ? 8 : 1) {
    for (int depth = 0; depth < kDepth; depth += is_transposed ? 1 : 8) {
      const uint32_t address = is_transposed ? descriptor.mn_major(first + row, depth)
                                             : descriptor.k_major(first + row, depth);
      uint16_t chunk[8];
      std::memcpy(chunk, warp.block.shared.start_async_read(warp.index, address), sizeof chunk);
      product.chunks.push_back(address);
      for (int n = 0; n < 8; ++n) {
        (is_transposed ? lines[row + n][depth] : lines[row][depth + n]) =
            widen(chunk[n], is_bfloat);
      }
    }
  }
}

// The results are stored at once. That is sound, since any use of them before the wait is a fault,
// as is any change of an operand.
void start_product(Warp& warp, const Instruction& in) {
  require_float_sums(warp, in);
  const std::vector<std::string> shape = split(in.modifiers.at(0), 'x');
  const int columns = std::stoi(shape.at(1)), at = in[1].kind == Operand::kRegister ? 2 : 1;
  const bool is_negated =
      in[1].is_negated || in[at].is_negated || in[at].name.find("neg") != std::string::npos;
  if (shape.at(2) != "16" || is_negated) fault("this form is not modelled");
  const bool adds =
      in[at + 1].index != kZeroRegister && (!in.is_predicate(at + 2) || warp.flag(in[at + 2]));
  if (adds && in[at + 1].index != in[0].index) fault("only sums in place are modelled");

  AsyncProduct product{{in[0].index, columns / 2}, {}, {}};
  Line left[kRows], right[kMostColumns];
  if (at == 2) {
    read_left(warp, in, left, 2);
    if (in[1].index != kZeroRegister) product.operand = {in[1].index, 4};
  } else {
    read_tile(warp, in, in[at], false, warp.index % 4 * kRows, kRows, left, product);
  }
  read_tile(warp, in, in[at], true, 0, columns, right, product);
  Words* sums = warp.registers.claim(product.sums, product.operand);
  for (int n = 0; n < product.sums.count; ++n)
    sums[n] = accumulate(adds ? sums[n] : Words{}, left, right, n);
  warp.products.add(std::move(product));
  warp.matrix_flops += 2 * kRows * columns * kDepth;
}

// "gsb0" commits the group. A commit on its own is a product into RZ.
void group_product(Warp& warp, const Instruction& in) {
  if (in[0].index != kZeroRegister) start_product(warp, in);
  if (in[-1].name == "gsb0") warp.products.commit();
}

// ARRIVE is `wgmma.fence`, and DEPBAR is `wgmma.wait_group`.
void order_products(Warp& warp, const Instruction& in) {
  warp.require_all_lanes();
  if (in.has("ARRIVE")) return warp.registers.fence();
  warp.products.wait(in[1].value, [&](const AsyncProduct& product) {
    warp.registers.release(product.sums, product.operand);
    for (uint32_t address : product.chunks) warp.block.shared.end_async_read(warp.index, address);
  });
}

}  // namespace

Opcodes matrix_opcodes() {
  return {
      {"HMMA", warp_product, "16816 1688 F32 BF16 TF32"},
      {"HGMMA", group_product, "F32 F16 BF16"},
      {"WARPGROUP", order_products, "ARRIVE DEPBAR LE"},
  };
}

}  // namespace machine
