// What both recurrence kernels share. A head's state is [VALUE_DIM][PADDED_KEYS], and then its
// notes, one for each draft token.

constexpr int WARPS = THREADS / WARP, KEYS = KEY_HEADS * KEY_DIM, QKV_WIDTH = 2 * KEYS + HEADS * VALUE_DIM;

struct Head {
  float rate, step_bias, skip;
};

// How far one token makes a head forget, and how strongly it writes.
struct Control {
  float log_decay, gain;

  __device__ Control(const T* controls_end, int head, Head constants) {
    const float raw = float(controls_end[head - HEADS]) + constants.step_bias;
    const float step = fminf(fmaxf(fmaxf(raw, 0) + log1pf(__expf(-fabsf(raw))), float(LEAST_STEP)), float(MOST_STEP));
    log_decay = -constants.rate * step;
    gain = DELTA ? sigmoid(float(controls_end[head - 2 * HEADS])) : step;
  }
};

// The scales of a query and of a key, from their squared lengths.
__device__ inline float query_scale(float squares) { return DELTA ? rsqrtf((squares + float(LENGTH_EPS)) * KEY_DIM) : 1; }
__device__ inline float key_scale(float squares) { return DELTA ? rsqrtf(squares + float(LENGTH_EPS)) : 1; }

__device__ inline float* state_of(const float* slab, unsigned slot, int head) {
  return const_cast<float*>(slab) + (size_t(slot) * HEADS + head) * HEAD_FLOATS;
}
