// The numbers that both languages need. constants.py reads this file, so each is a plain integer.
#pragma once

namespace jax_ep {

inline constexpr int kMaxNodeRanks = 72;  // The largest NVLink domain.
inline constexpr int kMaxTopK = 255;      // Incoming::closes counts a token's rows in one byte.

inline constexpr int kVectorBytes = 16;  // The widest access, and what a bulk copy is aligned to.
inline constexpr int kLineBytes = 128;   // Slots, and the pieces of a row, are multiples of it.
inline constexpr int kMaxSlotBytes = 16384;
inline constexpr int kMaxFields = 4;     // The most arrays that share one packed row.
inline constexpr int kScaleBlock = 128;  // FP8 values that share a scale.

// Each run of this many of an expert's columns adds a term to the gradient of a router's weight.
inline constexpr int kColumnsPerTerm = 128;
inline constexpr int kBoxLines = 64;      // The rows that one step of a sum over rows takes.
inline constexpr int kMaxLayerParts = 8;  // Each has three tensor maps in a kernel's arguments.

inline constexpr int kMinPipeSlots = 4;  // With fewer slots, a pipe would leave its link idle.
inline constexpr int kMaxPipeSlots = 32;
inline constexpr int kMaxRoundTokens = 32;  // RoundTokens has a bit for each.

// The numbers of buffer sets, where calls have halves. Send halves can hold all but one.
inline constexpr int kRowSets = 3;
inline constexpr int kControlSets = 5;  // For plan and the weights.

// The sizes of types in csrc/wire and csrc/protocol, which static_asserts check.
inline constexpr int kReceiptBytes = 16;
inline constexpr int kSignalBytes = 8;
inline constexpr int kChoiceBytes = 8;
inline constexpr int kExpertCountBytes = 8;
inline constexpr int kRoundTokensBytes = 8;
inline constexpr int kPlanHeaderBytes = 16;
inline constexpr int kRequestBytes = 8;

}  // namespace jax_ep
