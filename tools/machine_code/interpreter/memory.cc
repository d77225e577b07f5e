// Loads, stores, atomics and asynchronous copies.
#include <algorithm>

#include "emulator/numbers.h"
#include "machine_code/interpreter/opcodes.h"

namespace machine {
namespace {

enum class Space { kGlobal, kShared, kLocal, kConstant, kGeneric };

int width_of(const Instruction& in) {
  if (in.has("128")) return 16;
  if (in.has("64")) return 8;
  return in.has("U16") || in.has("S16") ? 2 : in.has("U8") || in.has("S8") ? 1 : 4;
}

void require_alignment(uint64_t address, int bytes) {
  if (address % bytes) fault("an access of ", bytes, " bytes is misaligned");
}

// Calls `body` with each active lane and its bytes.
template <bool kWrites, class Body>
void access(Warp& warp, Space space, const Operand& where, int bytes, Body body) {
  const auto addresses = warp.address(where, space == Space::kGlobal || space == Space::kGeneric);
  for_lanes(warp.active, [&](int lane) {
    const uint64_t address = addresses[lane];
    require_alignment(address, bytes);
    if (space == Space::kLocal) {
      if (address + bytes > kStackBytes) fault("it leaves the stack");
      warp.stacks.resize(kLanes * kStackBytes, 255);
      return body(lane, &warp.stacks[lane * kStackBytes + address]);
    }
    ThreadBlock& block = warp.block;
    const bool is_shared =
        space == Space::kShared || (space == Space::kGeneric && address >> 32 == kSharedWindow);
    if constexpr (kWrites) {
      body(lane, is_shared ? block.shared.write(warp.index, address, bytes)
                           : block.global.write(address, bytes));
    } else if (space == Space::kConstant) {
      body(lane, warp.constant(where.index, address, bytes));
    } else {
      body(lane, is_shared ? block.shared.read(address, bytes) : block.global.read(address, bytes));
    }
  });
}

template <Space kSpace>
void load(Warp& warp, const Instruction& in) {
  const int bytes = width_of(in);
  const uint32_t sign = in.has("S8") ? 0x80 : in.has("S16") ? 0x8000 : 0;
  Each<std::array<uint32_t, 4>> data{};
  access<false>(warp, kSpace, in[1], bytes,
                [&](int lane, const uint8_t* from) { std::memcpy(&data[lane], from, bytes); });
  for (int n = 0; n * 4 < bytes; ++n) {
    warp.set(in[0], each([=](const auto& words) { return (words[n] ^ sign) - sign; }, data), n);
  }
}

template <Space kSpace>
void store(Warp& warp, const Instruction& in) {
  const int bytes = width_of(in);
  Words data[4];
  for (int n = 0; n * 4 < bytes; ++n) data[n] = warp.raw(in[1], n);
  access<true>(warp, kSpace, in[0], bytes, [&](int lane, uint8_t* to) {
    for (int n = 0; n * 4 < bytes; ++n) std::memcpy(to + n * 4, &data[n][lane], std::min(bytes, 4));
  });
}

uint32_t updated(const Instruction& in, uint32_t old, uint32_t given) {
  using emulator::float_of_bits;
  if (in.has("F32")) return emulator::bits_of_float(float_of_bits(old) + float_of_bits(given));
  if (in.has("ADD") || in.has("INC")) return old + given;
  if (in.has("OR")) return old | given;
  if (in.has("AND")) return old & given;
  if (in.has("EXCH")) return given;
  const bool is_less = in.has("S32") ? int32_t(given) < int32_t(old) : given < old;
  return is_less == in.has("MIN") ? given : old;
}

// The address and the value come last, after a place for the old value unless this is a reduction.
// POPC.INC adds 1 for each lane, and takes no value.
template <Space kSpace>
void atomic(Warp& warp, const Instruction& in) {
  const bool counts = in.has("POPC");
  if (in.has("INC") && !counts) fault("an increment with a limit is not modelled");
  const int at = in.size() - (counts ? 1 : 2);
  const Words given = counts ? same(1u) : warp.word(in[-1]);
  Words old{};
  access<true>(warp, kSpace, in[at], 4, [&](int lane, uint8_t* place) {
    std::memcpy(&old[lane], place, 4);
    const uint32_t value = updated(in, old[lane], given[lane]);
    std::memcpy(place, &value, 4);
  });
  if (at > 0) warp.set(in[at - 1], old);
}

// cp.async. With ZFILL, the low bits of the source count the zeros at the end.
void start_copy(Warp& warp, const Instruction& in) {
  const int bytes = width_of(in);
  const auto targets = warp.address(in[0], false), sources = warp.address(in[1], true);
  const Mask reads = in.size() > 2 ? warp.flag(in[2]) : kAllLanes;
  const bool is_partial = in.has("ZFILL");
  for_lanes(warp.active, [&](int lane) {
    Copy copy{uint32_t(targets[lane]), bytes, {}};
    if (reads >> lane & 1) {
      const int zeros = is_partial ? sources[lane] % bytes : 0;
      const uint64_t source = sources[lane] - zeros;
      require_alignment(source, bytes);
      std::copy_n(warp.block.global.read(source, bytes - zeros), bytes - zeros, copy.data.data());
    }
    require_alignment(copy.target, bytes);
    warp.block.shared.start_copy(warp.index, copy.target, bytes);
    warp.copies.add(copy);
  });
}

void commit_copies(Warp& warp, const Instruction&) { warp.copies.commit(); }

// Copies are counted on scoreboard 0. What the others count has finished here at once.
void wait_for_copies(Warp& warp, const Instruction& in) {
  if (in[0].name != "SB0") return;
  warp.copies.wait(in[1].value, [&](const Copy& copy) {
    std::copy_n(copy.data.data(), copy.bytes,
                warp.block.shared.write(warp.index, copy.target, copy.bytes));
  });
}

void proxy_fence(Warp& warp, const Instruction&) {
  warp.require_all_lanes();
  warp.block.shared.proxy_fence(warp.index);
}

// ldmatrix and stmatrix: lane 8 m + r has the address of row r of matrix m. Calls `body` with each
// element's matrix, its place among that register's 64 halves, and its address.
template <class Body>
int for_matrix_elements(Warp& warp, const Instruction& in, const Operand& where, Body body) {
  warp.require_all_lanes();
  const int count = in.has("4") ? 4 : in.has("2") ? 2 : 1;
  const bool is_transposed = in.has("MT88");
  const auto addresses = warp.address(where, false);
  for (int lane = 0; lane < 8 * count; ++lane) {
    require_alignment(addresses[lane], 16);
    for (int row = lane % 8, column = 0; column < 8; ++column) {
      body(lane / 8, is_transposed ? column * 8 + row : row * 8 + column,
           addresses[lane] + 2 * column);
    }
  }
  return count;
}

void load_matrices(Warp& warp, const Instruction& in) {
  Words data[4];
  const int count =
      for_matrix_elements(warp, in, in[1], [&](int matrix, int half, uint32_t address) {
        std::memcpy(reinterpret_cast<char*>(&data[matrix]) + 2 * half,
                    warp.block.shared.read(address, 2), 2);
      });
  for (int n = 0; n < count; ++n) warp.set(in[0], data[n], n);
}

void store_matrices(Warp& warp, const Instruction& in) {
  for_matrix_elements(warp, in, in[0], [&](int matrix, int half, uint32_t address) {
    const Words& data = warp.registers.read(in[1].after(matrix));
    std::memcpy(warp.block.shared.write(warp.index, address, 2),
                reinterpret_cast<const char*>(&data) + 2 * half, 2);
  });
}

}  // namespace

Opcodes memory_opcodes() {
  constexpr std::string_view kPlain = "E U8 S8 U16 S16 64 128 CONSTANT STRONG SM GPU SYS LU EF";
  constexpr std::string_view kAtomic =
      "E ADD OR AND MIN MAX EXCH POPC INC 32 S32 F32 FTZ RN STRONG SM GPU";
  return {
      {"LD", load<Space::kGeneric>, kPlain},
      {"LDG", load<Space::kGlobal>, kPlain},
      {"LDS", load<Space::kShared>, kPlain},
      {"LDL", load<Space::kLocal>, kPlain},
      {"LDC", load<Space::kConstant>, kPlain},
      {"ST", store<Space::kGeneric>, kPlain},
      {"STG", store<Space::kGlobal>, kPlain},
      {"STS", store<Space::kShared>, kPlain},
      {"STL", store<Space::kLocal>, kPlain},
      {"ATOM RED", atomic<Space::kGeneric>, kAtomic},
      {"ATOMG REDG", atomic<Space::kGlobal>, kAtomic},
      {"ATOMS", atomic<Space::kShared>, kAtomic},
      {"LDGSTS", start_copy, "E BYPASS LTC128B 64 128 ZFILL"},
      {"LDGDEPBAR", commit_copies},
      {"DEPBAR", wait_for_copies, "LE"},
      {"FENCE", proxy_fence, "VIEW ASYNC S"},
      {"LDSM", load_matrices, "16 M88 MT88 2 4"},
      {"STSM", store_matrices, "16 M88 MT88 2 4"},
  };
}

}  // namespace machine
