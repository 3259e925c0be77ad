// The formats of format.rs. BITS is zero for floats. A coded vector is its codes and then a bf16
// scale, and with four bits its halves share the bytes.

template <int BITS>
inline int stored_width(int size) {
  return BITS == 0 ? size : size * BITS / 8 + 2;
}

// How far the codes reach on each side of zero.
template <int BITS, int IS_FP8>
inline float code_reach() {
  return IS_FP8 ? 448.0f : BITS == 8 ? 128.0f : 8.0f;
}

// The code for an element that has been divided by its scale. FP8 is as in quantized/numbers.rs.
template <int BITS, int IS_FP8>
inline uint32_t code_of(float steps) {
  const float reach = code_reach<BITS, IS_FP8>();
  if (!IS_FP8) return static_cast<uint32_t>(metal::min(metal::max(steps + reach, 0.0f), 2.0f * reach - 1.0f));
  const float size = metal::min(metal::abs(steps), reach);
  const uint32_t bits = as_type<uint32_t>(size);
  const uint32_t normal = (bits + 0x7ffffu + ((bits >> 20) & 1u) - (120u << 23)) >> 20;
  const uint32_t code = size < 0.015625f ? as_type<uint32_t>(size + 16384.0f) : normal;
  return (code & 0x7fu) | ((as_type<uint32_t>(steps) >> 24) & 0x80u);
}

// The scale of the vector of `size` elements at `start`.
template <int BITS, typename Slab>
inline float scale_at(Slab slab, int64_t start, int size) {
  if (BITS == 0) return 1.0f;
  const int64_t at = start + size * BITS / 8;
  return as_type<float>((static_cast<uint32_t>(slab[at]) << 16) | (static_cast<uint32_t>(slab[at + 1]) << 24));
}

// What that scale multiplies, for one of the vector's elements.
template <int BITS, int IS_FP8, typename Slab>
inline float element_at(Slab slab, int64_t start, int size, int index) {
  if (BITS == 0) return static_cast<float>(slab[start + index]);
  const bool is_high = BITS == 4 && index >= size / 2;
  uint32_t code = static_cast<uint32_t>(slab[start + index - (is_high ? size / 2 : 0)]);
  if (BITS == 4) code = is_high ? code >> 4 : code & 15u;
  if (!IS_FP8) return static_cast<float>(code) - (code_reach<BITS, IS_FP8>() - 0.5f);
  const float normal = as_type<float>(((code & 0x7fu) << 20) + (120u << 23));
  const float magnitude = metal::min(normal, 2.0f * normal - 0.015625f);
  return code >= 128u ? -magnitude : magnitude;
}
