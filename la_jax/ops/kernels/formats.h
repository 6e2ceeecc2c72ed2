// Every weight format, decoded to one common form: a chunk of 256 int16 and one float unit.
//
// `scaling(bytes)` finds the unit, and `decode(bytes, scaling, emit)` calls emit(offset, Shorts)
// for each part. No value exceeds kWeightRange, whatever the bytes are. The order is whichever is
// cheapest, and `arrange(inputs)` puts a chunk of inputs in the same.
// `dot(bytes, x, sum)` adds the chunk's product with a lone row of inputs, given as its `Row`.
// `to_bytes(bytes, out)` gives the chunk as groups.h has it, in codes of `kCodeBits`; `kGrouped`
// says that the file has it so already.
// For strips.h, a quantized format also gives a group's `codes`, which have `kBits` and a sign only
// if that is 8, and the `scales` of eight runs of `kSpan`.
#pragma once

#include "groups.h"

namespace la_jax {
namespace {

constexpr float kWeightRange = 4096;
constexpr float kInputLength = 32600;  // leaves room for rounding

// Rounds a chunk of floats, given by read(offset), after multiplying by `gain`.
template <class Read, class Emit> INLINE void round_chunk(Read read, float gain, Emit emit) {
  UNROLL for (int at = 0; at < kChunk; at += kShorts) {
    emit(at, narrow(round_to_ints(read(at) * gain), round_to_ints(read(at + kFloats) * gain)));
  }
}

template <class Read> INLINE float chunk_peak(Read read) {
  Floats even = {}, odd = {};
  UNROLL for (int at = 0; at < kChunk; at += kShorts) {
    even = max(even, magnitude(read(at)));
    odd = max(odd, magnitude(read(at + kFloats)));
  }
  return largest(max(even, odd));
}

// Rounds a chunk of input floats into `out`, and returns its unit: NaN if any input is.
INLINE float round_inputs(const uint8_t* floats, int16_t* out, float range = kInputLength) {
  auto read = [floats](int at) { return load<Floats>(floats + 4 * at); };
  float shrink = gain_to(1, chunk_peak(read));  // keeps the squares within float32
  Floats squares = {};
  UNROLL for (int at = 0; at < kChunk; at += kFloats) {
    squares += (read(at) * shrink) * (read(at) * shrink);
  }
  float length = __builtin_sqrtf(total(squares)) / shrink;
  round_chunk(read, gain_to(range, length), [out](int at, Shorts v) { store(out + at, v); });
  return length * (1 / range);
}

// The sum of each kSpan rounded inputs. Offsets meet these, so that the roundings cancel.
template <int kSpan> INLINE void sum_groups(const int16_t* values, float unit, float* sums) {
  for (int group = 0; group < kChunk / kSpan; group++) {
    int32_t sum = 0;
    for (int i = 0; i < kSpan; i++) sum += values[group * kSpan + i];
    sums[group] = sum * unit;
  }
}

// A dot product whose lanes are yet to be added up.
struct RowSum {
  INLINE RowSum() { lanes[0] = lanes[1] = Floats{}; }  // with `= {}`, GCC clears them in memory
  INLINE float value() const {
    return total(fold(lanes[0] + lanes[1], plus) - fold(offsets, plus));
  }
  Floats lanes[2];  // two, to halve the chain of dependent additions
  Floats8 offsets = {};  // to be taken off
};

template <int kItemBytes, Floats (*kRead)(const void*)> struct FloatFormat {
  static constexpr int kBlockWeights = 1, kBlockBytes = kItemBytes, kCodeBits = 8;
  static constexpr bool kGrouped = false;
  static void arrange(int16_t*) {}
  static INLINE auto reader(const uint8_t* bytes) {
    return [bytes](int at) { return kRead(bytes + at * kItemBytes); };
  }

  struct Scaling { float unit, gain; };
  static INLINE Scaling scaling(const uint8_t* bytes) {
    const float peak = chunk_peak(reader(bytes));
    return {peak * (1 / kWeightRange), gain_to(kWeightRange, peak)};
  }
  template <class Emit>
  static INLINE void decode(const uint8_t* bytes, const Scaling& by, Emit emit) {
    round_chunk(reader(bytes), by.gain, emit);
  }
  static INLINE void to_bytes(const uint8_t* bytes, ByteChunk& out) {
    round_to_bytes(reader(bytes), out);
  }

  struct alignas(64) Row {
    explicit Row(const uint8_t* inputs) { memcpy(floats, inputs, sizeof floats); }
    float floats[kChunk];
  };
  static INLINE void dot(const uint8_t* bytes, const Row& x, RowSum& sum) {
    UNROLL for (int at = 0; at < kChunk; at += kFloats) {
      sum.lanes[at / kFloats % 2] += kRead(bytes + at * kItemBytes) * load<Floats>(x.floats + at);
    }
  }
};
INLINE Floats widen_bfloats(const void* p) { return (Floats)(widen_shorts(p) << 16); }
using F32 = FloatFormat<4, load<Floats>>;
using F16 = FloatFormat<2, widen_halves>;
using BF16 = FloatFormat<2, widen_bfloats>;

// The quantized formats have a code for each weight and a scale for each group, and read a register
// of codes at a time, a byte each. Moving those to the top of an int16 is cheaper than widening
// them, but parts the even ones from the odd.
struct Quantized {
  static INLINE Shorts evens(Shorts codes) { return codes << 8; }
  static INLINE Shorts odds(Shorts codes) { return codes & -256; }

  static void arrange(int16_t* inputs) {
    UNROLL for (int at = 0; at < kChunk; at += kBytes) {
      Ints a = load<Ints>(inputs + at), b = load<Ints>(inputs + at + kShorts);
      store(inputs + at, narrow(a << 16 >> 16, b << 16 >> 16));
      store(inputs + at + kShorts, narrow(a >> 16, b >> 16));
    }
  }

  // Emits code * step / 128 - offset.
  template <class Emit>
  static INLINE void emit_scaled(int at, Shorts codes, Ints step, Ints offset, Emit emit) {
    emit(at, fraction_of(evens(codes), (Shorts)step) - (Shorts)offset);
    emit(at + kShorts, fraction_of(odds(codes), (Shorts)step) - (Shorts)offset);
  }
};

// A constant with value(lane) in each 32 bits.
template <class Value> INLINE Unsigned by_lane(Value value) {
  Unsigned each = {};
  UNROLL for (int lane = 0; lane < kFloats; lane++) each[lane] = value(lane);
  return each;
}

// Shifts each 32 bits right by bits(lane), or left if the first lane's is negative. The callers
// mask off what crosses from one byte to the next.
template <class Bits> INLINE Shorts shift_lanes(Shorts v, Bits bits) {
  const Unsigned each = by_lane([&](int lane) { return abs(bits(lane)); });
  return (Shorts)(bits(0) < 0 ? (Unsigned)v << each : (Unsigned)v >> each);
}

}  // namespace
}  // namespace la_jax
