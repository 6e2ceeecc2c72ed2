// The k-quants, whose block is a chunk: formats in the sense of formats.h.
#pragma once

#include "formats.h"

namespace la_jax {
namespace {

// Shifts each 32 bits right by bits(lane), or left if the first lane's is negative. The callers
// mask off what crosses from one byte to the next.
template <class Bits> INLINE Shorts shift_lanes(Shorts v, Bits bits) {
  typedef uint32_t Unsigned __attribute__((vector_size(kBytes)));
  Unsigned each = {};
  UNROLL for (int lane = 0; lane < kFloats; lane++) each[lane] = abs(bits(lane));
  return (Shorts)(bits(0) < 0 ? (Unsigned)v << each : (Unsigned)v >> each);
}

// Codes have no sign here, which saves `dot` a mask: an even code, left in place under the odd one,
// meets a 256th of the odd input, so that much is taken off its own input beforehand.
// The weights' offsets meet each group's sum of inputs, and never the single ones.
struct KQuant : Quantized {
  static constexpr int kBlockWeights = kChunk;

  static void prepare(RowChunk& x) {
    float pairs[kChunk / 2];  // as the codes meet them, so that the roundings cancel
    UNROLL for (int at = 0; at < kChunk; at += kShorts) {
      const Ints both = load<Ints>(x.values + at);
      const Ints odd = both >> 16, even = (both << 16 >> 16) - ((odd + 128) >> 8);
      store(x.values + at, odd << 16 | (even & 0xffff));
      store(pairs + at / 2, to_floats(256 * even + 257 * odd) * x.unit);
    }
    UNROLL for (int i = 0; i < 16; i++) x.sums_of_16[i] = total(load<Floats8>(pairs + 8 * i));
    for (int i = 0; i < 8; i++) x.sums_of_32[i] = x.sums_of_16[2 * i] + x.sums_of_16[2 * i + 1];
  }
};

// Q4_K and Q5_K: weight = d * scale * code - dmin * minimum, for eight groups of 32. Two groups
// share 32 bytes, as their low and their high nibbles. A register takes a piece from each such
// pair, so that a lane keeps to one group and is scaled only once.
template <int kBits> struct OffsetKQuant : KQuant {
  static constexpr int kBlockBytes = 16 + 32 * kBits, kPiece = kBytes / 4;

  // Six bits each. The first four have a byte; the rest a nibble, and those bytes' spare bits.
  struct Header {
    INLINE explicit Header(const uint8_t* bytes) {
      const Ints8 kNibbleAt = {0, 8, 16, 24, 4, 12, 20, 28};
      const Ints8 own = widen_bytes(bytes + 4);
      const Ints8 nibbles = (Ints8{} + load<int32_t>(bytes + 12)) >> kNibbleAt;
      const Floats8 a = to_floats8(own & 63), b = to_floats8((own >> 2 & 48) | (nibbles & 15));
      scales = Floats8{a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]};
      minimums = Floats8{a[4], a[5], a[6], a[7], b[4], b[5], b[6], b[7]};
    }
    Floats8 scales, minimums;
  };

  // Calls use(offset, 0 for low nibbles or 1 for high, codes).
  template <class Use> static INLINE void each_register(const uint8_t* bytes, Use use) {
    UNROLL for (int piece = 0; piece < 32 / kPiece; piece++) {
      const Shorts nibbles = gather_pieces(bytes + kBlockBytes - 128, piece);
      const Shorts fifths = shift_lanes(repeat_piece(bytes + 16 + piece * kPiece),
                                        [](int lane) { return lane / (kFloats / 4) * 2; });
      UNROLL for (int high = 0; high < 2; high++) {
        Shorts codes = nibbles >> 4 * high & 0x0f0f;
        if (kBits == 5) codes |= fifths << (4 - high) & 0x1010;
        use((2 * piece + high) * kBytes, high, codes);
      }
    }
  }

  static void arrange(int16_t* inputs) {
    int16_t natural[kChunk];
    memcpy(natural, inputs, sizeof natural);
    UNROLL for (int i = 0; i < kChunk / kPiece; i++) {
      const int pair = i % 4, high = i / 4 % 2, piece = i / 8;
      memcpy(inputs + i * kPiece, natural + 64 * pair + 32 * high + piece * kPiece, 2 * kPiece);
    }
    Quantized::arrange(inputs);
  }

  template <class Emit> static INLINE float decode(const uint8_t* bytes, Emit emit) {
    // The unit is a whole fraction of d, which keeps scale * code exact, unless the minimums need
    // more room: then it covers both terms, whatever their signs.
    const float d = repeat_half(bytes)[0], dmin = repeat_half(bytes + 2)[0];
    float unit = d * (1.0f / (64 >> kBits));
    if (!(dmin >= 0 && dmin <= 65 * unit)) {
      unit = __builtin_fabsf(unit) + __builtin_fabsf(dmin) * (1.0f / 64);
    }
    const float gain = gain_to(1, unit);
    const Header header(bytes);
    const Floats8 steps = paired_shorts(header.scales * (128 * d * gain));
    const Floats8 offsets = paired_shorts(header.minimums * (dmin * gain));
    each_register(bytes, [&](int at, int high, Shorts codes) {
      emit_scaled(at, codes, every_other(steps, high), every_other(offsets, high), emit);
    });
    return unit;
  }

  static INLINE void dot(const uint8_t* bytes, const RowChunk& x, RowSum& sum) {
    const Header header(bytes);
    const Floats8 scales = header.scales * (repeat_half(bytes) * x.unit);
    sum.add_offsets(header.minimums * repeat_half(bytes + 2), x.sums_of_32);
    Ints lanes[] = {Ints{}, Ints{}};
    each_register(bytes, [&](int at, int high, Shorts codes) {
      lanes[high] += times_inputs(evens(codes), codes, x, at);
    });
    sum.add(0, lanes[0], every_other(scales, 0));
    sum.add(1, lanes[1], every_other(scales, 1));
  }
};
using Q4_K = OffsetKQuant<4>;
using Q5_K = OffsetKQuant<5>;

// Weight = d * scale * (code - 32), with an int8 scale for every 16. That product fits as it is.
struct Q6_K : KQuant {
  static constexpr int kBlockBytes = 210;
  static INLINE Shorts codes(const uint8_t* bytes, int at) {
    const int half = at / 128, group = at / 32 % 4;
    const Shorts nibbles = load_groups(bytes + 64 * half + at % 64, 32) >> group / 2 * 4;
    const Shorts tops = shift_lanes(load_groups(bytes + 128 + 32 * half + at % 32, 0),
                                    [group](int lane) { return 2 * (group + lane / 8) - 4; });
    return (nibbles & 0x0f0f) | (tops & 0x3030);
  }
  static INLINE Floats8 scales(const uint8_t* bytes, int half) {
    return to_floats8(widen_bytes(bytes + 192 + 8 * half));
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
    sum.add_offsets(first * (d * 32), x.sums_of_16);
    sum.add_offsets(second * (d * 32), x.sums_of_16 + 8);
    UNROLL for (int at = 0; at < kChunk; at += kBytes) {
      const Shorts both = codes(bytes, at);
      sum.add(at / kBytes, times_inputs(evens(both), both, x, at), halves[at / 128][at % 128]);
    }
  }
};

}  // namespace
}  // namespace la_jax
