// Attention in 16-bit or 8-bit integers, for queries that all see the same keys.
//
// Keys and values are rounded once, in blocks, less their means: no softmax notices that of the
// keys, and that of the values is added last. As in attention.h, queries lie across the lanes and
// keep a running softmax. A block's weights are rounded against its own largest, and a column of
// ones beside the values sums them.
#pragma once

#include "attention.h"
#include "groups.h"

namespace la_jax {
namespace {

constexpr int kBlockKeys = 96;
constexpr int kMaxColumns = kMaxHeadSize + kFloats;
constexpr int64_t kSetsAtOnce = 4;

typedef int16_t NarrowShorts __attribute__((vector_size(2 * kFloats)));

// A head's channels, or one channel of a block, padded with zeros to whole vectors.
struct Channels {
  INLINE Channels(const float* from, int size) : size(size), count(ceil_div(size + 1, kFloats)) {
    vectors[count - 1] = Floats{};
    for (int v = 0; v < size / kFloats; v++) vectors[v] = load<Floats>(from + v * kFloats);
    for (int d = size / kFloats * kFloats; d < size; d++) vectors[count - 1][d % kFloats] = from[d];
  }
  int size, count;
  Floats vectors[kMaxColumns / kFloats];
};

struct Means { Channels key, value; };

// The numbers of kPack vectors, side by side in each 32 bits.
template <class In, class Number> INLINE Ints packed(Number number) {
  Ints words = number(0);
  UNROLL for (int i = 1; i < In::kPack; i++) {
    words |= (Ints)((Unsigned)number(i) << (32 / In::kPack * i));
  }
  return words;
}

// One side of a product: for each of its results, `stride` words, a start and a unit. They stand
// for `depth` numbers.
struct Side {
  int32_t *words, *starts;
  float* units;
  int64_t count, depth, stride;
};

typedef Ints Lanes[kFloatTileVectors];

// An arithmetic multiplies `Lanes`, which differ by lane and have no sign, by a `Side`, which is
// the same in all. Lanes have kPack numbers in 32 bits, and signed ones are first raised by kZero.
// These are the parts of one whose sides are packed like its lanes.
template <class In> struct PlainSides {
  using OfLanes = In;
  static constexpr int kTileRows = kFloatTileRows;
  static int64_t words_for(int64_t numbers) { return numbers / In::kPack; }

  // Gives the sum of the rounded numbers.
  static INLINE int32_t round(const Channels& x, float gain, int32_t* words) {
    Ints sums = {};
    for (int v = 0; v < x.count; v++) {
      const Ints rounded = round_to_ints(x.vectors[v] * gain);
      In::put(words + v * kFloats / In::kPack, rounded);
      sums += rounded;
    }
    return total(to_floats(sums));
  }

  template <int kRows>
  static INLINE void multiply(const Side& side, int64_t first, const Lanes* lanes, Lanes* sums) {
    const int32_t* words = side.words + first * side.stride;
    int64_t j = 0;
    do {
      UNROLL for (int r = 0; r < kRows; r++) {
        const Shorts all = (Shorts)(words[r * side.stride + j] + Ints{});
        UNROLL for (int v = 0; v < kFloatTileVectors; v++) {
          sums[r][v] = In::add(sums[r][v], (Shorts)lanes[j][v], all);
        }
      }
    } while (++j * In::kPack < side.depth);
  }
};

struct InShorts : PlainSides<InShorts> {
  static constexpr int kPack = 2, kZero = 0, kShift = 0;
  static constexpr bool kSpreads = false;
  static constexpr float kWeightRange = 4096;  // keeps a block's length under 2^16
  static INLINE float unit(float, float length) { return length * (1 / 32600.0f); }
  static INLINE void put(void* to, Ints v) { store(to, __builtin_convertvector(v, NarrowShorts)); }
  static INLINE Ints add(Ints sum, Shorts lanes, Shorts all) {
    return add_products(sum, lanes, all);
  }
  static INLINE Floats power(Floats f) {  // 2^f from 0 to 1, to 8e-5
    return ((0.07802452f * f + 0.22606716f) * f + 0.69583354f) * f + 0.99992522f;
  }
};
struct InBytes : PlainSides<InBytes> {
  static constexpr int kPack = 4, kZero = 128, kShift = kByteShift;
  static constexpr bool kSpreads = true;
  static constexpr float kWeightRange = 250;  // leaves room for the error of `power`
  static INLINE float unit(float peak, float) { return peak * (1 / 127.0f); }
  static INLINE void put(void* to, Ints v) { store_bytes(to, v); }
  template <class Sum> static INLINE Sum add(Sum sum, Shorts lanes, Shorts all) {
    return add_quads(sum, lanes, all);
  }
  static INLINE Floats power(Floats f) {  // to 2e-3
    return (0.33718943f * f + 0.65763628f) * f + 1.00172476f;
  }
};

// Of a query or a key.
template <class In> INLINE void spread_channels(Channels& x) {
  for (int at = 0; In::kSpreads && at + kGroup <= x.size; at += kGroup) {
    spread(x.vectors + at / kFloats);
  }
}

// NaN if any of the numbers is.
template <class In> INLINE float unit_of(const Channels& x) {
  Floats peak = {}, squares = {};
  for (int v = 0; v < x.count; v++) {
    peak = max(peak, magnitude(x.vectors[v])), squares += x.vectors[v] * x.vectors[v];
  }
  const float length = __builtin_sqrtf(total(squares));
  return In::unit(largest(peak), length) + 0 * length;
}

// Calls use(i, v, product) for each of a side's results and each vector of `lanes`.
template <class In, class Use>
INLINE void multiply_side(const Side& side, const Lanes* lanes, Use use) {
  for (int64_t i = 0; i < side.count; i += In::kTileRows) {
    with_constant<In::kTileRows>(side.count - i, [&](auto tile) __attribute__((always_inline)) {
      Lanes sums[tile.value];
      UNROLL for (int r = 0; r < tile.value; r++) {
        UNROLL for (Ints& sum : sums[r]) sum = side.starts[i + r] + Ints{};
      }
      In::template multiply<tile.value>(side, i, lanes, sums);
      UNROLL for (int r = 0; r < tile.value; r++) {
        const float unit = side.units[i + r];
        UNROLL for (int v = 0; v < kFloatTileVectors; v++) {
          use(i + r, v, to_floats(sums[r][v]) * unit);
        }
      }
    });
  }
}

// kBlockKeys keys and values of one head, in memory of `length(size)` words.
template <class In> struct KeyBlock {
  static int64_t stride(int64_t depth) {  // with the padding of `Channels`
    return In::words_for(ceil_div(depth + 1, kFloats) * kFloats);
  }
  static int64_t length(int64_t size) {
    return kBlockKeys * (stride(size) + 2) + (size + 1) * (stride(kBlockKeys) + 2);
  }
  INLINE KeyBlock(int32_t* at, int64_t size) {
    auto next_side = [&](int64_t count, int64_t depth) {
      const Side side = {at + 2 * count, at, (float*)at + count, count, depth, stride(depth)};
      return at += count * (side.stride + 2), side;
    };
    keys = next_side(kBlockKeys, size), values = next_side(size + 1, kBlockKeys);
  }

  // Places past `count` get no value and no one, so they weigh nothing.
  void fill(const float* k, const float* v, int64_t stride, int count, const Means& mean) {
    auto put = [](const Side& side, int64_t i, const Channels& x, float unit, int raised) {
      side.units[i] = unit;
      side.starts[i] = In::round(x, gain_to(1, unit), side.words + i * side.stride) * -raised;
    };
    const int64_t size = keys.depth;
    for (int j = 0; j < kBlockKeys; j++) {
      Channels key(k + min(j, count - 1) * stride, size);
      for (int c = 0; c < key.count; c++) key.vectors[c] -= mean.key.vectors[c];
      spread_channels<In>(key);
      put(keys, j, key, unit_of<In>(key), In::kZero - In::kShift);
    }
    const float* const means = reinterpret_cast<const float*>(mean.value.vectors);
    for (int64_t d = 0; d <= size; d++) {
      float column[kBlockKeys] = {};
      for (int j = 0; j < count; j++) column[j] = d < size ? v[j * stride + d] - means[d] : 1;
      const Channels x(column, kBlockKeys);
      put(values, d, x, d < size ? unit_of<In>(x) : 1, -In::kShift);
    }
  }

  Side keys, values;
};

// A register tile's worth of one head's queries, and their running softmax.
template <class In> class RoundedQueries {
 public:
  static constexpr int kVectors = kFloatTileVectors, kCount = kVectors * kFloats;

  RoundedQueries(const float* first, int64_t stride, int count, int64_t size) : count(count) {
    constexpr uint32_t kRaised = uint8_t(In::kZero - In::kShift) * 0x01010101u;
    for (int lane = 0; lane < kCount; lane++) {
      int32_t own[kMaxColumns / In::kPack];
      Channels query(first + min(lane, count - 1) * stride, size);
      spread_channels<In>(query);
      const float unit = unit_of<typename In::OfLanes>(query);
      In::OfLanes::round(query, gain_to(1, unit), own);
      units[lane / kFloats][lane % kFloats] = unit * (1.44269504f / __builtin_sqrtf(size));
      for (int j = 0; j * In::kPack < ceil_div(size, kFloats) * kFloats; j++) {
        words[j][lane / kFloats][lane % kFloats] = own[j] ^ kRaised;
      }
      is_zero &= unit == 0;
    }
    memset(sums, 0, (size + 1) * sizeof sums[0]);
    for (Floats& value : peak) value = splat(kMasked);
  }

  void meet(const KeyBlock<In>& block) {
    Floats scores[kBlockKeys][kVectors], top[kVectors], keep[kVectors], gain[kVectors];
    for (Floats& value : top) value = splat(kMasked);
    multiply_side<In>(block.keys, words, [&](int64_t j, int v, Floats score) {
      top[v] = max(top[v], scores[j][v] = score);
    });
    auto* const weights = reinterpret_cast<Lanes*>(scores);  // in place
    for (int v = 0; v < kVectors; v++) {
      const Floats unit = units[v], best = top[v] * unit, highest = max(peak[v], best);
      const Floats shift = __builtin_log2f(In::kWeightRange) - best;
      for (int j = 0; j < kBlockKeys; j += In::kPack) {
        weights[j / In::kPack][v] = int32_t(In::kShift * 0x01010101u) ^ packed<In>([&](int i) {
          const Floats x = scores[j + i][v] * unit + shift;
          return round_to_ints(times_whole_power(In::power(fraction(x)), x));
        });
      }
      keep[v] = power_of_two(peak[v] - highest), gain[v] = power_of_two(best - highest);
      peak[v] = highest;
    }
    multiply_side<In>(block.values, weights, [&](int64_t d, int v, Floats sum) {
      sums[d][v] = sums[d][v] * keep[v] + sum * gain[v];
    });
  }

  void write(float* first, int64_t stride, const Channels& mean_value) const {
    const int size = mean_value.size;
    const float* const mean = reinterpret_cast<const float*>(mean_value.vectors);
    for (int lane = 0; lane < count; lane++) {
      const int v = lane / kFloats, i = lane % kFloats;
      const float share = sums[size][v][i] == 0 ? 0 : 1 / sums[size][v][i];
      float* out = first + lane * stride;
      for (int d = 0; d < size; d++) out[d] = mean[d] + sums[d][v][i] * share;
    }
  }

  bool is_zero = true;  // then it needs only the mean value, so a caller's padding costs nothing

 private:
  const int count;
  Floats units[kVectors], peak[kVectors], sums[kMaxHeadSize + 1][kVectors];
  Lanes words[kMaxHeadSize / In::kPack];
};

INLINE Channels mean_of(const float* first, int64_t stride, int64_t count, int64_t size) {
  static constexpr float kZeros[kMaxHeadSize] = {};
  Channels mean(kZeros, size);
  for (int64_t j = 0; j < count; j++) {
    const Channels each(first + j * stride, size);
    for (int c = 0; c < mean.count; c++) mean.vectors[c] += each.vectors[c] * (1.0f / count);
  }
  return mean;
}

// One item of the batch, whose queries all see the first `seen` keys.
template <class In>
bool attend_in_integers(const Attention& a, int64_t item, int64_t seen, const Threads& threads) {
  using Set = RoundedQueries<In>;
  const int64_t blocks = ceil_div(seen, kBlockKeys), length = KeyBlock<In>::length(a.size);
  static thread_local Scratch for_blocks, for_means;
  int32_t* const memory = for_blocks.get<int32_t>(a.kv_heads * blocks * length);
  Means* const means = for_means.get<Means>(a.kv_heads);
  if (!memory || !means) return false;
  auto block_of = [&](int64_t head, int64_t b) {
    return KeyBlock<In>(memory + (head * blocks + b) * length, a.size);
  };
  parallel_for(threads, a.kv_heads, [&](int64_t head) {
    const int64_t stride = a.kv_heads * a.size, at = item * a.slots * stride + head * a.size;
    new (means + head) Means{mean_of(a.keys + at, stride, seen, a.size),
                             mean_of(a.values + at, stride, seen, a.size)};
    for (int64_t key = 0; key < seen; key += kBlockKeys) {
      block_of(head, key / kBlockKeys)
          .fill(a.keys + at + key * stride, a.values + at + key * stride, stride,
                min<int64_t>(kBlockKeys, seen - key), means[head]);
    }
  });

  const int64_t parts = ceil_div(a.rows, kSetsAtOnce * Set::kCount), stride = a.heads * a.size;
  std::atomic<bool> failed{false};
  parallel_for(threads, a.heads * parts, [&](int64_t task) {
    const int64_t head = task / parts, kv_head = head / (a.heads / a.kv_heads);
    const int64_t first = task % parts * kSetsAtOnce * Set::kCount;
    const int64_t count = min(kSetsAtOnce, ceil_div(a.rows - first, Set::kCount));
    auto at = [&](int64_t i) {
      return (item * a.rows + first + i * Set::kCount) * stride + head * a.size;
    };
    static thread_local Scratch scratch;
    Set* const sets = scratch.get<Set>(count);
    if (!sets) return void(failed = true);
    for (int64_t i = 0; i < count; i++) {
      const int rows = min<int64_t>(Set::kCount, a.rows - first - i * Set::kCount);
      new (sets + i) Set(a.queries + at(i), stride, rows, a.size);
    }
    for (int64_t b = 0; b < blocks; b++) {
      for (int64_t i = 0; i < count; i++) {
        if (!sets[i].is_zero) sets[i].meet(block_of(kv_head, b));
      }
    }
    for (int64_t i = 0; i < count; i++) {
      sets[i].write(a.out + at(i), stride, means[kv_head].value);
    }
  });
  return !failed;
}

// In the fewest bits from `a.bits` up in which this instruction set is any faster.
template <class InEightBits> const char* attention(const Attention& a, const Threads& threads) {
  if (const char* refusal = check_heads(a)) return refusal;
  auto in_integers = [&](auto arithmetic) -> const char* {
    for (int64_t item = 0; item < a.batch && a.rows; item++) {
      const int64_t seen = max<int64_t>(min<int64_t>(a.visible[item * a.rows * 3], a.slots), 0);
      if (!attend_in_integers<decltype(arithmetic)>(a, item, seen, threads)) return "out of memory";
    }
    return nullptr;
  };
  if (a.bits <= 8) return in_integers(InEightBits{});
  if (a.bits <= 16 && kShortsBeatFloats) {
    return in_integers(std::conditional_t<kShortsBeatFloats, InShorts, InEightBits>{});
  }
  return attend_in_floats(a, threads);
}

}  // namespace
}  // namespace la_jax
