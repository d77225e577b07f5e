// Moves, integer arithmetic and logic.
#include "machine_code/interpreter/comparison.h"
#include "machine_code/interpreter/opcodes.h"

namespace machine {
namespace {

using Numbers = Each<int64_t>;
constexpr int64_t kLow = 0xffffffff;

void move(Warp& warp, const Instruction& in) { warp.set(in[0], warp.word(in[1])); }

void read_special(Warp& warp, const Instruction& in) {
  const std::string& name = in[1].name;
  const auto value = [&](uint32_t lane) -> uint32_t {
    if (name == "SR_TID.X") return warp.index * kLanes + lane;
    if (name == "SR_CTAID.X") return warp.block.index;
    if (name == "SR_LANEID") return lane;
    if (name == "SR_LTMASK") return (1u << lane) - 1;
    if (name == "SR_SWINHI") return kSharedWindow;
    if (name == "SR_CgaCtaId" || name == "SRZ") return 0;
    fault(name, " is not modelled");
  };
  warp.set(in[0], each(value, lane_numbers()));
  if (in.opcode == "CS2R" && !in.has("32")) warp.set(in[0], same(0u), 1);
}

// A negation is an inversion plus one, whose carry counts.
Numbers addend(const Warp& warp, const Operand& x) {
  if (!x.is_negated) return warp.number(x);
  return each([](uint32_t one) { return int64_t{~one} + 1; }, warp.raw(x));
}

Numbers sum(const Numbers& x, const Numbers& y) { return each(std::plus<int64_t>(), x, y); }

Numbers carry_in(const Warp& warp, const Operand& x) {
  return each([](uint32_t bit) { return int64_t{bit}; }, spread(warp.flag(x)));
}

// Up to two predicates after the destination take the carries.
int first_source(const Instruction& in) {
  return !in.is_predicate(1) ? 1 : in.is_predicate(2) ? 3 : 2;
}

void set_with_carries(Warp& warp, const Instruction& in, const Numbers& total) {
  warp.set(in[0], total);
  for (int n = 1; n < first_source(in); ++n) {
    warp.set_flag(in[n], where([n](int64_t one) { return one >> 32 >= n; }, total));
  }
}

void add(Warp& warp, const Instruction& in) {
  Numbers total{};
  for (int n = first_source(in); n < in.size(); ++n) {
    total = sum(total, in.is_predicate(n) ? carry_in(warp, in[n]) : addend(warp, in[n]));
  }
  set_with_carries(warp, in, total);
}

void multiply_add(Warp& warp, const Instruction& in) {
  const int at = first_source(in);
  const bool is_unsigned = in.has("U32"), is_wide = in.has("WIDE");
  const Numbers carry = in.has("X") ? carry_in(warp, in[-1]) : Numbers{};
  const auto product = each(std::multiplies<uint64_t>(), warp.number(in[at], is_unsigned),
                            warp.number(in[at + 1], is_unsigned));
  if (!is_wide && !in.has("HI")) {
    const auto total = [](uint32_t x, uint32_t y, uint32_t z) { return x + y + z; };
    return warp.set(in[0], each(total, product, warp.word(in[at + 2]), carry));
  }
  const auto partial = each(std::plus<uint64_t>(), product, warp.pair(in[at + 2]));
  const auto total = each(std::plus<uint64_t>(), partial, carry);
  if (is_wide) {
    warp.set_pair(in[0], total);
  } else {
    warp.set(in[0], each([](uint64_t one) { return one >> 32; }, total));
  }
  if (at == 2)
    warp.set_flag(in[1], compare("LT", partial, product) | compare("LT", total, partial));
}

// LEA adds to a shifted operand, or to the upper half of a shifted pair.
void shift_add(Warp& warp, const Instruction& in) {
  const int at = first_source(in);
  const bool has_carry = in.has("X"), is_high = in.has("HI"), extends = in.has("SX32");
  const Operand& x = in[at];
  const int by = in[has_carry ? -2 : -1].value;
  const auto shifted = [&](uint32_t low, uint64_t high) {
    const uint64_t wide = (extends ? int32_t(low) : high << 32 | low) << by;
    const int64_t part = is_high ? wide >> 32 : wide & kLow;
    return x.is_negated || x.is_inverted ? (~part & kLow) + x.is_negated : part;
  };
  const Words high = is_high && !extends ? warp.word(in[at + 2]) : Words{};
  const Numbers total = sum(each(shifted, warp.raw(x), high), addend(warp, in[at + 1]));
  set_with_carries(warp, in, has_carry ? sum(total, carry_in(warp, in[-1])) : total);
}

uint32_t look_up(uint32_t table, uint32_t a, uint32_t b, uint32_t c) {
  const auto row = [table](int n) { return -(table >> n & 1); };
  const auto by_c = [&](int n) { return (c & row(n + 1)) | (~c & row(n)); };
  const auto by_b = [&](int n) { return (b & by_c(n + 2)) | (~b & by_c(n)); };
  return (a & by_b(4)) | (~a & by_b(0));
}

void logic(Warp& warp, const Instruction& in) {
  const int at = in.is_predicate(0);
  const uint32_t table = in[at + 4].value;
  const Words result = each([table](auto... x) { return look_up(table, x...); },
                            warp.word(in[at + 1]), warp.word(in[at + 2]), warp.word(in[at + 3]));
  warp.set(in[at], result);
  if (at) warp.set_flag(in[0], compare("NE", result, Words{}) | warp.flag(in[-1]));
}

// An input is a predicate or a register's sign.
void predicate_logic(Warp& warp, const Instruction& in) {
  const auto input = [&](int n) {
    return in.is_predicate(n) ? warp.flag(in[n]) : compare("LT", warp.number(in[n], false), {});
  };
  const Mask a = input(2), b = input(3), c = input(4);
  for (int n : {0, 1}) warp.set_flag(in[n], look_up(in[5 + n].value, a, b, c));
}

void funnel_shift(Warp& warp, const Instruction& in) {
  const bool is_long = in.has("U64") || in.has("S64"), is_signed = in.has("S32") || in.has("S64");
  const bool wraps = in.has("W"), is_left = in.has("L"), is_high = in.has("HI");
  const auto shifted = [=](uint32_t low, uint32_t by, uint64_t high) {
    by = wraps ? by & (is_long ? 63 : 31) : std::min(by, is_long ? 63u : 32u);
    const uint64_t wide = high << 32 | low;
    return (is_left ? wide << by : is_signed ? int64_t(wide) >> by : wide >> by) >> 32 * is_high;
  };
  warp.set(in[0], each(shifted, warp.word(in[1]), warp.word(in[2]), warp.word(in[3])));
}

// With EX these are upper halves, and the last operand has the verdict of the lower ones.
void compare_integers(Warp& warp, const Instruction& in) {
  const Numbers x = warp.number(in[2], in.has("U32")), y = warp.number(in[3], in.has("U32"));
  const Mask result = compare(in.modifiers.at(0), x, y), ties = compare("EQ", x, y);
  set_predicates(warp, in, in.has("EX") ? (result & ~ties) | (warp.flag(in[5]) & ties) : result);
}

void select(Warp& warp, const Instruction& in) {
  warp.set(in[0], choose(warp.flag(in[3]), warp.word(in[1]), warp.word(in[2])));
}

// The last operand chooses the minimum.
void extreme(Warp& warp, const Instruction& in) {
  const bool is_unsigned = in.has("U32");
  Numbers x = warp.number(in[-3], is_unsigned);
  if (in.opcode == "VIADDMNMX") {
    const auto wrapped = [=](uint32_t one) { return is_unsigned ? int64_t{one} : int32_t(one); };
    x = each(wrapped, sum(x, warp.number(in[1])));
  }
  const Numbers y = warp.number(in[-2], is_unsigned);
  const Numbers result = choose(compare("GT", x, y) ^ warp.flag(in[-1]), x, y);
  warp.set(in[0], choose(in.has("RELU") ? compare("LT", result, {}) : 0, {}, result));
}

void absolute(Warp& warp, const Instruction& in) {
  warp.set(in[0], each([](int64_t x) { return std::abs(x); }, warp.number(in[1], false)));
}

void count_bits(Warp& warp, const Instruction& in) {
  warp.set(in[0], each([](uint32_t x) { return __builtin_popcount(x); }, warp.word(in[1])));
}

void reverse_bits(Warp& warp, const Instruction& in) {
  const auto reversed = [](uint32_t x) {
    uint32_t result = 0;
    for (int bit = 0; bit < 32; ++bit) result |= (x >> bit & 1) << (31 - bit);
    return result;
  };
  warp.set(in[0], each(reversed, warp.word(in[1])));
}

void find_leading_one(Warp& warp, const Instruction& in) {
  const int flip = in.has("SH") ? 0 : 31;
  warp.set(in[0],
           each([=](uint32_t x) { return x ? __builtin_clz(x) ^ flip : -1; }, warp.word(in[-1])));
}

uint64_t low_bits(uint32_t count) { return (uint64_t{1} << std::min(count, 32u)) - 1; }

void extend(Warp& warp, const Instruction& in) {
  const auto extended = [is_signed = !in.has("U32")](uint32_t x, uint32_t count) {
    const uint64_t kept = low_bits(count), sign = is_signed ? (kept + 1) / 2 : 0;
    return ((x & kept) ^ sign) - sign;
  };
  warp.set(in[0], each(extended, warp.word(in[1]), warp.word(in[2])));
}

void bit_mask(Warp& warp, const Instruction& in) {
  const auto mask = [](uint32_t first, uint32_t count) {
    return low_bits(count) << std::min(first, 32u);
  };
  warp.set(in[0], each(mask, warp.word(in[1]), warp.word(in[2])));
}

void permute_bytes(Warp& warp, const Instruction& in) {
  const auto permuted = [](uint32_t low, uint32_t choices, uint64_t high) {
    uint32_t result = 0;
    for (int n = 0; n < 4; ++n, choices >>= 4) {
      const uint32_t byte = (high << 32 | low) >> 8 * (choices & 7) & 255;
      result |= (choices & 8 ? (byte >> 7) * 255 : byte) << 8 * n;
    }
    return result;
  };
  warp.set(in[0], each(permuted, warp.word(in[1]), warp.word(in[2]), warp.word(in[3])));
}

// The first bit of the byte "B1", "B2" or "B3", or else of the word.
int first_bit_of(const std::string& byte) { return byte.empty() ? 0 : 8 * (byte[1] - '0'); }

void bits_to_predicates(Warp& warp, const Instruction& in) {
  for_lanes(in[2].value & 127, [&](int n) {
    const int bit = first_bit_of(in[1].name) + n;
    warp.set_flag(n, where([bit](uint32_t x) { return x >> bit & 1; }, warp.word(in[1])));
  });
}

void predicates_to_bits(Warp& warp, const Instruction& in) {
  Words result = warp.word(in[2]);
  for_lanes(in[3].value & 127, [&](int n) {
    const int bit = first_bit_of(in.modifiers.empty() ? "" : in.modifiers[0]) + n;
    const auto with_bit = [bit](uint32_t x, uint32_t is_set) {
      return (x & ~(1u << bit)) | is_set << bit;
    };
    result = each(with_bit, result, spread(warp.predicates[n]));
  });
  warp.set(in[0], result);
}

}  // namespace

Opcodes integer_opcodes() {
  return {
      {"MOV R2UR", move},
      {"S2R S2UR CS2R", read_special, "32"},
      {"IADD3 VIADD", add, "X"},
      {"IMAD", multiply_add, "WIDE HI U32 X MOV IADD SHL"},
      {"LEA", shift_add, "HI X SX32"},
      {"LOP3", logic, "LUT"},
      {"PLOP3", predicate_logic, "LUT"},
      {"SHF", funnel_shift, "L R W HI U32 S32 U64 S64"},
      {"ISETP", compare_integers, "LT LE GT GE EQ NE U32 AND OR XOR EX"},
      {"SEL", select},
      {"IMNMX VIMNMX VIADDMNMX", extreme, "U32 RELU"},
      {"IABS", absolute},
      {"POPC", count_bits},
      {"BREV", reverse_bits},
      {"FLO", find_leading_one, "U32 SH"},
      {"SGXT", extend, "U32"},
      {"BMSK", bit_mask},
      {"PRMT", permute_bytes},
      {"R2P", bits_to_predicates},
      {"P2R", predicates_to_bits, "B1 B2 B3"},
  };
}

}  // namespace machine
