#include "machine_code/interpreter/warp.h"

#include "emulator/numbers.h"

namespace machine {

const uint8_t* Warp::constant(int bank, uint32_t address, int bytes) const {
  address &= 0xffff;
  if (size_t(bank) >= block.constants.size()) fault("bank ", bank, " is not modelled");
  if (address + bytes > block.constants[bank].size()) fault("it reads past the end of bank ", bank);
  return &block.constants[bank][address];
}

Words Warp::raw(const Operand& x, int step) const {
  if (x.kind == Operand::kRegister) return registers.read(x.after(step));
  if (x.kind == Operand::kImmediate) return same<uint32_t>(x.value >> 32 * step);
  if (x.kind != Operand::kConstant) fault("the operand ", x.name, " is not modelled");
  uint32_t value;
  std::memcpy(&value, constant(x.index, address(x, false)[first_lane(active)] + 4 * step, 4), 4);
  return same(value);
}

Words Warp::word(const Operand& x) const {
  if (x.is_negated) return each([](uint32_t one) { return -one; }, raw(x));
  if (x.is_inverted) return each([](uint32_t one) { return ~one; }, raw(x));
  return raw(x);
}

Each<int64_t> Warp::number(const Operand& x, bool is_unsigned) const {
  return each([=](uint32_t one) { return is_unsigned ? int64_t{one} : int32_t(one); }, word(x));
}

Each<uint64_t> Warp::pair(const Operand& x) const {
  const uint64_t sign = x.is_negated ? -1 : 1;
  return each([=](uint32_t low, uint64_t high) { return sign * (high << 32 | low); }, raw(x),
              raw(x, 1));
}

Each<float> Warp::real(const Operand& x) const {
  const uint32_t kept = ~0u >> x.is_absolute, flipped = uint32_t{x.is_negated} << 31;
  return each([=](uint32_t bits) { return emulator::float_of_bits((bits & kept) ^ flipped); },
              raw(x));
}

Each<uint64_t> Warp::address(const Operand& x, bool is_wide) const {
  Each<uint64_t> total = same<uint64_t>(x.value);
  for (const Operand& term : x.terms) {
    if (term.name == "64" || (is_wide && term.name.empty())) {
      total = each(std::plus<uint64_t>(), total, pair(term));
    } else {
      const uint64_t scale = term.name[0] == 'X' ? std::stoi(term.name.substr(1)) : 1;
      total = each([=](uint64_t sum, uint32_t one) { return sum + one * scale; }, total, raw(term));
    }
  }
  return is_wide ? total : each([](uint64_t sum) { return sum & 0xffffff; }, total);
}

void Warp::set(const Operand& x, const Each<float>& value, int step) {
  set(x, each([](float one) { return emulator::bits_of_float(one); }, value), step);
}

void Warp::set_pair(const Operand& x, const Each<uint64_t>& value) {
  set(x, value);
  set(x, each([](uint64_t one) { return one >> 32; }, value), 1);
}

void Warp::set_flag(const Operand& x, Mask value) { set_flag(x.index, value); }

void Warp::set_flag(int predicate, Mask value) {
  if (predicate >= kFirstUniformPredicate) {
    predicates[predicate] = value >> first_lane(active) & 1 ? kAllLanes : 0;
  } else if (predicate != kTruePredicate) {
    predicates[predicate] = (predicates[predicate] & ~active) | (value & active);
  }
}

}  // namespace machine
