// Every weight format, decoded to one common form: a chunk of 256 int16 and one float unit.
//
// `decode(bytes, emit)` calls emit(offset, Shorts) for each part of the chunk and returns the unit.
// No value exceeds kWeightRange, whatever the bytes are.
// `dot(bytes, x, sum)` adds the chunk's product with one row of inputs.
//
// From the instruction set come `load_groups(p, stride)`, a register of bytes whose second group of
// 32, if it has room for one, lies at `stride`; and `Spread<span>(eight)[at]`, which gives each
// lane of the register at weight `at` the one of eight values that belongs to its `span` weights.
#pragma once

namespace la_jax {
namespace {

constexpr int kChunk = 256;
constexpr float kWeightRange = 4096;

// The factor that takes `peak` to `range`; finite even for a peak of zero.
INLINE float gain_to(float range, float peak) { return range / max(peak, 1e-30f); }

// Shifts right by `bits`, or left if that is negative. A register that holds a second group of 32
// bytes shifts it `more`, in the same direction.
INLINE Shorts shift_groups(Shorts v, int bits, int more) {
  typedef uint16_t Unsigned __attribute__((vector_size(kBytes)));
  if constexpr (kBytes > 32) {
    Unsigned each = {};
    UNROLL for (int i = 0; i < kShorts; i++) each[i] = abs(bits + i / 16 * more);
    return (Shorts)(bits < 0 ? (Unsigned)v << each : (Unsigned)v >> each);
  }
  return (Shorts)(bits < 0 ? (Unsigned)v << -bits : (Unsigned)v >> bits);
}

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

// One chunk of a lone input row, in the forms that the formats multiply by.
struct alignas(64) RowChunk {
  float floats[kChunk];
  int16_t values[kChunk];  // evens first
  int16_t evens_less_odds[kChunk / 2];
  Floats8 unit;  // over 256, as the products want it
  Floats8 sums_of_32, sums_of_16[2];
};

// A dot product whose lanes are yet to be added up.
struct RowSum {
  INLINE RowSum() { lanes[0] = lanes[1] = Floats{}; }  // with `= {}`, GCC clears them in memory
  INLINE void add(int at, Ints products, Ints scale) {
    lanes[at / kBytes % 2] += to_floats(products) * (Floats)scale;
  }
  INLINE float value() const { return total(fold(lanes[0] + lanes[1], plus) + fold(groups, plus)); }
  Floats lanes[2];  // two, to halve the chain of dependent additions
  Floats8 groups = {};
};

template <int kItemBytes, Floats (*kRead)(const void*)> struct FloatFormat {
  static constexpr int kBlockWeights = 1, kBlockBytes = kItemBytes;
  static constexpr bool kEvensFirst = false;
  template <class Emit> static INLINE float decode(const uint8_t* bytes, Emit emit) {
    auto read = [bytes](int at) { return kRead(bytes + at * kItemBytes); };
    float peak = chunk_peak(read);
    round_chunk(read, gain_to(kWeightRange, peak), emit);
    return peak * (1 / kWeightRange);
  }
  static INLINE void dot(const uint8_t* bytes, const RowChunk& x, RowSum& sum) {
    UNROLL for (int at = 0; at < kChunk; at += kFloats) {
      sum.lanes[at / kFloats % 2] += kRead(bytes + at * kItemBytes) * load<Floats>(x.floats + at);
    }
  }
};
INLINE Floats widen_bfloats(const void* p) { return (Floats)(widen_shorts(p) << 16); }
using F32 = FloatFormat<4, load<Floats>>;
using F16 = FloatFormat<2, widen_halves>;
using BF16 = FloatFormat<2, widen_bfloats>;

// The quantized formats have a code for each weight and a scale for each group. `codes(bytes, at)`
// gives a register of them, a byte each. Moving those to the top of an int16 is cheaper than
// widening them, but parts the even ones from the odd: so the inputs are put in that order too.
struct Quantized {
  static constexpr bool kEvensFirst = true;
  static INLINE Shorts evens(Shorts codes) { return codes << 8; }
  static INLINE Shorts odds(Shorts codes) { return codes & -256; }

  // Emits code * step / 128 - offset.
  template <class Emit>
  static INLINE void emit_scaled(int at, Shorts codes, Ints step, Ints offset, Emit emit) {
    emit(at, fraction_of(evens(codes), (Shorts)step) - (Shorts)offset);
    emit(at + kShorts, fraction_of(odds(codes), (Shorts)step) - (Shorts)offset);
  }

  // 256 * code * input. A lane sums four, which an int32 just holds.
  static INLINE Ints signed_products(Shorts codes, const RowChunk& x, int at) {
    Ints sum = products(evens(codes), load<Shorts>(x.values + at));
    return add_products(sum, odds(codes), load<Shorts>(x.values + at + kShorts));
  }

  // The same with one mask less: each even code, left in place, meets a 256th of the odd input,
  // which has been taken off its own.
  static INLINE Ints unsigned_products(Shorts codes, const RowChunk& x, int at) {
    Ints sum = products(codes, load<Shorts>(x.values + at + kShorts));
    return add_products(sum, evens(codes), load<Shorts>(x.evens_less_odds + at / 2));
  }
};

// Blocks of a float16 scale and 32 int8. Each scale becomes a fraction of the chunk's largest.
struct Q8_0 : Quantized {
  static constexpr int kBlockWeights = 32, kBlockBytes = 34;
  static INLINE Shorts codes(const uint8_t* bytes, int at) {
    return load_groups(bytes + at / 32 * kBlockBytes + 2 + at % 32, kBlockBytes);
  }

  template <class Emit> static INLINE float decode(const uint8_t* bytes, Emit emit) {
    Floats8 scales = read_halves<kBlockBytes>(bytes);
    float peak = largest_magnitude(scales);
    Spread<32> steps(paired_shorts(scales * gain_to(32 * 128, peak)));
    UNROLL for (int at = 0; at < kChunk; at += kBytes) {
      emit_scaled(at, codes(bytes, at), steps[at], Ints{}, emit);
    }
    return peak * (1.0f / 32);
  }

  static INLINE void dot(const uint8_t* bytes, const RowChunk& x, RowSum& sum) {
    Spread<32> scales(read_halves<kBlockBytes>(bytes) * x.unit);
    UNROLL for (int at = 0; at < kChunk; at += kBytes) {
      sum.add(at, signed_products(codes(bytes, at), x, at), scales[at]);
    }
  }
};

// Q4_K and Q5_K: weight = d * scale * code - dmin * minimum, with eight 6-bit scales and minimums.
template <int kBits> struct OffsetKQuant : Quantized {
  static constexpr int kBlockWeights = 256, kBlockBytes = 16 + 32 * kBits;
  enum Field { kScales, kMinimums };

  // The first four have a byte each. The rest have a nibble, and the spare top bits of those bytes.
  static INLINE Floats8 read(const uint8_t* bytes, Field field) {
    Ints8 own = load<int32_t>(bytes + 4 + 4 * field) >> Ints8{0, 8, 16, 24, 2, 10, 18, 26};
    Ints8 nibbles = load<int32_t>(bytes + 12) >> (Ints8{0, 0, 0, 0, 0, 8, 16, 24} + 4 * field);
    own &= Ints8{63, 63, 63, 63, 48, 48, 48, 48};
    return __builtin_convertvector(own | (nibbles & Ints8{0, 0, 0, 0, 15, 15, 15, 15}), Floats8);
  }

  static INLINE Shorts codes(const uint8_t* bytes, int at) {
    const int group = at / 32;
    Shorts nibbles = load_groups(bytes + kBlockBytes - 128 + group / 2 * 32 + at % 32, 0);
    Shorts low = shift_groups(nibbles, group % 2 * 4, 4) & 0x0f0f;
    if (kBits == 4) return low;
    return low | (shift_groups(load_groups(bytes + 16 + at % 32, 0), group - 4, 1) & 0x1010);
  }

  template <class Emit> static INLINE float decode(const uint8_t* bytes, Emit emit) {
    // The unit is a whole fraction of d, which keeps scale * code exact, unless the minimums need
    // more room: then it covers both terms, whatever their signs.
    const float d = repeat_half(bytes)[0], dmin = repeat_half(bytes + 2)[0];
    float unit = d * (1.0f / (64 >> kBits));
    if (!(dmin >= 0 && dmin <= 65 * unit)) {
      unit = __builtin_fabsf(unit) + __builtin_fabsf(dmin) * (1.0f / 64);
    }
    float gain = gain_to(1, unit);
    Spread<32> steps(paired_shorts(read(bytes, kScales) * (128 * d * gain)));
    Spread<32> offsets(paired_shorts(read(bytes, kMinimums) * (dmin * gain)));
    UNROLL for (int at = 0; at < kChunk; at += kBytes) {
      emit_scaled(at, codes(bytes, at), steps[at], offsets[at], emit);
    }
    return unit;
  }

  // The minimums meet each group's sum of inputs, and never the single weights.
  static INLINE void dot(const uint8_t* bytes, const RowChunk& x, RowSum& sum) {
    Spread<32> scales(read(bytes, kScales) * (repeat_half(bytes) * x.unit));
    sum.groups -= read(bytes, kMinimums) * repeat_half(bytes + 2) * x.sums_of_32;
    UNROLL for (int at = 0; at < kChunk; at += kBytes) {
      sum.add(at, unsigned_products(codes(bytes, at), x, at), scales[at]);
    }
  }
};
using Q4_K = OffsetKQuant<4>;
using Q5_K = OffsetKQuant<5>;

// Weight = d * scale * (code - 32), with an int8 scale for every 16. That product fits as it is.
struct Q6_K : Quantized {
  static constexpr int kBlockWeights = 256, kBlockBytes = 210;
  static INLINE Shorts codes(const uint8_t* bytes, int at) {
    const int half = at / 128, group = at / 32 % 4;
    Shorts nibbles = load_groups(bytes + 64 * half + at % 64, 32);
    Shorts tops = load_groups(bytes + 128 + 32 * half + at % 32, 0);
    return (shift_groups(nibbles, group / 2 * 4, 0) & 0x0f0f) |
           (shift_groups(tops, 2 * group - 4, 2) & 0x3030);
  }
  static INLINE Floats8 scales(const uint8_t* bytes, int half) {
    return bytes_to_floats(load<uint64_t>(bytes + 192 + 8 * half));
  }

  template <class Emit> static INLINE float decode(const uint8_t* bytes, Emit emit) {
    auto of_half = [=](int half) { return Spread<16>(paired_shorts(scales(bytes, half) * 128)); };
    const Spread<16> steps[] = {of_half(0), of_half(1)};
    UNROLL for (int at = 0; at < kChunk; at += kBytes) {
      Shorts centred = (Shorts)((Bytes)codes(bytes, at) - 32);
      emit_scaled(at, centred, steps[at / 128][at % 128], Ints{}, emit);
    }
    return repeat_half(bytes + 208)[0];
  }

  static INLINE void dot(const uint8_t* bytes, const RowChunk& x, RowSum& sum) {
    const Floats8 d = repeat_half(bytes + 208), unit = d * x.unit;
    const Floats8 first = scales(bytes, 0), second = scales(bytes, 1);
    const Spread<16> halves[] = {Spread<16>(first * unit), Spread<16>(second * unit)};
    sum.groups -= (first * x.sums_of_16[0] + second * x.sums_of_16[1]) * (d * 32);
    UNROLL for (int at = 0; at < kChunk; at += kBytes) {
      sum.add(at, unsigned_products(codes(bytes, at), x, at), halves[at / 128][at % 128]);
    }
  }
};

// Calls f with the format that has this id in GGUF. False if there is none.
template <class F> bool with_format(int64_t id, F f) {
  switch (id) {
    case 0: return f(F32{}), true;
    case 1: return f(F16{}), true;
    case 8: return f(Q8_0{}), true;
    case 12: return f(Q4_K{}), true;
    case 13: return f(Q5_K{}), true;
    case 14: return f(Q6_K{}), true;
    case 30: return f(BF16{}), true;
    default: return false;
  }
}

}  // namespace
}  // namespace la_jax
