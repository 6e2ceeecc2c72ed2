// A format in the sense of formats.h, made from one of the layouts in layouts.h.
#pragma once

#include "layouts.h"

namespace la_jax {
namespace {

template <class Layout> struct Coded : Quantized {
  static constexpr int kBlockWeights = Layout::kBlockWeights, kBlockBytes = Layout::kBlockBytes;
  static constexpr int kBits = Layout::kBits, kSpan = Layout::kSpan;
  static constexpr int kPart = 8 * kSpan, kParts = kChunk / kPart;  // a part has eight scales
  static constexpr bool kMiddles = Layout::kMiddles;
  static constexpr bool kGrouped = kSpan == kGroup && !(kBits == 8 && kMiddles);
  static constexpr int kCodeBits = kGrouped ? kBits : 8;
  static constexpr float kReach = 1 << (kBits - 1);  // of a code, to either side

  static constexpr bool kOffsets = kBits < 8 || kMiddles;
  static INLINE Shorts codes(const uint8_t* bytes, int at) { return Layout::codes(bytes, at); }
  static INLINE Scales scales(const uint8_t* bytes, int part) {
    const Floats8 units = Layout::scales(bytes, part);
    return {units, (kBits < 8 ? units * kReach : Floats8{}) - middles(bytes, part)};
  }

  // Signed, and at the top of a byte each: 128 stands for kReach.
  static INLINE Shorts full_codes(const uint8_t* bytes, int at) {
    const Shorts codes = Layout::codes(bytes, at);
    return kBits == 8 ? codes : (Shorts)((Bytes)(codes << (8 - kBits)) ^ 128);
  }
  static INLINE Floats8 middles(const uint8_t* bytes, int part) {
    if constexpr (kMiddles) return Layout::middles(bytes, part);
    return Floats8{};
  }

  struct Scaling { Floats8 steps[kParts], offsets[kParts]; float unit; };
  static INLINE Scaling scaling(const uint8_t* bytes) {
    constexpr float kRange = kWeightRange - 2 * kMiddles;  // two roundings must fit
    Floats8 reaches[kParts], centres[kParts];
    float peak = 0;
    UNROLL for (int part = 0; part < kParts; part++) {
      reaches[part] = Layout::scales(bytes, part) * kReach, centres[part] = middles(bytes, part);
      peak = max(peak, largest_magnitude(reaches[part] - centres[part]));
      if (kMiddles) peak = max(peak, largest_magnitude(reaches[part] + centres[part]));
    }
    Scaling by;
    const float gain = gain_to(kRange, peak);
    UNROLL for (int part = 0; part < kParts; part++) {
      by.steps[part] = paired_shorts(reaches[part] * gain);
      by.offsets[part] = paired_shorts(centres[part] * -gain);
    }
    return by.unit = peak * (1 / kRange), by;
  }
  template <class Emit>
  static INLINE void decode(const uint8_t* bytes, const Scaling& by, Emit emit) {
    UNROLL for (int part = 0; part < kParts; part++) {
      const Spread<kSpan> steps(by.steps[part]), offsets(kMiddles ? by.offsets[part] : Floats8{});
      UNROLL for (int i = 0, at = part * kPart; i < kPart; i += kBytes) {
        emit_scaled(at + i, full_codes(bytes, at + i), steps[i],
                    kMiddles ? offsets[i] : Ints{}, emit);
      }
    }
  }

  static INLINE void to_bytes(const uint8_t* bytes, ByteChunk& out) {
    alignas(64) uint8_t all[kChunk];
    UNROLL for (int at = 0; at < kChunk; at += kBytes) {
      store(all + at, kGrouped ? Layout::codes(bytes, at) : full_codes(bytes, at));
    }
    if constexpr (kGrouped) {
      const Scales by = scales(bytes, 0);
      by_halves(by.units, out.units);
      if (kOffsets) by_halves(by.offsets, out.offsets);
      in_halves(all, [&](int at, Shorts codes) {
        store(out.bytes + at, kBits < 8 ? codes : as_unsigned(codes));
      });
    } else {
      auto read = [&](int at) {
        const int part = at / kPart, i = at % kPart / kSpan;
        return to_floats(load_bytes(all + at)) * (Layout::scales(bytes, part)[i] * (kReach / 128)) +
               middles(bytes, part)[i];
      };
      round_to_bytes(read, out);
    }
  }

  struct alignas(64) Row {
    explicit Row(const uint8_t* inputs) {
      const float own_unit = round_inputs(inputs, values);
      if (kMiddles) sum_groups<kSpan>(values, own_unit, sums);
      unit = own_unit * (kReach / 32768);  // codes are multiplied from the top of an int16
      arrange(values);
    }
    int16_t values[kChunk];
    float sums[kChunk / kSpan], unit;
  };
  static INLINE void dot(const uint8_t* bytes, const Row& x, RowSum& sum) {
    UNROLL for (int part = 0; part < kParts; part++) {
      if (kMiddles) {
        sum.offsets = sum.offsets - middles(bytes, part) * load<Floats8>(x.sums + 8 * part);
      }
      const Spread<kSpan> scales(Layout::scales(bytes, part) * x.unit);
      UNROLL for (int i = 0, at = part * kPart; i < kPart; i += kBytes) {
        const Shorts both = full_codes(bytes, at + i);
        const int16_t* inputs = x.values + at + i;
        const Ints four_products = sum_of_products(  // which an int32 just holds
            odds(both), load<Shorts>(inputs + kShorts), evens(both), load<Shorts>(inputs));
        sum.lanes[i / kBytes % 2] += to_floats(four_products) * (Floats)scales[i];
      }
    }
  }
};

}  // namespace
}  // namespace la_jax
