// RoPE, and writes to the paged caches.
#pragma once

#include "int8_cache.h"

namespace tercet {
namespace {

void apply_rope(const float* head, const float* rotation, int head_dim, float* out) {
  const int half = head_dim / 2;
  for_vectors(half, [&](int i, int n) {
    Floats cos = load(rotation + i, n), sin = load(rotation + half + i, n);
    Floats low = load(head + i, n), high = load(head + half + i, n);
    store(out + i, low * cos - high * sin, n);
    store(out + half + i, high * cos + low * sin, n);
  });
}

void rope(const float* x, const float* rotation, int heads, int head_dim, float* out) {
  for (int at = 0; at < heads * head_dim; at += head_dim)
    apply_rope(x + at, rotation, head_dim, out + at);
}

INLINE Ints is_finite(Bits bfloat16) { return (bfloat16 & 0x7f80) != 0x7f80; }

// Other threads may be writing the other half of the pair.
INLINE void store_half(Pair* pair, int half, uint32_t bits) {
  const uint16_t value = bits;
  memcpy(reinterpret_cast<char*>(pair) + 2 * half, &value, sizeof value);
}

void rope_and_store(const float* qkv, const float* rotation, int heads, const Cache& cache,
                    int block, int slot, float* queries) {
  const int dim = cache.head_dim;
  rope(qkv, rotation, heads, dim, queries);

  for (int head = 0; head < cache.kv_heads; ++head) {
    float key[kMaxHeadDim];
    apply_rope(qkv + (heads + head) * dim, rotation, dim, key);
    const float* value = qkv + (heads + cache.kv_heads + head) * dim;
    Pair* keys = keys_of(cache, block, head);
    if (cache.int8) {
      for (int i = dim; i < padded(dim); ++i) key[i] = 0;
      store_int8(key, value, dim, keys, slot);
      continue;
    }
    Pair* values = keys + key_block_pairs(dim) + slot / 2 * padded(dim);
    for_vectors(dim, [&](int i, int n) {
      // A non-finite value is stored as 0, and its key as NaN. The NaN then reaches only the rows
      // that attend to this token, and not those that mask it, for which it adds exactly 0.
      Bits value_bits = to_bfloat16(load(value + i, n));
      Ints finite = is_finite(value_bits);
      Bits key_bits = finite ? to_bfloat16(load(key + i, n)) : Bits{} + 0x7fc0;
      value_bits &= (Bits)finite;
      for (int lane = 0; lane < n; ++lane) {
        const int d = i + lane;
        store_half(keys + d / 2 * kBlockSize + slot, d % 2, key_bits[lane]);
        store_half(values + d, slot % 2, value_bits[lane]);
      }
    });
  }
}

// For a latent cache or an index.
void store_key(const float* key, const Cache& cache, int block, int slot) {
  const bool latent = cache.kind == CacheKind::latent;
  const int stride = latent ? kBlockSize : 1;
  Pair* pairs = keys_of(cache, block, 0) +
                (latent ? slot : slot / cache.group_size * padded(cache.head_dim) / 2);
  for_vectors(cache.head_dim, [&](int i, int n) {
    // Infinity becomes NaN, or a score of minus infinity would hide it.
    Bits bits = to_bfloat16(load(key + i, n));
    bits = is_finite(bits) ? bits : Bits{} + 0x7fc0;
    for (int lane = 0; lane < n; lane += 2)
      pairs[(i + lane) / 2 * stride] = bits[lane] | bits[lane + 1] << 16;
  });
}

}  // namespace
}  // namespace tercet
