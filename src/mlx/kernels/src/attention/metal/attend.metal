// A unit attends one piece of a query's keys, straight from the slab, for a few heads that share them.
// Each lane has a run of every vector's elements. For each head it leaves the softmax's weighted sum,
// its highest score and its total weight.

constexpr int KEY_RUN = (HEAD_DIM + LANES - 1) / LANES;
constexpr int VALUE_RUN = (VALUE_DIM + LANES - 1) / LANES;
const int lane = thread_position_in_grid.x;
const int first_head = thread_position_in_grid.y * TILE;
const int kv_head = first_head / (HEADS / KV_HEADS);
const int piece = thread_position_in_grid.z;
const int64_t token = pieces[4 * piece];
const int first_block = pieces[4 * piece + 1];
// These count from the start of the first block.
const int first_key = pieces[4 * piece + 2];
const int end_key = pieces[4 * piece + 3];
const float scale = settings[0];
const float cap = settings[1];

float query[TILE][KEY_RUN];
// A latent's value is also the tail of its key.
float tail[TILE][VALUE_RUN];
float sum[TILE][VALUE_RUN];
float highest[TILE];
float total[TILE];
for (int h = 0; h < TILE; h++) {
  const int64_t query_at = (token * HEADS + first_head + h) * QUERY_DIM;
  for (int i = 0; i < KEY_RUN; i++) {
    const int index = lane * KEY_RUN + i;
    query[h][i] = is_inside<HEAD_DIM>(index) ? static_cast<float>(queries[query_at + index]) : 0.0f;
  }
  for (int i = 0; i < VALUE_RUN; i++) {
    const int index = lane * VALUE_RUN + i;
    const bool has_tail = QUERY_DIM > HEAD_DIM && is_inside<VALUE_DIM>(index);
    tail[h][i] = has_tail ? static_cast<float>(queries[query_at + HEAD_DIM + index]) : 0.0f;
    sum[h][i] = 0.0f;
  }
  highest[h] = -3e38f;
  total[h] = 0.0f;
}

const int key_width = stored_width<BITS>(HEAD_DIM);
for (int at = first_key; at < end_key; at++) {
  const int64_t slot = int64_t(blocks[first_block + at / BLOCK_TOKENS]) * BLOCK_TOKENS + at % BLOCK_TOKENS;
  const int64_t key_at = (slot * KV_HEADS + kv_head) * (key_width + stored_width<BITS>(VALUE_DIM));
  const int64_t value_at = key_at + key_width;
  const float key_scale = scale_at<BITS>(slab, key_at, HEAD_DIM);
  const float value_scale = scale_at<BITS>(slab, value_at, VALUE_DIM);
  float key[KEY_RUN];
  float value[VALUE_RUN];
  for (int i = 0; i < KEY_RUN; i++) {
    const int index = lane * KEY_RUN + i;
    key[i] = 0.0f;
    if (is_inside<HEAD_DIM>(index)) key[i] = key_scale * element_at<BITS, IS_FP8>(slab, key_at, HEAD_DIM, index);
  }
  for (int i = 0; i < VALUE_RUN; i++) {
    const int index = lane * VALUE_RUN + i;
    value[i] = 0.0f;
    if (is_inside<VALUE_DIM>(index)) value[i] = value_scale * element_at<BITS, IS_FP8>(slab, value_at, VALUE_DIM, index);
  }

  for (int h = 0; h < TILE; h++) {
    float score = 0.0f;
    for (int i = 0; i < KEY_RUN; i++) score += query[h][i] * key[i];
    for (int i = 0; QUERY_DIM > HEAD_DIM && i < VALUE_RUN; i++) score += tail[h][i] * value[i];
    score = simd_sum(score);
    score *= scale;
    if (IS_CAPPED) score = cap * metal::precise::tanh(score / cap);
    const float higher = metal::max(highest[h], score);
    const float fade = metal::precise::exp(highest[h] - higher);
    const float weight = metal::precise::exp(score - higher);
    highest[h] = higher;
    total[h] = total[h] * fade + weight;
    for (int i = 0; i < VALUE_RUN; i++) sum[h][i] = sum[h][i] * fade + weight * value[i];
  }
}

for (int h = 0; h < TILE; h++) {
  const int64_t start = (int64_t(piece) * HEADS + first_head + h) * (VALUE_DIM + 2);
  for (int i = 0; i < VALUE_RUN; i++) {
    if (is_inside<VALUE_DIM>(lane * VALUE_RUN + i)) partial[start + lane * VALUE_RUN + i] = sum[h][i];
  }
  if (lane < 2) partial[start + VALUE_DIM + lane] = lane == 0 ? highest[h] : total[h];
}
