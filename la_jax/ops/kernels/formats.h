// Every weight format, decoded to one common form: a chunk of 256 int16 and one float unit.
//
// `decode(bytes, emit)` calls emit(offset, Shorts) for each part of the chunk, in any order, and
// returns the unit. No value exceeds kWeightRange, whatever the bytes are.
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

template <int kItemBytes, Floats (*kRead)(const void*)> struct FloatFormat {
  static constexpr int kBlockWeights = 1, kBlockBytes = kItemBytes;
  template <class Emit> static INLINE float decode(const uint8_t* bytes, Emit emit) {
    auto read = [bytes](int at) { return kRead(bytes + at * kItemBytes); };
    float peak = chunk_peak(read);
    round_chunk(read, gain_to(kWeightRange, peak), emit);
    return peak * (1 / kWeightRange);
  }
};
INLINE Floats widen_bfloats(const void* p) { return (Floats)(widen_shorts(p) << 16); }
using F32 = FloatFormat<4, load<Floats>>;
using F16 = FloatFormat<2, widen_halves>;
using BF16 = FloatFormat<2, widen_bfloats>;

// Blocks of a float16 scale and 32 int8. Each scale becomes a fraction of the chunk's largest.
struct Q8_0 {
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
  template <class Emit> static INLINE float decode(const uint8_t* bytes, Emit emit) {
    uint64_t a = load<uint32_t>(bytes + 4), b = load<uint32_t>(bytes + 8);
    uint64_t c = load<uint32_t>(bytes + 12);
    uint64_t scales = (a & 0x3f3f3f3f) | ((c & 0x0f0f0f0f) | (a >> 2 & 0x30303030)) << 32;
    uint64_t minimums = (b & 0x3f3f3f3f) | ((c >> 4 & 0x0f0f0f0f) | (b >> 2 & 0x30303030)) << 32;
    // The unit is a whole fraction of d, which keeps scale * q exact, unless the minimums need
    // more room: then it covers both terms, whatever their signs.
    float d = read_half(bytes), dmin = read_half(bytes + 2);
    float unit = d * (1.0f / (64 >> kBits));
    if (!(dmin >= 0 && dmin <= 65 * unit)) {
      unit = __builtin_fabsf(unit) + __builtin_fabsf(dmin) * (1.0f / 64);
    }
    float gain = gain_to(1, unit);
    Factors steps(bytes_to_floats(scales) * (d * gain));
    Factors offsets(bytes_to_floats(minimums) * (dmin * gain));

    const uint8_t* nibbles = bytes + kBlockBytes - 128;
    UNROLL for (int at = 0; at < 32; at += kShorts) {
      UNROLL for (int group = 0; group < 8; group += 2) {
        Shorts both = widen_unsigned(nibbles + 16 * group + at);
        Shorts low = both & 15, high = shift_right(both, 4);
        if constexpr (kBits == 5) {
          Shorts fifth = widen_unsigned(bytes + 16 + at) << 4;
          low |= shift_right(fifth, group) & 16;
          high |= shift_right(fifth, group + 1) & 16;
        }
        emit(32 * group + at, low * steps[group] - offsets[group]);
        emit(32 * group + 32 + at, high * steps[group + 1] - offsets[group + 1]);
      }
    }
    return unit;
  }
};
using Q4_K = OffsetKQuant<4>;
using Q5_K = OffsetKQuant<5>;

// Weight = d * scale * (q - 32), with an int8 scale for every 16. The product fits as it is.
struct Q6_K {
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
