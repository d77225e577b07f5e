// The floating-point mode in which the kernels run, whichever thread they are lent.
#pragma once

#include <cstdint>

namespace blocksparse::cpu {

// While it lives, its thread rounds to nearest, traps nothing, and takes float32 denormals for 0:
// tiny weights are common, and some processors need a hundred cycles for each. Conversions to and
// from float16 keep that type's denormals, which are normal in float32.
//
// A new thread inherits the mode, so none may be started meanwhile.
class FlushedDenormals {
 public:
  FlushedDenormals() : before_(mode()) { set_mode(kFlushing); }
  FlushedDenormals(const FlushedDenormals&) = delete;
  ~FlushedDenormals() { set_mode(before_); }

 private:
#if defined(__x86_64__)
  using Mode = uint32_t;
  static constexpr Mode kDefault = 0x1f80, kInputsToZero = 1 << 6, kResultsToZero = 1 << 15;
  static constexpr Mode kFlushing = kDefault | kInputsToZero | kResultsToZero;
  static Mode mode() {
    Mode now;
    asm volatile("stmxcsr %0" : "=m"(now));
    return now;
  }
  static void set_mode(Mode to) { asm volatile("ldmxcsr %0" : : "m"(to) : "memory"); }
#elif defined(__aarch64__)
  using Mode = uint64_t;
  static constexpr Mode kFlushing = 1 << 24;  // FZ, and not FZ16
  static Mode mode() {
    Mode now;
    asm volatile("mrs %0, fpcr" : "=r"(now));
    return now;
  }
  static void set_mode(Mode to) { asm volatile("msr fpcr, %0" : : "r"(to) : "memory"); }
#else
  using Mode = int;
  static constexpr Mode kFlushing = 0;
  static Mode mode() { return 0; }
  static void set_mode(Mode) {}
#endif

  Mode before_;
};

}  // namespace blocksparse::cpu
