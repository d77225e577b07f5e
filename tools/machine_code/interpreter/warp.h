// All that an instruction can read or change, and the values of its operands.
#pragma once

#include <deque>

#include "machine_code/interpreter/global_memory.h"
#include "machine_code/interpreter/registers.h"
#include "machine_code/interpreter/shared_memory.h"

namespace machine {

constexpr int kStackBytes = 4096;
// The upper half of a generic address that leads into shared memory.
constexpr uint32_t kSharedWindow = 1;

using Banks = std::array<std::vector<uint8_t>, 3>;

struct ThreadBlock {
  uint32_t index;
  const Banks& constants;
  GlobalMemory& global;
  SharedMemory shared;
};

// One lane's cp.async.
struct Copy {
  uint32_t target;
  int bytes;
  std::array<uint8_t, 16> data;
};

// What an HGMMA uses until its wait.
struct AsyncProduct {
  RegisterRange sums, operand;
  std::vector<uint32_t> chunks;  // the addresses of 16 bytes of shared memory each
};

// Unfinished work in the groups that were committed. The last group is still open.
template <class T>
class Groups {
 public:
  void add(T work) { groups_.back().push_back(std::move(work)); }
  void commit() { groups_.emplace_back(); }

  template <class Finish>
  void wait(size_t most_left, Finish finish) {
    for (; groups_.size() - 1 > most_left; groups_.pop_front()) {
      for (const T& work : groups_.front()) finish(work);
    }
  }

 private:
  std::deque<std::vector<T>> groups_{1};
};

struct Warp {
  ThreadBlock& block;
  const int index;

  Registers registers;
  std::array<Mask, kPredicates> predicates{};
  std::vector<uint8_t> stacks;
  Groups<Copy> copies;
  Groups<AsyncProduct> products;

  Words next{};  // the address of each lane's next instruction
  Mask alive = kAllLanes;
  Mask here = 0, active = 0;  // the lanes at this instruction, and those whose guard holds
  // BSSY names the lanes that are to meet again, and they wait for each other at BSYNC.
  std::array<Mask, 16> expected{}, arrived{};
  bool is_at_barrier = false;
  int64_t matrix_flops = 0;

  Warp(ThreadBlock& block, int index) : block(block), index(index) {
    predicates[kTruePredicate] = kAllLanes;
  }

  // Without its sign or inversion. `step` counts words from the one that the operand names.
  Words raw(const Operand& x, int step = 0) const;
  Words word(const Operand& x) const;
  Each<int64_t> number(const Operand& x, bool is_unsigned = true) const;
  Each<uint64_t> pair(const Operand& x) const;
  Each<float> real(const Operand& x) const;
  Mask flag(const Operand& x) const {
    return predicates[x.index] ^ (x.is_inverted ? kAllLanes : 0);
  }
  // Of 64 bits in global memory, and else of 24.
  Each<uint64_t> address(const Operand& x, bool is_wide) const;
  const uint8_t* constant(int bank, uint32_t address, int bytes) const;

  // Takes the low 32 bits of an integer.
  template <class T>
  void set(const Operand& x, const Each<T>& value, int step = 0) {
    registers.write(x.after(step), each([](T one) { return uint32_t(one); }, value), active);
  }
  void set(const Operand& x, const Each<float>& value, int step = 0);
  void set_pair(const Operand& x, const Each<uint64_t>& value);
  void set_flag(const Operand& x, Mask value);
  void set_flag(int predicate, Mask value);

  void require_all_lanes() const {
    if (active != kAllLanes) fault("it needs all 32 lanes, but has ", std::hex, active);
  }
};

}  // namespace machine
