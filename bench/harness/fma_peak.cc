// Prints the float32 GFLOP/s of multiply-adds that need no memory, on argv[1] threads.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));

constexpr int kChains = kRegisters - 4;
constexpr long kSteps = 10'000'000;
volatile float factor = 0.5f, sink;

void multiply_and_add() {
  const Floats a = Floats{} + factor, b = Floats{} + factor;
  Floats sums[kChains];
  for (Floats& sum : sums) sum = Floats{} + factor;
  for (long step = 0; step < kSteps; ++step) {
#pragma GCC unroll 32
    for (Floats& sum : sums) sum = sum * a + b;
  }
  Floats total{};
#pragma GCC unroll 32
  for (Floats& sum : sums) total += sum;
  for (int lane = 0; lane < kVectorBytes / 4; ++lane) sink = total[lane];
}

int main(int, char** argv) {
  std::vector<std::thread> threads(std::atoi(argv[1]));
  const auto start = std::chrono::steady_clock::now();
  for (std::thread& thread : threads) thread = std::thread(multiply_and_add);
  for (std::thread& thread : threads) thread.join();
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  std::printf("%f\n",
              2e-9 * threads.size() * kSteps * kChains * (kVectorBytes / 4) / seconds.count());
}
