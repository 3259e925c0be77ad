// One thread for each channel of each tile of a row's tokens. The first tile alone touches the
// state, so a slot can be read and written in one launch.

struct Tile {
  RecurrentRow row;
  int first, unused[3];
};

__device__ void run(const T* input, const float* weights, const float* bias, const unsigned* tiles,
                    const float* slab, const unsigned* fence, T* output, unsigned* next_fence, int columns) {
  const int channel = blockIdx.y * THREADS + threadIdx.x;
  if (channel >= CHANNELS) return;
  const Tile tile = reinterpret_cast<const Tile*>(tiles)[blockIdx.x];
  const RecurrentRow row = tile.row;
  const auto part = [&](int n, int index) {
    return float(input[size_t(row.first_token + n) * columns + index * CHANNELS + channel]);
  };
  const auto state_at = [&](unsigned slot, int age) {
    return (size_t(slot) * (TAPS - 1 + DRAFT_ROOM) + age) * CHANNELS + channel;
  };
  // The input of the row's token n; before the first, the state.
  const auto x = [&](int n) {
    if (n < 0) return row.has_state() ? slab[state_at(row.from, int(row.replayed) + TAPS - 1 + n)] : 0.0f;
    return GATED ? part(n, 0) * part(n, 2) : part(n, 0);
  };

  const int count = min(TILE_TOKENS, int(row.tokens) - tile.first);
  float window[TILE_TOKENS + TAPS - 1], taps[TAPS], kept[TAPS - 1];
#pragma unroll
  for (int i = 0; i < TAPS - 1; i++) window[i] = tile.first == 0 ? x(i - (TAPS - 1)) : 0;
#pragma unroll
  for (int tap = 0; tap < TAPS; tap++) taps[tap] = weights[tap * CHANNELS + channel];
  const float start = bias[channel];
  await_inputs();
#pragma unroll
  for (int i = 0; i < TILE_TOKENS + TAPS - 1; i++) {
    if (tile.first > 0 || i >= TAPS - 1) window[i] = i < count + TAPS - 1 ? x(tile.first + i - (TAPS - 1)) : 0;
  }

  if (tile.first == 0) {
    const int non_draft_tokens = row.tokens - row.drafted;
    for (int age = 0; age < TAPS - 1; age++) kept[age] = x(non_draft_tokens - (TAPS - 1) + age);
    for (int age = 0; age < TAPS - 1; age++) const_cast<float*>(slab)[state_at(row.to, age)] = kept[age];
    for (int n = 0; n < row.drafted; n++) const_cast<float*>(slab)[state_at(row.to, TAPS - 1 + n)] = x(non_draft_tokens + n);
  }
#pragma unroll
  for (int i = 0; i < TILE_TOKENS; i++) {
    if (i >= count) break;
    float y = start;
    for (int tap = 0; tap < TAPS; tap++) y += window[i + tap] * taps[tap];
    output[size_t(row.first_token + tile.first + i) * CHANNELS + channel] = T(GATED ? y * part(tile.first + i, 1) : silu(y));
  }
}
