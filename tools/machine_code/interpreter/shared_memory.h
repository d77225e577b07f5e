// A thread block's shared memory, and the order that HGMMA needs between its reads and any write.
//
// Warps run one at a time between barriers. Each word remembers its last writer and its readers, so
// a race with an HGMMA is found whichever warp happens to run first.
#pragma once

#include <cstdint>
#include <vector>

namespace machine {

class SharedMemory {
 public:
  // It starts as NaN, at the address `first`.
  SharedMemory(uint32_t first, uint32_t bytes, int warps);

  const uint8_t* read(uint32_t address, int bytes) const;
  uint8_t* write(int warp, uint32_t address, int bytes);
  // The target of a cp.async is NaN until the `write` at its wait.
  void start_copy(int warp, uint32_t address, int bytes);

  // An HGMMA goes on reading 16 bytes from its start to its wait.
  const uint8_t* start_async_read(int warp, uint32_t address);
  void end_async_read(int warp, uint32_t address);

  void proxy_fence(int warp);
  void barrier();

 private:
  using Time = uint64_t;
  static constexpr Time kInFlight = ~Time{0};

  struct Word {
    Time written = 0;
    Time released = 0;     // by the last wait of an HGMMA that read it
    uint32_t readers = 0;  // a bit for each warp that released it between the same two barriers
    uint16_t async_reads = 0;
    uint16_t writer = 0;
  };

  struct Fences {
    Time last = 0;        // it covers the warp's own writes
    Time published = 0;   // the last one before a barrier, which other warps can count on
    Time covers_all = 0;  // everyone's writes before this time are fenced for this warp
  };

  template <class Body>
  void for_words(uint32_t address, int bytes, Body body);

  uint32_t first_;
  std::vector<uint8_t> bytes_;
  std::vector<Word> words_;
  std::vector<Fences> fences_;
  Time now_ = 1, last_barrier_ = 1;
};

}  // namespace machine
