// A unit takes one head of one token: it normalises it, rotates it, gives it the Hadamard transform,
// and writes it as a query or as the slab keeps it. The heads come in the input's order: queries,
// keys, values and the queries' tails.

threadgroup float elements[HEAD_DIM > VALUE_DIM ? HEAD_DIM : VALUE_DIM];
const int lane = thread_position_in_grid.x;
const int unit = thread_position_in_grid.y;
const int64_t token = thread_position_in_grid.z;
constexpr int FIRST_VALUE = HEADS + KV_HEADS;
constexpr int FIRST_TAIL = FIRST_VALUE + KV_HEADS;
const bool is_rotated = unit < FIRST_VALUE;
const int size = is_rotated ? HEAD_DIM : VALUE_DIM;
const int column = is_rotated ? unit * HEAD_DIM : FIRST_VALUE * HEAD_DIM + (unit - FIRST_VALUE) * VALUE_DIM;

float square = 0.0f;
for (int i = lane; i < size; i += LANES) {
  elements[i] = static_cast<float>(qkv[token * qkv_shape[1] + column + i]);
  square += elements[i] * elements[i];
}

// `norms` has the epsilon, and then the weights of the first NORMS of queries, keys and values.
const int norm_index = unit < HEADS ? 0 : is_rotated ? 1 : 2;
if (norm_index < NORMS) {
  square = simd_sum(square);
  const float factor = metal::precise::rsqrt(square / size + norms[0]);
  for (int i = lane; i < size; i += LANES) elements[i] *= factor * norms[1 + norm_index * HEAD_DIM + i];
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (int i = lane; is_rotated && i < FREQUENCIES; i += LANES) {
  const float cosine = rotations[2 * token * FREQUENCIES + i];
  const float sine = rotations[(2 * token + 1) * FREQUENCIES + i];
  const float x = elements[i];
  const float y = elements[i + FREQUENCIES];
  elements[i] = x * cosine - y * sine;
  elements[i + FREQUENCIES] = y * cosine + x * sine;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

const int run = is_rotated ? KEY_HADAMARD : VALUE_HADAMARD;
for (int stride = 1; stride < run; stride *= 2) {
  for (int pair = lane; pair < size / 2; pair += LANES) {
    const int i = pair / stride * 2 * stride + pair % stride;
    const float a = elements[i];
    const float b = elements[i + stride];
    elements[i] = (a + b) * 0.70710678f;
    elements[i + stride] = (a - b) * 0.70710678f;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

if (unit < HEADS || unit >= FIRST_TAIL) {
  const int head = is_rotated ? unit : unit - FIRST_TAIL;
  const int64_t query_at = (token * HEADS + head) * QUERY_DIM + (is_rotated ? 0 : HEAD_DIM);
  for (int i = lane; i < size; i += LANES) queries[query_at + i] = static_cast<T>(elements[i]);
  return;
}

const int key_width = stored_width<BITS>(HEAD_DIM);
const int kv_head = unit - (is_rotated ? HEADS : FIRST_VALUE);
const int64_t start =
    (token * KV_HEADS + kv_head) * (key_width + stored_width<BITS>(VALUE_DIM)) + (is_rotated ? 0 : key_width);
if (BITS == 0) {
  for (int i = lane; i < size; i += LANES) stored[start + i] = static_cast<S>(elements[i]);
  return;
}

// Comparing bits keeps a NaN, so that the scale is NaN and the row still fails.
uint32_t largest = 0u;
for (int i = lane; i < size; i += LANES) largest = metal::max(largest, as_type<uint32_t>(elements[i]) & 0x7fffffffu);
largest = simd_max(largest);
const float exact_scale = as_type<float>(largest) / code_reach<BITS, IS_FP8>();
const float scale = static_cast<float>(static_cast<bfloat16_t>(exact_scale));
const int bytes = size * BITS / 8;
for (int i = lane; i < bytes; i += LANES) {
  uint32_t code = code_of<BITS, IS_FP8>(elements[i] / scale);
  if (BITS == 4) code |= code_of<BITS, IS_FP8>(elements[i + bytes] / scale) << 4;
  stored[start + i] = static_cast<S>(code);
}
if (lane < 2) stored[start + bytes + lane] = static_cast<S>((as_type<uint32_t>(scale) >> (16 + 8 * lane)) & 255u);
