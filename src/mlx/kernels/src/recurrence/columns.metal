// A unit takes a few columns of one head's matrix through all of a row's tokens. The matrix stays in
// registers, and each lane has a run of every column's keys.

constexpr int RUN = (KEY_DIM + LANES - 1) / LANES;
constexpr int MATRIX = KEY_DIM * VALUE_DIM;
constexpr int NOTE = 1 + KEY_DIM + VALUE_DIM;
constexpr int KEYS = KEY_HEADS * KEY_DIM;
constexpr int WIDTH = 2 * KEYS + HEADS * VALUE_DIM;
const int lane = thread_position_in_grid.x;
const int first_key = lane * RUN;
const int first_column = thread_position_in_grid.y * COLUMNS;
const int row = thread_position_in_grid.z / HEADS;
const int head = thread_position_in_grid.z % HEADS;

const int first_token = rows[8 * row];
const int tokens = rows[8 * row + 1];
const int slot = static_cast<int>(rows[8 * row + 2]);
const int replayed = rows[8 * row + 4];
const int drafted = rows[8 * row + 5];
const int64_t from = (int64_t(slot) * HEADS + head) * slab_shape[2];
const int64_t to = int64_t(thread_position_in_grid.z) * rows[8 * row + 6];

const float least_step = settings[0];
const float most_step = settings[1];
const float length_eps = settings[2];
const float rate = settings[3 + 3 * head];
const float step_bias = settings[4 + 3 * head];
const float skip = settings[5 + 3 * head];

float state[COLUMNS][RUN];
for (int c = 0; c < COLUMNS; c++) {
  for (int i = 0; i < RUN; i++) {
    const int column = first_column + c;
    const int key = first_key + i;
    state[c][i] = 0.0f;
    if (slot < 0 || !is_inside<KEY_DIM>(key)) continue;
    state[c][i] = slab[from + column * KEY_DIM + key];
    for (int n = 0; n < replayed; n++) {
      const int64_t note = from + MATRIX + n * NOTE;
      const float added = slab[note + 1 + key] * slab[note + 1 + KEY_DIM + column];
      state[c][i] = state[c][i] * metal::precise::exp(slab[note]) + added;
    }
  }
}

for (int t = 0; t < tokens; t++) {
  const int64_t token = first_token + t;
  const int64_t query_at = token * WIDTH + head / (HEADS / KEY_HEADS) * KEY_DIM + first_key;
  float q[RUN];
  float k[RUN];
  float q_square = 0.0f;
  float k_square = 0.0f;
  for (int i = 0; i < RUN; i++) {
    const bool is_key = is_inside<KEY_DIM>(first_key + i);
    q[i] = is_key ? static_cast<float>(qkv[query_at + i]) : 0.0f;
    k[i] = is_key ? static_cast<float>(qkv[query_at + KEYS + i]) : 0.0f;
    q_square += q[i] * q[i];
    k_square += k[i] * k[i];
  }

  const int64_t step_at = (token + 1) * controls_shape[1] - HEADS + head;
  const float raw = static_cast<float>(controls[step_at]) + step_bias;
  const float softplus = metal::max(raw, 0.0f) + log1p(metal::precise::exp(-metal::abs(raw)));
  const float time_step = softplus < least_step ? least_step : softplus > most_step ? most_step : softplus;
  const float decay = metal::precise::exp(-rate * time_step);
  float gain = time_step;
  if (IS_DELTA) {
    gain = sigmoid_of(static_cast<float>(controls[step_at - HEADS]));
    q_square = simd_sum(q_square);
    k_square = simd_sum(k_square);
    const float q_scale = metal::precise::rsqrt((q_square + length_eps) * KEY_DIM);
    const float k_scale = metal::precise::rsqrt(k_square + length_eps);
    for (int i = 0; i < RUN; i++) {
      q[i] *= q_scale;
      k[i] *= k_scale;
    }
  }

  // The slot keeps the matrix as it is before the draft, and a note of each draft token.
  const int draft_token = t - (tokens - drafted);
  const int64_t note = to + MATRIX + draft_token * NOTE;
  if (draft_token >= 0 && first_column == 0) {
    if (lane == 0) stored[note] = -rate * time_step;
    for (int i = 0; i < RUN; i++) {
      if (is_inside<KEY_DIM>(first_key + i)) stored[note + 1 + first_key + i] = k[i];
    }
  }

  for (int c = 0; c < COLUMNS; c++) {
    const int column = first_column + c;
    const float v = static_cast<float>(qkv[token * WIDTH + 2 * KEYS + head * VALUE_DIM + column]);
    float recalled = 0.0f;
    for (int i = 0; i < RUN; i++) state[c][i] *= decay;
    if (IS_DELTA) {
      for (int i = 0; i < RUN; i++) recalled += state[c][i] * k[i];
      recalled = simd_sum(recalled);
    }
    const float update = gain * (v - recalled);
    float answer = 0.0f;
    for (int i = 0; i < RUN; i++) {
      state[c][i] += k[i] * update;
      answer += state[c][i] * q[i];
      if (draft_token == -1 && is_inside<KEY_DIM>(first_key + i)) {
        stored[to + column * KEY_DIM + first_key + i] = state[c][i];
      }
    }
    answer = simd_sum(answer);
    if (lane == 0) {
      output[(token * HEADS + head) * VALUE_DIM + column] = static_cast<T>(answer + skip * v);
      if (draft_token >= 0) stored[note + 1 + KEY_DIM + column] = update;
    }
  }
}
