// Every weight format, decoded to one common form: a chunk of 256 int16 and one float unit.
//
// `decode(bytes, emit)` calls emit(offset, Shorts) for each part of the chunk, in any order, and
// returns the unit. No value exceeds kWeightRange, whatever the bytes are.
// `dot(bytes, x, sum)` adds the chunk's product with one row of inputs.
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
  Floats8 group_sums;      // of each 32 floats
  float unit;
};

// A dot product whose lanes are yet to be added up.
struct RowSum {
  INLINE RowSum() {  // one by one, or GCC clears them in memory
    UNROLL for (Floats& each : lanes) each = Floats{};
  }
  INLINE float value() const {
    return total((lanes[0] + lanes[1]) + (lanes[2] + lanes[3])) + total(groups);
  }
  Floats lanes[4];  // several, to shorten the chain of dependent additions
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
      sum.lanes[at / kFloats % 4] += kRead(bytes + at * kItemBytes) * load<Floats>(x.floats + at);
    }
  }
};
INLINE Floats widen_bfloats(const void* p) { return (Floats)(widen_shorts(p) << 16); }
using F32 = FloatFormat<4, load<Floats>>;
using F16 = FloatFormat<2, widen_halves>;
using BF16 = FloatFormat<2, widen_bfloats>;

// The quantized formats have a code for each weight and a scale for each group. `codes(bytes, at)`
// gives a register of them, a signed byte each. Moving those to the top of an int16 is cheaper than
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

  // Adds 256 * code * input * scale. A lane has four products, which an int32 just holds.
  static INLINE void add_scaled(int at, Shorts codes, Ints scale, const RowChunk& x, RowSum& sum) {
    Ints lanes = products(evens(codes), load<Shorts>(x.values + at));
    lanes = add_products(lanes, odds(codes), load<Shorts>(x.values + at + kShorts));
    sum.lanes[at / kBytes % 4] += to_floats(lanes) * (Floats)scale;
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
      add_scaled(at, codes(bytes, at), scales[at], x, sum);
    }
  }
};

// Q4_K and Q5_K: weight = d * scale * code - dmin * minimum, with eight 6-bit scales and minimums.
template <int kBits> struct OffsetKQuant : Quantized {
  static constexpr int kBlockWeights = 256, kBlockBytes = 16 + 32 * kBits;
  struct Header {
    INLINE explicit Header(const uint8_t* bytes) : d(read_half(bytes)), dmin(read_half(bytes + 2)) {
      uint64_t a = load<uint32_t>(bytes + 4), b = load<uint32_t>(bytes + 8);
      uint64_t c = load<uint32_t>(bytes + 12);
      scales = bytes_to_floats((a & 0x3f3f3f3f) | ((c & 0x0f0f0f0f) | (a >> 2 & 0x30303030)) << 32);
      minimums =
          bytes_to_floats((b & 0x3f3f3f3f) | ((c >> 4 & 0x0f0f0f0f) | (b >> 2 & 0x30303030)) << 32);
    }
    float d, dmin;
    Floats8 scales, minimums;
  };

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
    const Header h(bytes);
    float unit = h.d * (1.0f / (64 >> kBits));
    if (!(h.dmin >= 0 && h.dmin <= 65 * unit)) {
      unit = __builtin_fabsf(unit) + __builtin_fabsf(h.dmin) * (1.0f / 64);
    }
    float gain = gain_to(1, unit);
    Spread<32> steps(paired_shorts(h.scales * (128 * h.d * gain)));
    Spread<32> offsets(paired_shorts(h.minimums * (h.dmin * gain)));
    UNROLL for (int at = 0; at < kChunk; at += kBytes) {
      emit_scaled(at, codes(bytes, at), steps[at], offsets[at], emit);
    }
    return unit;
  }

  // The minimums meet each group's sum of inputs, and never the single weights.
  static INLINE void dot(const uint8_t* bytes, const RowChunk& x, RowSum& sum) {
    const Header h(bytes);
    Spread<32> scales(h.scales * (h.d * x.unit));
    UNROLL for (int at = 0; at < kChunk; at += kBytes) {
      add_scaled(at, codes(bytes, at), scales[at], x, sum);
    }
    sum.groups -= h.minimums * h.dmin * x.group_sums;
  }
};
using Q4_K = OffsetKQuant<4>;
using Q5_K = OffsetKQuant<5>;

// Weight = d * scale * code, with an int8 scale for every 16. That product fits as it is.
struct Q6_K : Quantized {
  static constexpr int kBlockWeights = 256, kBlockBytes = 210;
  static INLINE Shorts codes(const uint8_t* bytes, int at) {
    const int half = at / 128, group = at / 32 % 4;
    Shorts nibbles = load_groups(bytes + 64 * half + at % 64, 32);
    Shorts tops = load_groups(bytes + 128 + 32 * half + at % 32, 0);
    Shorts stored = (shift_groups(nibbles, group / 2 * 4, 0) & 0x0f0f) |
                    (shift_groups(tops, 2 * group - 4, 2) & 0x3030);
    return (Shorts)((Bytes)stored - 32);
  }
  static INLINE Floats8 scales(const uint8_t* bytes, int half) {
    return bytes_to_floats(load<uint64_t>(bytes + 192 + 8 * half));
  }

  template <class Emit> static INLINE float decode(const uint8_t* bytes, Emit emit) {
    auto of_half = [=](int half) { return Spread<16>(paired_shorts(scales(bytes, half) * 128)); };
    const Spread<16> steps[] = {of_half(0), of_half(1)};
    UNROLL for (int at = 0; at < kChunk; at += kBytes) {
      emit_scaled(at, codes(bytes, at), steps[at / 128][at % 128], Ints{}, emit);
    }
    return read_half(bytes + 208);
  }

  static INLINE void dot(const uint8_t* bytes, const RowChunk& x, RowSum& sum) {
    const float d = read_half(bytes + 208) * x.unit;
    const Spread<16> halves[] = {Spread<16>(scales(bytes, 0) * d), Spread<16>(scales(bytes, 1) * d)};
    UNROLL for (int at = 0; at < kChunk; at += kBytes) {
      add_scaled(at, codes(bytes, at), halves[at / 128][at % 128], x, sum);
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
