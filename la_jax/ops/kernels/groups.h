// A chunk as eight groups of 32 bytes with a unit each: how 8-bit products see weights and inputs.
//
// The first half of the bytes holds the even groups and the second the odd ones. Each 16 bytes have
// four from each of a half's groups, so that 32 bits of a register keep to one group.
#pragma once

namespace la_jax {
namespace {

constexpr int kChunk = 256, kGroup = 32, kGroups = kChunk / kGroup, kHalf = kChunk / 2;

typedef int32_t Ints4 __attribute__((vector_size(16)));

// The factor that takes `peak` to `range`; finite even for a peak of zero.
INLINE float gain_to(float range, float peak) { return range / max(peak, 1e-30f); }

// Of two magnitudes. As integers, a NaN is the largest.
template <class Bits, class Vector> INLINE Vector larger(Vector a, Vector b) {
  return (Vector)max((Bits)a, (Bits)b);
}

// Reduces each of four vectors to one number.
template <class Combine> INLINE Floats4 reduce_four(const Floats* v, Combine combine) {
  auto two = [&](Floats4 a, Floats4 b) {
    return combine(Floats4{a[0], a[2], b[0], b[2]}, Floats4{a[1], a[3], b[1], b[3]});
  };
  return two(two(fold(v[0], combine), fold(v[1], combine)),
             two(fold(v[2], combine), fold(v[3], combine)));
}

template <int kStep> INLINE Floats hadamard_of_lanes(Floats v) {
  Floats signs;
  UNROLL for (int i = 0; i < kFloats; i++) signs[i] = i & kStep ? -1 : 1;
  v = v * signs + swap_lanes<kStep>(v);
  if constexpr (kStep > 1) return hadamard_of_lanes<kStep / 2>(v);
  return v;
}

// Rotates a group by a Hadamard transform. Done to both sides it keeps their product, and it
// spreads an outlier over the group, which would otherwise waste the others' bits.
INLINE void spread(Floats* group) {
  // Some signs are flipped first, or a smooth group would become an outlier.
  constexpr uint32_t kFlipped = 0xfe6e1cea;
  constexpr int kVectors = kGroup / kFloats;
  UNROLL for (int i = 0; i < kVectors; i++) {
    Floats factors;
    UNROLL for (int j = 0; j < kFloats; j++) {
      factors[j] = (kFlipped >> (i * kFloats + j) & 1 ? -1 : 1) / __builtin_sqrtf(kGroup);
    }
    group[i] = hadamard_of_lanes<kFloats / 2>(group[i] * factors);
  }
  UNROLL for (int step = 1; step < kVectors; step *= 2) {
    UNROLL for (int i = 0; i < kVectors; i++) {
      const Floats a = group[i], b = group[i | step];
      if (!(i & step)) group[i] = a + b, group[i | step] = a - b;
    }
  }
}

struct SpreadChunk {
  template <class Read> INLINE explicit SpreadChunk(Read read) {
    UNROLL for (int at = 0; at < kChunk; at += kFloats) vectors[at / kFloats] = read(at);
    UNROLL for (int at = 0; at < kChunk; at += kGroup) spread(vectors + at / kFloats);
  }
  INLINE Floats operator()(int at) const { return vectors[at / kFloats]; }
  Floats vectors[kChunk / kFloats];
};

// Calls emit(offset, register) for a chunk's bytes, in the order of the halves.
template <class Emit> INLINE void in_halves(const uint8_t* bytes, Emit emit) {
  UNROLL for (int at = 0; at < kChunk; at += kBytes) {
    emit(at, gather_quads(bytes + at / kHalf * kGroup, 2 * kGroup, at % kHalf / kBytes));
  }
}

// A chunk of floats, given by read(offset), with each group's largest taken to 127.
struct RoundedGroups {
  template <class Read> INLINE explicit RoundedGroups(const Read& read) {
    UNROLL for (int half = 0; half < 2; half++) {
      auto start = [half](int i) { return (2 * i + half) * kGroup; };
      Floats peaks[4], totals[4];
      UNROLL for (int i = 0; i < 4; i++) {
        peaks[i] = magnitude(read(start(i)));
        UNROLL for (int at = kFloats; at < kGroup; at += kFloats) {
          peaks[i] = larger<Ints>(peaks[i], magnitude(read(start(i) + at)));
        }
      }
      const Floats4 peak = reduce_four(peaks, larger<Ints4, Floats4>);
      const Floats4 gains = 127 / max(peak, 1e-30f - Floats4{});
      UNROLL for (int i = 0; i < 4; i++) {
        Ints sum = {};
        UNROLL for (int j = 0; j < kGroup; j += kFloats) {
          const int at = start(i) + j;
          const Ints rounded = round_to_ints(read(at) * gains[i]);
          store_bytes(bytes + at, rounded);
          sum += rounded;
        }
        totals[i] = to_floats(sum);
      }
      units[half] = peak * (1.0f / 127), sums[half] = reduce_four(totals, plus);
    }
  }
  alignas(64) uint8_t bytes[kChunk];
  Floats4 units[2], sums[2];  // by half
};

// Of eight runs of weights: unit * code - offset.
struct Scales { Floats8 units, offsets; };

// A chunk of weights: unit * byte - offset. Signed bytes are stored through `as_unsigned`.
struct ByteChunk {
  uint8_t* bytes;
  Floats4 units[2], offsets[2];  // by half
};

INLINE Shorts as_unsigned(Shorts signed_bytes) {
  return (Shorts)((Bytes)signed_bytes ^ uint8_t(128 - kByteShift));
}

// For a format that has no codes in groups of 32. Its inputs are spread too.
template <class Read> INLINE void round_to_bytes(Read read, ByteChunk& out) {
  const RoundedGroups rounded{SpreadChunk(read)};
  in_halves(rounded.bytes, [&](int at, Shorts v) { store(out.bytes + at, as_unsigned(v)); });
  out.units[0] = rounded.units[0], out.units[1] = rounded.units[1];
}

}  // namespace
}  // namespace la_jax
