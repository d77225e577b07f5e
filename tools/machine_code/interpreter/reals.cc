// Floating-point arithmetic and conversions. Approximate functions are computed in full.
#include <algorithm>
#include <cfenv>

#include "emulator/numbers.h"
#include "machine_code/interpreter/comparison.h"
#include "machine_code/interpreter/opcodes.h"

namespace machine {
namespace {

using Reals = Each<float>;

Reals flushed(const Reals& x) {
  return each([](float one) { return std::fabs(one) < 0x1p-126f ? one * 0 : one; }, x);
}

Reals input(const Warp& warp, const Instruction& in, int at) {
  return in.has("FTZ") ? flushed(warp.real(in[at])) : warp.real(in[at]);
}

// Stores what `compute` gives in the instruction's rounding mode.
template <class Compute>
void set_rounded(Warp& warp, const Instruction& in, Compute compute) {
  const int mode = in.has("RZ")   ? FE_TOWARDZERO
                   : in.has("RM") ? FE_DOWNWARD
                   : in.has("RP") ? FE_UPWARD
                                  : FE_TONEAREST;
  if (mode != FE_TONEAREST) std::fesetround(mode);
  const Reals result = compute();
  warp.set(in[0], in.has("FTZ") ? flushed(result) : result);
  if (mode != FE_TONEAREST) std::fesetround(FE_TONEAREST);
}

void add(Warp& warp, const Instruction& in) {
  set_rounded(warp, in,
              [&] { return each(std::plus<float>(), input(warp, in, 1), input(warp, in, 2)); });
}

void multiply(Warp& warp, const Instruction& in) {
  float factor = 1;  // as in "M2" and "D4"
  for (const std::string& modifier : in.modifiers) {
    if (modifier[0] == 'M') factor *= modifier[1] - '0';
    if (modifier[0] == 'D') factor /= modifier[1] - '0';
  }
  const auto product = [factor](float x, float y) { return x * factor * y; };
  set_rounded(warp, in, [&] { return each(product, input(warp, in, 1), input(warp, in, 2)); });
}

void multiply_add(Warp& warp, const Instruction& in) {
  set_rounded(warp, in, [&] {
    return each([](auto... x) { return std::fma(x...); }, input(warp, in, 1), input(warp, in, 2),
                input(warp, in, 3));
  });
}

void extreme(Warp& warp, const Instruction& in) {
  const auto chosen = [keeps_nan = in.has("NAN")](uint32_t is_least, float x, float y) {
    if (std::isunordered(x, y)) return keeps_nan ? x + y : std::isnan(x) ? y : x;
    return is_least ? std::min(x, y) : std::max(x, y);
  };
  warp.set(in[0], each(chosen, spread(warp.flag(in[3])), input(warp, in, 1), input(warp, in, 2)));
}

void select(Warp& warp, const Instruction& in) {
  warp.set(in[0], choose(warp.flag(in[3]), warp.real(in[1]), warp.real(in[2])));
}

// A relation that ends in U also holds for NaN.
void compare_reals(Warp& warp, const Instruction& in) {
  const Reals x = input(warp, in, 2), y = input(warp, in, 3);
  const std::string& relation = in.modifiers.at(0);
  const Mask unordered = where([](float a, float b) { return std::isunordered(a, b); }, x, y);
  set_predicates(warp, in,
                 relation == "NAN"        ? unordered
                 : relation == "NUM"      ? ~unordered
                 : relation.back() == 'U' ? compare(relation, x, y) | unordered
                                          : compare(relation, x, y) & ~unordered);
}

// Whether a division needs its slow routine, which is right for any operands.
void check_division(Warp& warp, const Instruction& in) {
  const auto is_tame = [](float x) { return std::fabs(x) > 0x1p-60f && std::fabs(x) < 0x1p60f; };
  const auto is_slow = [&](float x, float y) { return !is_tame(y) || (x != 0 && !is_tame(x)); };
  warp.set_flag(in[0], where(is_slow, warp.real(in[1]), warp.real(in[2])));
}

void special_function(Warp& warp, const Instruction& in) {
  const Reals x = flushed(warp.real(in[1]));
  const auto apply = [&](auto function) { warp.set(in[0], flushed(each(function, x))); };
  if (in.has("EX2")) apply([](float one) { return std::exp2(one); });
  if (in.has("LG2")) apply([](float one) { return std::log2(one); });
  if (in.has("RCP")) apply([](float one) { return 1 / one; });
  if (in.has("RSQ")) apply([](float one) { return 1 / std::sqrt(one); });
  if (in.has("SQRT")) apply([](float one) { return std::sqrt(one); });
  if (in.has("TANH")) apply([](float one) { return std::tanh(one); });
}

void from_integer(Warp& warp, const Instruction& in) {
  set_rounded(warp, in, [&] {
    if (in.has("U64")) return each([](uint64_t x) { return float(x); }, warp.pair(in[1]));
    if (in.has("S64")) return each([](int64_t x) { return float(x); }, warp.pair(in[1]));
    if (in.has("U16")) return each([](uint16_t x) { return float(x); }, warp.word(in[1]));
    return each([](int64_t x) { return float(x); }, warp.number(in[1], in.has("U32")));
  });
}

void to_integer(Warp& warp, const Instruction& in) {
  const auto whole = [&](double least, double most) {
    return each(
        [&](double x) {
          x = in.has("TRUNC") ? std::trunc(x) : std::nearbyint(x);
          return std::isnan(x) ? 0 : std::clamp(x, least, most);
        },
        input(warp, in, 1));
  };
  if (in.has("U64")) {
    return warp.set_pair(in[0],
                         each([](double x) { return uint64_t(x); }, whole(0, 0x1p64 - 2048)));
  }
  const auto values = in.has("U32") ? whole(0, 0x1p32 - 1) : whole(-0x1p31, 0x1p31 - 1);
  warp.set(in[0], each([](double x) { return int64_t(x); }, values));
}

Words packed(const Reals& high, const Reals& low, bool is_bfloat) {
  const auto narrow = is_bfloat ? emulator::to_bfloat16 : emulator::to_float16;
  return each([=](float x, float y) { return narrow(x) << 16 | narrow(y); }, high, low);
}

void narrow(Warp& warp, const Instruction& in) {
  if (in.has("TF32")) return warp.set(in[0], each(emulator::to_tf32, warp.real(in[1])));
  warp.set(in[0], packed(warp.real(in[1]), warp.real(in[2]), in.has("BF16")));
}

void load_halves(Warp& warp, const Instruction& in) {
  if (in[1].index != kZeroRegister || in.size() != 5) fault("only its use as a move is modelled");
  warp.set(in[0], packed(warp.real(in[3]), warp.real(in[4]), false));
}

void widen_half(Warp& warp, const Instruction& in) {
  if (!in.has("F32")) fault("only its use as a conversion is modelled");
  const int shift = in[2].name == "H1_H1" ? 16 : 0;
  warp.set(in[0],
           each([=](uint32_t x) { return emulator::from_float16(x >> shift); }, warp.word(in[2])));
}

}  // namespace

Opcodes real_opcodes() {
  return {
      {"FADD", add, "FTZ RZ RM RP"},
      {"FMUL", multiply, "FTZ RZ RM RP M2 M4 M8 D2 D4 D8"},
      {"FFMA", multiply_add, "FTZ RZ RM RP"},
      {"FMNMX", extreme, "FTZ NAN"},
      {"FSEL", select},
      {"FSETP", compare_reals, "LT LE GT GE EQ NE LTU LEU GTU GEU EQU NEU NAN NUM FTZ AND OR XOR"},
      {"FCHK", check_division},
      {"MUFU", special_function, "EX2 LG2 RCP RSQ SQRT TANH"},
      {"I2F I2FP", from_integer, "F32 U16 U32 S32 U64 S64 RZ RM RP"},
      {"F2I", to_integer, "FTZ NTZ TRUNC U32 U64"},
      {"F2FP", narrow, "F32 F16 BF16 TF32 PACK_AB PACK_B"},
      {"HFMA2", load_halves, "MMA"},
      {"HADD2", widen_half, "F32"},
  };
}

}  // namespace machine
