// The CPU kernels' tuned constants.
#pragma once

namespace blocksparse::cpu::tuning {

// `tolerance`. A query is screened from this many keys on, and a sequence from this many queries
// of one key head, which share the cost of rounding its keys.
constexpr int kLeastScreenedKeys = 256, kLeastScreenedQueries = 64;
// A kept run's time over that of the same scores in a whole tile.
constexpr double kKeptRunCost = 1.15;
// A query that could drop less of its runs keeps all, so that its tile may be computed whole.
constexpr float kLeastDroppedShare = 0.2f;
// For one worker's copies of kept runs, at least.
constexpr int kKeptRunBytes = 16 << 20;
// Decoding reads the keys and the values in turn, and so starts its threads twice.
constexpr int kLeastDecodedKeys = 1024;
// It streams all the values if it would otherwise gather more than this share of them.
constexpr double kMostGatheredValues = 0.6;
// It keeps the weights of as many rows at a time as have both this size and this many tasks.
constexpr int kWaveBytesPerThread = 512 << 10, kWaveTasksPerThread = 8;

}  // namespace blocksparse::cpu::tuning
