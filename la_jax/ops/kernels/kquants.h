// The common k-quants, whose block is a chunk. Each has its own way through formats.h, for speed.
#pragma once

#include "formats.h"

namespace la_jax {
namespace {

// Codes are small and have no sign here, so `dot` leaves them as bytes and multiplies them by each
// input's high and low byte apart. The weights' offsets meet each group's sum of inputs.
// `per_scale` and `per_offset` take over the constant factors of a format's two terms.
template <int kSpan> struct alignas(64) ByteRow {
  ByteRow(const uint8_t* inputs, void (*order)(int16_t*), float per_scale, float per_offset) {
    alignas(64) int16_t values[kChunk];
    const float own_unit = round_inputs(inputs, values);
    sum_groups<kSpan>(values, own_unit * per_offset, sums);
    order(values);
    for (int i = 0; i < kChunk; i++) high[i] = (values[i] + 128) >> 8, low[i] = values[i];
    unit = own_unit * per_scale;
  }
  int8_t high[kChunk], low[kChunk];
  float sums[kChunk / kSpan], unit;
};

// Products of codes and inputs whose lanes each keep to one group.
struct GroupSum {
  template <class Row> INLINE void add(Shorts codes, const Row& x, int at) {
    high = add_byte_products(high, codes, load<Shorts>(x.high + at));
    low = add_byte_products(low, codes, load<Shorts>(x.low + at));
  }
  ByteSum high = {}, low = {};
};

// The inputs' length bounds the whole of this, which fits an int32 even where a part wraps.
struct ChunkSum {
  INLINE void add(const GroupSum& groups, Ints scales) {
    high += scale_byte_sum(groups.high, scales), low += scale_byte_sum(groups.low, scales);
  }
  INLINE Floats value() const { return to_floats((Ints)(((Unsigned)high << 8) + (Unsigned)low)); }
  Ints high = {}, low = {};
};

// Q4_K and Q5_K: weight = d * scale * code - dmin * minimum, for eight groups of 32. Two groups
// share 32 bytes, as their low and their high nibbles. A register takes a piece from each such
// pair, so that a lane keeps to one group and is scaled only once.
template <int kStoredBits> struct OffsetKQuant : Quantized {
  static constexpr int kBits = kStoredBits, kCodeBits = kBits, kSpan = kGroup;
  static constexpr int kBlockWeights = kChunk, kBlockBytes = 16 + 32 * kBits, kPiece = kBytes / 4;
  static constexpr bool kGrouped = true, kOffsets = true;

  // For each group, 4 * scale and above it 16 * minimum, as int16. They are stored in six bits: the
  // first four groups' in a byte each, the others' in a nibble and the top bits of those bytes.
  static INLINE Ints8 header(const uint8_t* bytes) {
    // Each constant's bytes, lowest first: the scale's byte and nibble, then the minimum's.
    auto fours = [](int32_t a, int32_t b) { return Ints8{a, a, a, a, b, b, b, b}; };
    const Ints8 picks = fours(0x00080004, 0x0c080c04) + Ints8{0, 1, 2, 3, 0, 1, 2, 3} * 0x01010101;
    return weigh_bytes(bytes, picks, fours(0x003f003f, 0xf0c00fc0), fours(0x00100004, 0x01040401));
  }

  static INLINE Scales scales(const uint8_t* bytes, int) {
    const Ints8 both = header(bytes);
    return {to_floats8(both & 0xffff) * (repeat_half(bytes) * (1.0f / 4)),
            to_floats8(both >> 16) * (repeat_half(bytes + 2) * (1.0f / 16))};
  }
  static INLINE Shorts codes(const uint8_t* bytes, int at) {
    const int group = at / kGroup;
    const Shorts nibbles = load<Shorts>(bytes + kBlockBytes - 128 + group / 2 * kGroup);
    const Shorts low = nibbles >> group % 2 * 4 & 0x0f0f;
    return kBits == 4 ? low : low | (load<Shorts>(bytes + 16) >> group & 0x0101) << 4;
  }

  // Calls use(offset, 0 for low nibbles or 1 for high, codes).
  template <class Use> static INLINE void each_register(const uint8_t* bytes, Use use) {
    static constexpr uint8_t kFifthBit[2][16] = {{0, 16, 0, 16}, {0, 0, 16, 16}};
    UNROLL for (int piece = 0; piece < 32 / kPiece; piece++) {
      const Shorts nibbles = gather_pieces(bytes + kBlockBytes - 128, piece);
      const Shorts fifths = shift_lanes(repeat_piece(bytes + 16 + piece * kPiece),
                                        [](int lane) { return lane / (kFloats / 4) * 2; });
      UNROLL for (int high = 0; high < 2; high++) {
        Shorts codes = nibbles >> 4 * high & 0x0f0f;
        if (kBits == 5) codes |= pick_bytes(kFifthBit[high], (Ints)(fifths & 0x0303));
        use((2 * piece + high) * kBytes, high, codes);
      }
    }
  }

  // Puts inputs in the order of each_register's codes.
  static void order(int16_t* inputs) {
    int16_t natural[kChunk];
    memcpy(natural, inputs, sizeof natural);
    UNROLL for (int i = 0; i < kChunk / kPiece; i++) {
      const int pair = i % 4, high = i / 4 % 2, piece = i / 8;
      memcpy(inputs + i * kPiece, natural + 64 * pair + 32 * high + piece * kPiece, 2 * kPiece);
    }
  }
  static void arrange(int16_t* inputs) { order(inputs), Quantized::arrange(inputs); }

  struct Scaling { Ints8 steps, offsets; float unit; };
  static INLINE Scaling scaling(const uint8_t* bytes) {
    // The unit is a whole fraction of d, which keeps scale * code exact, unless the minimums need
    // more room: then it covers both terms, whatever their signs.
    const float d = repeat_half(bytes)[0], dmin = repeat_half(bytes + 2)[0];
    float unit = d * (1.0f / (64 >> kBits));
    if (!(dmin >= 0 && dmin <= 65 * unit)) {
      unit = __builtin_fabsf(unit) + __builtin_fabsf(dmin) * (1.0f / 64);
    }
    const float gain = gain_to(1, unit);
    const Ints8 both = header(bytes);
    return {round_to_ints8(to_floats8(both & 0xffff) * (128 / 4 * d * gain)),
            round_to_ints8(to_floats8(both >> 16) * (dmin / 16 * gain)), unit};
  }
  template <class Emit>
  static INLINE void decode(const uint8_t* bytes, const Scaling& by, Emit emit) {
    const Ints steps[] = {every_other(by.steps, 0), every_other(by.steps, 1)};
    const Ints offsets[] = {every_other(by.offsets, 0), every_other(by.offsets, 1)};
    each_register(bytes, [&](int at, int high, Shorts codes) {
      emit_scaled(at, codes, steps[high], offsets[high], emit);
    });
  }
  static INLINE void to_bytes(const uint8_t* bytes, ByteChunk& out) {
    const Scales by = scales(bytes, 0);
    by_halves(by.units, out.units), by_halves(by.offsets, out.offsets);
    UNROLL for (int part = 0; part < kHalf / kBytes; part++) {
      const Shorts nibbles = gather_quads(bytes + kBlockBytes - 128, kGroup, part);
      const Shorts fifths = shift_lanes(gather_quads(bytes + 16, 0, part),
                                        [](int lane) { return lane % 4 * 2; });
      UNROLL for (int high = 0; high < 2; high++) {
        Shorts codes = nibbles >> 4 * high & 0x0f0f;
        if (kBits == 5) codes |= fifths << (4 - high) & 0x1010;
        store(out.bytes + high * kHalf + part * kBytes, codes);
      }
    }
  }

  struct Row : ByteRow<32> {
    explicit Row(const uint8_t* inputs) : ByteRow(inputs, order, 1.0f / 4, 1.0f / 16) {}
  };
  static INLINE void dot(const uint8_t* bytes, const Row& x, RowSum& sum) {
    const Ints8 both = header(bytes);
    const Floats8 offsets = to_floats8(both >> 16) * load<Floats8>(x.sums);
    sum.offsets = sum.offsets + offsets * repeat_half(bytes + 2);
    GroupSum groups[2];
    each_register(bytes, [&](int at, int high, Shorts codes) { groups[high].add(codes, x, at); });
    ChunkSum chunk;
    UNROLL for (int high = 0; high < 2; high++) chunk.add(groups[high], every_other(both, high));
    sum.lanes[0] += chunk.value() * (repeated(repeat_half(bytes)) * x.unit);
  }
};
using Q4_K = OffsetKQuant<4>;
using Q5_K = OffsetKQuant<5>;

// Weight = d * scale * (code - 32), with an int8 scale for every 16. That product fits as it is.
struct Q6_K : Quantized {
  static constexpr int kBlockWeights = kChunk, kBlockBytes = 210;
  static constexpr int kBits = 6, kCodeBits = 8, kSpan = 16;
  static constexpr bool kGrouped = false, kOffsets = true;

  // The codes from `at` on, within a half of the chunk. read(offset, distance to the second half's
  // bytes, stride for load_groups) supplies the bytes.
  template <class Read> static INLINE Shorts read_codes(int at, Read read) {
    const int run = at / 32;
    const Shorts nibbles = read(at % 64, 64, 32) >> run / 2 * 4;
    const Shorts tops = shift_lanes(read(128 + at % 32, 32, 0),
                                    [run](int lane) { return 2 * (run + lane / 8) - 4; });
    return (nibbles & 0x0f0f) | (tops & 0x3030);
  }
  static INLINE Shorts codes(const uint8_t* bytes, int at) {
    auto read = [=](int from, int second, int stride) {
      return load_groups(bytes + from + at / 128 * second, stride);
    };
    return read_codes(at % 128, read);
  }
  static INLINE Shorts centred(const uint8_t* bytes, int at) {
    return (Shorts)((Bytes)codes(bytes, at) - 32);
  }
  static INLINE Floats8 steps(const uint8_t* bytes, int half) {
    return to_floats8(widen_bytes(bytes + 192 + 8 * half));
  }
  static INLINE Scales scales(const uint8_t* bytes, int half) {
    const Floats8 units = steps(bytes, half) * repeat_half(bytes + 208);
    return {units, units * 32};
  }

  struct Scaling { Floats8 steps[2]; float unit; };
  static INLINE Scaling scaling(const uint8_t* bytes) {
    auto of_half = [=](int half) { return paired_shorts(steps(bytes, half) * 128); };
    return {{of_half(0), of_half(1)}, repeat_half(bytes + 208)[0]};
  }
  template <class Emit>
  static INLINE void decode(const uint8_t* bytes, const Scaling& by, Emit emit) {
    const Spread<16> steps[] = {Spread<16>(by.steps[0]), Spread<16>(by.steps[1])};
    UNROLL for (int at = 0; at < kChunk; at += kBytes) {
      emit_scaled(at, centred(bytes, at), steps[at / 128][at % 128], Ints{}, emit);
    }
  }
  static INLINE void to_bytes(const uint8_t* bytes, ByteChunk& out) {
    int8_t all[kChunk];
    UNROLL for (int at = 0; at < kChunk; at += kBytes) store(all + at, centred(bytes, at));
    const float d = repeat_half(bytes + 208)[0];
    auto read = [&](int at) {
      return to_floats(load_bytes(all + at)) * (d * int8_t(bytes[192 + at / 16]));
    };
    round_to_bytes(read, out);
  }

  // `dot` gives each 128 bits of a register eight codes from either half of the chunk, so that two
  // registers share their scales.
  static void order(int16_t* inputs) {
    int16_t natural[kChunk];
    memcpy(natural, inputs, sizeof natural);
    UNROLL for (int at = 0; at < kChunk; at += 8) {
      const int half = at / 8 % 2, piece = at / kBytes % 2;
      const int group = at / (2 * kBytes) * kBytes + at % kBytes / 16 * 16;
      memcpy(inputs + at, natural + 128 * half + group + 8 * piece, 16);
    }
  }
  struct Row : ByteRow<16> {
    explicit Row(const uint8_t* inputs) : ByteRow(inputs, order, 1, 32) {}
  };
  static INLINE void dot(const uint8_t* bytes, const Row& x, RowSum& sum) {
    const Floats8 d = repeat_half(bytes + 208);
    sum.offsets = sum.offsets + d * (steps(bytes, 0) * load<Floats8>(x.sums) +
                                     steps(bytes, 1) * load<Floats8>(x.sums + 8));
    ChunkSum chunk;
    UNROLL for (int at = 0; at < 128; at += kBytes) {
      GroupSum groups;
      UNROLL for (int piece = 0; piece < 2; piece++) {
        auto read = [=](int from, int second, int stride) {
          return interleave(load_groups(bytes + from, stride),
                            load_groups(bytes + from + second, stride), piece);
        };
        groups.add(read_codes(at, read), x, 2 * at + piece * kBytes);
      }
      auto group = [at](int lane) { return (at / 16 + lane / 4 + lane / 2 % 2 * 8) * 0x01010101; };
      chunk.add(groups, (Ints)(pick_bytes(bytes + 192, (Ints)by_lane(group)) >> 8));
    }
    sum.lanes[0] += chunk.value() * (repeated(d) * x.unit);
  }
};

}  // namespace
}  // namespace la_jax
