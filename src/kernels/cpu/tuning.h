// The sizes and thresholds that were chosen for the CPU kernels' speed, with the reason for each.
//
// They were measured on AMD's Zen 3 and Zen 5, the smaller of which has 32 KB of L1 cache and
// 512 KB of L2 cache a core. A change may reorder sums, and so change the last bits of a result.
// Sizes that follow from the registers or from a format stay beside their code.
#pragma once

#include <cstdint>

namespace blocksparse::cpu {

// ---- Threads. Work is counted in multiply-adds, or in what takes as long.

// Waking a thread takes about 15 µs, so a thread is used only if it gets this much work.
constexpr double kWorkPerThread = 1 << 19;
// An idle helper polls for this long. That spans the gap between two calls from Python, and takes
// little from other threads.
constexpr int kPollingMicroseconds = 100;

// The backward kernels make five products where the forward ones make two.
constexpr double kBackwardWork = 2.5;
// These rough costs only decide how many threads a small job gets.
constexpr double kWorkPerCacheByte = 2;          // decoding reads it from memory
constexpr double kWorkPerSummedFloat = 8;        // of a share of the dense bias's gradient
constexpr double kWorkPerSummedDouble = 16;      // of a share of relative_bias's gradient
constexpr double kWorkPerAveragedElement = 16;   // top_blocks waits for memory
constexpr double kWorkPerSoftmaxScore = 32;      // an exponential, and three trips through the row
constexpr double kWorkPerSelectedId = 256;       // sorting it into a table
constexpr double kWorkOfSummingShares = 1. / 8;  // as a fraction of the work that made them

// With this many tasks for each thread, the last one keeps the others waiting only briefly. More
// cost the gradients extra sums to add up, and for the dense bias a whole copy each.
constexpr int kForwardTasksPerThread = 8, kBackwardTasksPerThread = 4, kBiasTasksPerThread = 2;
// A backward worker takes short tasks in batches, up to its share of the call over this number. It
// then knows its next task, and can prefetch that.
constexpr int kBatchesPerThread = 32;

// ---- Memory

// Smaller memory may not contain a whole huge page of 2 MB, and is not worth a system call.
constexpr int64_t kLeastHugePagedBytes = 4 << 20;
// Scattered rows of a smaller output are likely to be in the cache, where plain stores are faster.
constexpr int64_t kLeastStreamedBytes = 4 << 20;
// A worker's copies of one tensor's blocks take at most this much, so that they stay in the L3
// cache.
constexpr int64_t kTileCacheBytes = 4 << 20;
// A single block of queries uses each copy only for the heads that share it, and needs little room.
constexpr int64_t kSmallTileCacheBytes = 256 << 10;
// A selection that uses its average key block this often keeps copies of all blocks, since a copy
// is faster to fetch from memory than to make again.
constexpr int64_t kUsesToKeepAllTiles = 8;

// ---- Prefetching

// Rows that a product prefetches with one register tile. Longer bursts stall.
constexpr int kMostPrefetchedRows = 16;
// Rows that a copy prefetches ahead of itself. They may all fall into the same cache sets, so more
// would push each other out.
constexpr int kRowsAhead = 4;
// Up to this many keys, their gradients are written so soon after they are first read that those
// rows are prefetched together.
constexpr int kShortSequenceKeys = 256;
// A panel's products have enough register tiles to prefetch the dense bias of the next panel at
// this pace.
constexpr int kBiasRowsPerRegisterTile = 4;

// ---- Tiles

// The keys of a panel, at least a block. Its 16 KB of scores leave room in the L1 cache for the
// operands. More keys were slower, for a narrow panel too, whose values then outgrow that cache.
constexpr int kPanelKeys = 64;
// Rows of the layout share a tile if their key blocks have, on average, this fraction of the rows
// and this many of them. Otherwise they are faster alone.
constexpr double kLeastOverlap = 0.4, kLeastSharers = 1.25;
// Finding the groups looks at every row of the layout. That does not pay for a sequence that has
// less than one in this many of them.
constexpr int64_t kLayoutRowsPerRow = 256;
// Tiles are bundled if the keys and values of an average row take more floats than this, 1.5 MB.
// For shorter rows, taking turns cost about 3%.
constexpr double kLongRowFloats = 384 << 10;
// What a bundle keeps for its queries must stay in the L2 cache.
constexpr int kMostBundledTiles = 8, kBundleFloats = 80 << 10;
// The shares of the dense bias's gradient may take this many floats together, or as many as the
// gradient has. That bounds the memory which threads cost.
constexpr int64_t kBiasShareFloats = 4 << 20;

// ---- Decoding

// Tiles cost a copy of the keys, but then multiply faster. A sequence with very few queries is
// always decoded. Up to kMostDecodedQueries it needs `least_keys`, whatever its tables say.
constexpr int kAlwaysDecodedQueries = 4, kMostDecodedQueries = 16;
// A chunk of a prompt may be decoded too, up to this many queries. Tiles take as long for 17
// queries as for 32, and copy a long cache anew for each head.
constexpr int kMostChunkQueries = 128;
// Starting and merging a part of a row cost as much as about 10 keys, which is 2% of these.
constexpr int kLeastPartKeys = 512;
// The parts of one row, and of all rows together. These fill a large machine, and bound the memory
// for the parts' results.
constexpr int kMostParts = 64, kEnoughParts = 512;
// One row of a band of key heads. A step and its prefetches then fit any L2 cache.
constexpr int kBandBytes = 4096;
// Prefetches run a step ahead, or two if one has fewer bytes than this. Much further ahead, the
// processor takes them for a stream of their own, and memory arrives a fifth more slowly.
constexpr int kLeastLeadBytes = 4096;
// All queries of a chunk are multiplied with each key that one of them sees. Tiles are faster
// unless this share of that work is wanted, which rises as the queries fill a tile.
constexpr double least_overlap(int queries) { return queries < 58 ? 0.5 + queries / 128.0 : 0.95; }
// Starting on a query costs decoding more, and copying a key costs tiles more. They draw level at
// about 70 keys for 17 queries, 2,000 for 64 and 8,000 for 128.
constexpr int64_t least_keys(int queries) { return queries * queries / 2; }
// A task's queries, weights and sums stay in the L2 cache, beside the keys on their way. Copying a
// span again for each slice costs about as much as three more queries.
constexpr int kMostTaskQueries = 128;
// The parts of all rows keep the sums of at most this many queries, 2 MB at size 128. More would
// not be reused by the allocator, and their page faults would show.
constexpr int kMostKeptTotals = 4096;
// Heads that lie apart are also read together, up to this many bytes of a row, while each has at
// most this many queries. That gains up to 20% in float32 and 45% in 16 bits. Wider bands, or more
// queries, lost 10%.
constexpr int kFarBandBytes = 1024, kMostQueriesOfFarHeads = 4;
// The queries of a key head from which on a copy is faster than reading in place. It costs as much
// as about seven queries, and pairs then multiply twice as fast.
constexpr int kLeastCopyingQueries = 13, kLeastPairingQueries = 5;

// ---- Selections

// A chunk has enough queries for this many to choose each key block, which fills several panels for
// each copy of the block. The least size spreads the cost of starting a chunk.
constexpr int64_t kChoosersPerBlock = 256, kLeastChunkMembers = 512;
// Each share of a key head's chunks may need float32 sums for all its keys and values.
constexpr int kMostChunkShares = 16;
// top_blocks scores this many rows together, so that they share each load of the keys' means.
constexpr int kRankedRowsPerTask = 32;
// Its means lie in panels of this many: whole register tiles on every instruction set, and few
// enough for the L1 cache.
constexpr int kPanelPlaces = 96;
// A task averages this many blocks, and so writes whole cache lines of a panel.
constexpr int kPlacesPerTask = 16;
// The hardware does not follow the ids, between which lie those of the other heads.
constexpr int64_t kRowsOfIdsAhead = 8;
// Decoding multiplies every block that some query chose with all the queries of its key head. From
// this many of those on, gathering is faster, if at least so many are of each head.
constexpr int kLeastGatheredMembers = 24, kLeastGatheredQueries = 4;
// Two rows at a time halve the traffic of the sums. They are not read in the order of memory, so
// they are prefetched in that order, this many bytes ahead.
constexpr int kSummedRows = 2, kSummedBytesAhead = 2048;
// Estimates save half of a row's product, but settling its doubts takes as long as this many of the
// product's multiply-adds, and this many more for each wanted block.
constexpr int64_t kLeastEstimatedWork = 24 << 10, kEstimatedWorkPerWanted = 512;
// Rounding a key head's means takes about as long as estimates save on this many rows.
constexpr int64_t kLeastEstimatedRows = 256;
// The hardware takes several pages to pick up a stream of memory.
constexpr int64_t kLeastSummedStreamBytes = 128 << 10;
// One stream of keys is summed at two thirds of memory's speed, with or without prefetches, and
// this many at nine tenths.
constexpr int kSummedStreams = 4;
// With this many groups for each wanted block, about 15% more blocks than are wanted reach the
// shortlist. Smaller groups than this save less bisecting than they cost.
constexpr int64_t kGroupsPerWanted = 4, kLeastGroupScores = 3;
// Ranking a row takes about as long as this many multiply-adds, and this many more for each
// candidate. They only decide how many threads a small job gets.
constexpr double kWorkPerRankedRow = 8192, kWorkPerRankedScore = 8;

// ---- `tolerance`. These were measured on Zen 5, and also decide which keys are left out.

// A query that the screen would judge on fewer keys keeps them all, since it could drop too few.
constexpr int kLeastScreenedKeys = 512;
// A kept run takes this many times as long as the same scores in a whole tile.
constexpr double kKeptRunCost = 1.25;
// So a query that could drop less of its runs keeps them all, and its tile may be computed whole.
constexpr float kLeastDroppedShare = 1 - 1 / kKeptRunCost;
// A worker's copies of kept runs may always take this much, which holds 32,768 keys of size 64.
constexpr int kKeptRunBytes = 16 << 20;
// Against fewer keys, decoding loses more by going through them twice than it saves.
constexpr int kLeastDecodedKeys = 4096;
// Each part of a row starts twice on memory that has not been prefetched, so it makes only a few.
constexpr int kPartsPerThread = 2;
// It reads all values of a part if it would otherwise pick out more than this share of them.
constexpr double kMostGatheredValues = 0.6;
// It scores rows until each thread has this many weights, which stay in the L2 cache, and enough
// tasks to finish together with the others. Then it reads their values.
constexpr int kWaveBytesPerThread = 512 << 10, kWaveTasksPerThread = 8;

// ---- The chain

// A task of the sampled product takes adjacent blocks with this many scores, which reuse its
// copies.
constexpr int64_t kScoresPerTask = 1 << 15;
// Small blocks are gathered until a product is this deep, so that its sums stay in registers.
constexpr int kGatheredDepth = 64;
// The softmaxes work on this many queries at a time, which keeps most rows in the L1 cache.
constexpr int kStripRows = 4;

// ---- Masks at run time

// So many blocks of a row are read together, query by query, which follows the mask's memory.
constexpr uint32_t kMaskStretch = 64;
// Tables that only save time are made if they are this small, or this much in proportion to q.
constexpr int64_t kFewRecords = 1 << 20, kRecordsPerQuery = 4;
// These rough costs only decide how many threads make the tables.
constexpr double kWorkPerJudgedScore = 2, kWorkPerJudgedBlock = 1024, kWorkPerMergedEntry = 256;

}  // namespace blocksparse::cpu
