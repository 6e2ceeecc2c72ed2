// Attention in float32 with a running softmax, so the scores never exist as a whole.
//
// Queries lie across the lanes of a vector. The softmax then needs no sum across lanes, and keys
// and values are read in place, one broadcast at a time, whatever the head size.
#pragma once

namespace la_jax {
namespace {

constexpr int kKeysAtOnce = 48;
constexpr int kMaxHeadSize = 256;
constexpr float kMasked = -1e30f;

// 2^x for x <= 0, to 2e-7; zero where the result would be too small to matter.
INLINE Floats power_of_two(Floats x) {
  Floats bounded = x < -100.0f ? splat(-100.0f) : x;
  Ints whole = round_to_ints(bounded);
  Floats f = bounded - to_floats(whole);
  Floats series = 1.5403530e-4f * f + 1.3333558e-3f;  // ln(2)^n / n!
  series = series * f + 9.6181291e-3f;
  series = series * f + 5.5504109e-2f;
  series = series * f + 2.4022651e-1f;
  series = series * f + 6.9314718e-1f;
  Floats power = (series * f + 1.0f) * (Floats)((whole + 127) << 23);
  return x < -100.0f ? Floats{} : power;
}

// out[i] = out[i] * keep + sum over j of a[i * i_stride + j * j_stride] * b[j], for i below count.
// Without `keep`, out is overwritten.
template <int kVectors>
void add_products_across(const float* a, int64_t i_stride, int64_t j_stride, int64_t count,
                         int64_t depth, const Floats (*b)[kVectors], const Floats* keep,
                         Floats (*out)[kVectors]) {
  for (int64_t i = 0; i < count; i += kFloatTileRows) {
    with_constant<kFloatTileRows>(count - i, [&](auto tile) {
      Floats sums[tile.value][kVectors];
      UNROLL for (int r = 0; r < tile.value; r++) {
        UNROLL for (int v = 0; v < kVectors; v++) {
          sums[r][v] = keep ? out[i + r][v] * keep[v] : Floats{};
        }
      }
      const float* column = a + i * i_stride;
      for (int64_t j = 0; j < depth; j++) {
        UNROLL for (int r = 0; r < tile.value; r++) {
          Floats factor = splat(column[r * i_stride + j * j_stride]);
          UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] += factor * b[j][v];
        }
      }
      UNROLL for (int r = 0; r < tile.value; r++) {
        UNROLL for (int v = 0; v < kVectors; v++) out[i + r][v] = sums[r][v];
      }
    });
  }
}

// The queries that share a key head are numbered row by row. This does `count` from `first`.
template <int kVectors>
void attend(const Attention& a, int64_t item, int64_t kv_head, int64_t first, int count) {
  const int64_t group = a.heads / a.kv_heads, stride = a.kv_heads * a.size;
  const float scale = 1.44269504f / __builtin_sqrtf(a.size);  // in powers of two
  auto row_of = [&](int lane) { return item * a.rows + (first + min(lane, count - 1)) / group; };
  auto offset_of = [&](int lane) {
    return (row_of(lane) * a.heads + kv_head * group + (first + lane) % group) * a.size;
  };

  Floats queries[kMaxHeadSize][kVectors], sums[kMaxHeadSize][kVectors];
  Floats scores[kKeysAtOnce][kVectors];
  Ints prefix[kVectors], start[kVectors], end[kVectors];
  int64_t seen_by_all = a.slots, seen_by_any = 0;
  for (int lane = 0; lane < kVectors * kFloats; lane++) {
    const int v = lane / kFloats, i = lane % kFloats;
    const float* query = a.queries + offset_of(lane);
    for (int d = 0; d < a.size; d++) queries[d][v][i] = query[d] * scale;
    const int32_t* visible = a.visible + 3 * row_of(lane);
    prefix[v][i] = visible[0], start[v][i] = visible[1], end[v][i] = visible[2];
    seen_by_all = min<int64_t>(seen_by_all, visible[0]);
    seen_by_any = max<int64_t>(seen_by_any, max(visible[0], visible[2]));
  }
  seen_by_any = min(seen_by_any, a.slots);
  memset(sums, 0, a.size * sizeof sums[0]);

  Floats peak[kVectors], mass[kVectors] = {}, keep[kVectors];
  for (Floats& value : peak) value = splat(kMasked / 2);  // above kMasked, which so weighs zero
  for (int32_t key = 0; key < seen_by_any; key += kKeysAtOnce) {
    const int keys = min<int64_t>(kKeysAtOnce, seen_by_any - key);
    const int64_t at = (item * a.slots + key) * stride + kv_head * a.size;
    add_products_across<kVectors>(a.keys + at, stride, 1, keys, a.size, queries, nullptr, scores);
    for (int v = 0; v < kVectors; v++) {
      Floats top = peak[v], added = {};
      for (int j = 0; j < keys; j++) {
        if (const int32_t slot = key + j; slot >= seen_by_all) {
          Ints seen = (slot < prefix[v]) | ((slot >= start[v]) & (slot < end[v]));
          scores[j][v] = seen ? scores[j][v] : splat(kMasked);
        }
        top = max(top, scores[j][v]);
      }
      for (int j = 0; j < keys; j++) added += scores[j][v] = power_of_two(scores[j][v] - top);
      keep[v] = power_of_two(peak[v] - top);
      mass[v] = mass[v] * keep[v] + added;
      peak[v] = top;
    }
    add_products_across<kVectors>(a.values + at, 1, stride, a.size, keys, scores, keep, sums);
  }

  for (int lane = 0; lane < count; lane++) {
    const int v = lane / kFloats, i = lane % kFloats;
    const float share = mass[v][i] == 0 ? 0 : 1 / mass[v][i];
    float* out = a.out + offset_of(lane);
    for (int d = 0; d < a.size; d++) out[d] = sums[d][v][i] * share;
  }
}

const char* attention(const Attention& a, const Threads& threads) {
  if (a.size > kMaxHeadSize) return "heads are larger than 256";
  if (a.kv_heads < 1 || a.heads % a.kv_heads) return "the key heads do not divide the query heads";
  constexpr int64_t kQueries = kFloatTileVectors * kFloats;
  const int64_t queries = a.rows * (a.heads / a.kv_heads), parts = ceil_div(queries, kQueries);
  parallel_for(threads, a.batch * a.kv_heads * parts, [&](int64_t task) {
    const int64_t head = task / parts, first = task % parts * kQueries;
    const int count = min(kQueries, queries - first);
    with_constant<kFloatTileVectors>(ceil_div(count, kFloats), [&](auto vectors) {
      attend<vectors.value>(a, head / a.kv_heads, head % a.kv_heads, first, count);
    });
  });
  return nullptr;
}

}  // namespace
}  // namespace la_jax
