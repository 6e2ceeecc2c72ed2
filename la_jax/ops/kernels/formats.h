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

INLINE Shorts shift_right(Shorts v, int bits) {
  typedef uint16_t Unsigned __attribute__((vector_size(kBytes)));
  return (Shorts)((Unsigned)v >> bits);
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
  int16_t values[kChunk];
  Floats8 group_sums;  // of each 32 values, times the unit
  float unit;
};

// A dot product whose lanes are yet to be added up.
struct RowSum {
  Floats lanes = {};
  Floats8 groups = {};
};

class Products {
 public:
  INLINE explicit Products(const RowChunk& x) : x_(x) {}
  INLINE void add(int at, Shorts weights) {
    Ints& sum = sums_[at / 32 % 2];  // two, to halve the chain of dependent additions
    sum = add_products(sum, weights, load<Shorts>(x_.values + at));
  }
  INLINE Floats times(float unit) { return to_floats(sums_[0] + sums_[1]) * (unit * x_.unit); }

 private:
  const RowChunk& x_;
  Ints sums_[2] = {};
};

// For the formats that have no shorter way to a dot product than decoding.
template <class Format> struct DecodingDot {
  static INLINE void dot(const uint8_t* bytes, const RowChunk& x, RowSum& sum) {
    Products products(x);
    float unit = Format::decode(bytes, [&](int at, Shorts w) { products.add(at, w); });
    sum.lanes += products.times(unit);
  }
};

template <int kItemBytes, Floats (*kRead)(const void*)> struct FloatFormat {
  static constexpr int kBlockWeights = 1, kBlockBytes = kItemBytes;
  template <class Emit> static INLINE float decode(const uint8_t* bytes, Emit emit) {
    auto read = [bytes](int at) { return kRead(bytes + at * kItemBytes); };
    float peak = chunk_peak(read);
    round_chunk(read, gain_to(kWeightRange, peak), emit);
    return peak * (1 / kWeightRange);
  }
  static INLINE void dot(const uint8_t* bytes, const RowChunk& x, RowSum& sum) {
    Floats sums[4] = {};
    UNROLL for (int at = 0; at < kChunk; at += kFloats) {
      sums[at / kFloats % 4] += kRead(bytes + at * kItemBytes) * load<Floats>(x.floats + at);
    }
    sum.lanes += (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
};
INLINE Floats widen_bfloats(const void* p) { return (Floats)(widen_shorts(p) << 16); }
using F32 = FloatFormat<4, load<Floats>>;
using F16 = FloatFormat<2, widen_halves>;
using BF16 = FloatFormat<2, widen_bfloats>;

// Blocks of a float16 scale and 32 int8. Each scale becomes a fraction of the chunk's largest.
struct Q8_0 : DecodingDot<Q8_0> {
  static constexpr int kBlockWeights = 32, kBlockBytes = 34;
  template <class Emit> static INLINE float decode(const uint8_t* bytes, Emit emit) {
    Floats8 scales = read_halves<kBlockBytes>(bytes);
    float peak = largest_magnitude(scales);
    Factors fractions(scales * gain_to(4096, peak));  // 4096 / 32768 of 256 q is 32 q
    UNROLL for (int at = 0; at < kChunk; at += kShorts) {
      Shorts q = widen_signed(bytes + at / 32 * kBlockBytes + 2 + at % 32);
      emit(at, fraction_of(q << 8, fractions[at / 32]));
    }
    return peak * (1.0f / 32);
  }
};

// Q4_K and Q5_K: weight = d * scale * q - dmin * minimum, with eight 6-bit scales and minimums.
template <int kBits> struct OffsetKQuant {
  static constexpr int kBlockWeights = 256, kBlockBytes = 16 + 32 * kBits;
  struct Header {
    INLINE explicit Header(const uint8_t* bytes) : d(read_half(bytes)), dmin(read_half(bytes + 2)) {
      uint64_t a = load<uint32_t>(bytes + 4), b = load<uint32_t>(bytes + 8);
      uint64_t c = load<uint32_t>(bytes + 12);
      scales = (a & 0x3f3f3f3f) | ((c & 0x0f0f0f0f) | (a >> 2 & 0x30303030)) << 32;
      minimums = (b & 0x3f3f3f3f) | ((c >> 4 & 0x0f0f0f0f) | (b >> 2 & 0x30303030)) << 32;
    }
    float d, dmin;
    uint64_t scales, minimums;
  };

  template <class Emit> static INLINE void each_q(const uint8_t* bytes, Emit emit) {
    const uint8_t* nibbles = bytes + kBlockBytes - 128;
    UNROLL for (int group = 0; group < 8; group += 2) {
      UNROLL for (int at = 0; at < 32; at += kShorts) {
        Shorts both = widen_unsigned(nibbles + 16 * group + at);
        Shorts low = both & 15, high = shift_right(both, 4);
        if constexpr (kBits == 5) {
          Shorts fifth = widen_unsigned(bytes + 16 + at) << 4;
          low |= shift_right(fifth, group) & 16;
          high |= shift_right(fifth, group + 1) & 16;
        }
        emit(32 * group + at, low);
        emit(32 * group + 32 + at, high);
      }
    }
  }

  template <class Emit> static INLINE float decode(const uint8_t* bytes, Emit emit) {
    // The unit is a whole fraction of d, which keeps scale * q exact, unless the minimums need
    // more room: then it covers both terms, whatever their signs.
    const Header h(bytes);
    float unit = h.d * (1.0f / (64 >> kBits));
    if (!(h.dmin >= 0 && h.dmin <= 65 * unit)) {
      unit = __builtin_fabsf(unit) + __builtin_fabsf(h.dmin) * (1.0f / 64);
    }
    float gain = gain_to(1, unit);
    Factors steps(bytes_to_floats(h.scales) * (h.d * gain));
    Factors offsets(bytes_to_floats(h.minimums) * (h.dmin * gain));
    each_q(bytes, [&](int at, Shorts q) { emit(at, q * steps[at / 32] - offsets[at / 32]); });
    return unit;
  }

  // The minimums meet each group's sum of inputs, and never the single weights.
  static INLINE void dot(const uint8_t* bytes, const RowChunk& x, RowSum& sum) {
    const Header h(bytes);
    Products products(x);
    each_q(bytes, [&](int at, Shorts q) { products.add(at, q * repeat_byte(h.scales, at / 32)); });
    sum.lanes += products.times(h.d);
    sum.groups -= bytes_to_floats(h.minimums) * h.dmin * x.group_sums;
  }
};
using Q4_K = OffsetKQuant<4>;
using Q5_K = OffsetKQuant<5>;

// Weight = d * scale * (q - 32), with an int8 scale for every 16. The product fits as it is.
struct Q6_K : DecodingDot<Q6_K> {
  static constexpr int kBlockWeights = 256, kBlockBytes = 210;
  template <class Emit> static INLINE float decode(const uint8_t* bytes, Emit emit) {
    Factors first(bytes_to_floats(load<uint64_t>(bytes + 192)));
    Factors second(bytes_to_floats(load<uint64_t>(bytes + 200)));
    Shorts lane = {};
    UNROLL for (int i = 0; i < kShorts; i++) lane[i] = i;
    UNROLL for (int half = 0; half < 2; half++) {
      const Factors& scales = half ? second : first;
      UNROLL for (int at = 0; at < 128; at += kShorts) {
        int quarter = at / 32;
        Shorts low = widen_unsigned(bytes + 64 * half + at % 64);
        Shorts high = widen_unsigned(bytes + 128 + 32 * half + at % 32) << 4;
        Shorts q = (quarter < 2 ? low & 15 : shift_right(low, 4)) |
                   (shift_right(high, 2 * quarter) & 48);
        Shorts scale = scales[at / 16];
        if constexpr (kShorts > 16) scale = lane < 16 ? scale : scales[at / 16 + 1];
        emit(128 * half + at, (q - 32) * scale);
      }
    }
    return read_half(bytes + 208);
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
