// A lane merges one element of one query head's result from all of its pieces.

constexpr int UNITS_IN_HEAD = (VALUE_DIM + LANES - 1) / LANES;
const int head = thread_position_in_grid.y / UNITS_IN_HEAD;
const int index = thread_position_in_grid.y % UNITS_IN_HEAD * LANES + thread_position_in_grid.x;
if (index >= VALUE_DIM) return;
const int query = thread_position_in_grid.z;
const int first_piece = first_pieces[query];
const int end_piece = first_pieces[query + 1];

// A sink is one more key, whose value is zero. `settings` has their scores after the scale and the cap.
float highest = HAS_SINKS ? settings[2 + head] : -3e38f;
float total = HAS_SINKS ? 1.0f : 0.0f;
float sum = 0.0f;
for (int piece = first_piece; piece < end_piece; piece++) {
  const int64_t start = (int64_t(piece) * HEADS + head) * (VALUE_DIM + 2);
  const float higher = metal::max(highest, partial[start + VALUE_DIM]);
  const float fade = metal::precise::exp(highest - higher);
  const float weight = metal::precise::exp(partial[start + VALUE_DIM] - higher);
  highest = higher;
  total = total * fade + weight * partial[start + VALUE_DIM + 1];
  sum = sum * fade + weight * partial[start + index];
}
output[(int64_t(query) * HEADS + head) * VALUE_DIM + index] = static_cast<T>(sum / total);
