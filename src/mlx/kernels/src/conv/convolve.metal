// A lane takes one channel. A unit below the step's tokens convolves one, and each later unit copies
// a line that a slot keeps. `lines` has each token's taps and then the kept lines.

const int channel = thread_position_in_grid.y * LANES + thread_position_in_grid.x;
if (channel >= CHANNELS) return;
const int unit = thread_position_in_grid.z;
const int tokens = input_shape[0];
const int64_t width = input_shape[1];
const bool is_token = unit < tokens;
const int first = is_token ? unit * TAPS : tokens * TAPS + unit - tokens;

float x = 0.0f;
float y = bias[channel];
for (int tap = 0; tap < (is_token ? TAPS : 1); tap++) {
  // A line is a token, or -1 for zeros, or counts down from -2 through the slab.
  const int line = static_cast<int>(lines[first + tap]);
  x = 0.0f;
  if (line >= 0) {
    x = static_cast<float>(input[line * width + channel]);
    if (IS_GATED) x *= static_cast<float>(input[line * width + 2 * CHANNELS + channel]);
  } else if (line < -1) {
    x = slab[int64_t(-2 - line) * CHANNELS + channel];
  }
  y += x * weights[tap * CHANNELS + channel];
}

if (is_token) {
  const float factor = IS_GATED ? static_cast<float>(input[unit * width + CHANNELS + channel]) : sigmoid_of(y);
  output[int64_t(unit) * CHANNELS + channel] = static_cast<T>(y * factor);
} else {
  kept[int64_t(unit - tokens) * CHANNELS + channel] = x;
}
