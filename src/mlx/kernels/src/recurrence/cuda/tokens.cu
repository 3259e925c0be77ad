// One block for 32 columns of one head of one row. Eight lanes share a column, which stays in their
// registers while the row's tokens pass, a chunk at a time, through shared memory. A head has
// [HEAD_BLOCKS][DRAFT_ROOM] notes of draft tokens.

constexpr int LANES = 8, COLUMNS = THREADS / LANES, QUADS = PADDED_KEYS / 4 / LANES;
constexpr int CHUNK = PADDED_KEYS <= 128 ? 32 : PADDED_KEYS <= 256 ? 16 : 8;
constexpr int HEAD_BLOCKS = (VALUE_DIM + COLUMNS - 1) / COLUMNS;
static_assert(COLUMNS == WARP);

__device__ inline int first_column() { return blockIdx.x % HEAD_BLOCKS * COLUMNS; }

struct alignas(16) Token {
  float q[PADDED_KEYS], k[PADDED_KEYS], v[COLUMNS];
  float decay, gain, q_dot_k, unused;
};

// What a draft token would do to the state. Blocks cannot wait for one another, so each has its own
// copy. The padding keeps every state on a cache line's boundary.
struct alignas(16) Note {
  float k[PADDED_KEYS], u[COLUMNS], decay, unused[COLUMNS - 1];
};

constexpr int STATE_FLOATS = VALUE_DIM * PADDED_KEYS;
static_assert(HEAD_FLOATS == STATE_FLOATS + HEAD_BLOCKS * DRAFT_ROOM * sizeof(Note) / sizeof(float));

// One warp prepares one token.
__device__ inline void prepare(Token& token, const T* qkv, const T* controls_end, int head, Head constants) {
  const int lane = threadIdx.x % WARP;
  const T* query = qkv + head / (HEADS / KEY_HEADS) * KEY_DIM;
  float q[PADDED_KEYS / WARP], k[PADDED_KEYS / WARP], qq = 0, kk = 0, qk = 0;
#pragma unroll
  for (int i = 0; i < PADDED_KEYS / WARP; i++) {
    const int element = i * WARP + lane;
    q[i] = element < KEY_DIM ? float(query[element]) : 0;
    k[i] = element < KEY_DIM ? float(query[KEYS + element]) : 0;
    qq += q[i] * q[i], kk += k[i] * k[i], qk += q[i] * k[i];
  }
  const float v = float(qkv[2 * KEYS + head * VALUE_DIM + min(first_column() + lane, VALUE_DIM - 1)]);
  const Control control(controls_end, head, constants);
  const float q_scale = query_scale(DELTA ? warp_reduce(qq, Sum()) : 0), k_scale = key_scale(DELTA ? warp_reduce(kk, Sum()) : 0);
#pragma unroll
  for (int i = 0; i < PADDED_KEYS / WARP; i++) {
    token.q[i * WARP + lane] = q[i] * q_scale;
    token.k[i * WARP + lane] = k[i] * k_scale;
  }
  token.v[lane] = v;
  token.decay = expf(control.log_decay);
  token.gain = control.gain;
  token.q_dot_k = warp_reduce(qk, Sum()) * q_scale * k_scale;
}

__device__ inline float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

__device__ inline float4 updated(float4 state, float decay, float4 k, float u) {
  return {fmaf(k.x, u, decay * state.x), fmaf(k.y, u, decay * state.y),
          fmaf(k.z, u, decay * state.z), fmaf(k.w, u, decay * state.w)};
}

__device__ void run(const T* controls, const T* qkv, const float* heads, const unsigned* rows, const float* slab,
                    const unsigned* fence, T* output, unsigned* next_fence, int control_width) {
  __shared__ Token tokens[CHUNK];
  const RecurrentRow row = reinterpret_cast<const RecurrentRow*>(rows)[blockIdx.x / HEAD_BLOCKS / HEADS];
  const int head = blockIdx.x / HEAD_BLOCKS % HEADS, lane = threadIdx.x % LANES;
  const int column = first_column() + threadIdx.x / LANES;
  const bool exists = column < VALUE_DIM;
  const Head constants = reinterpret_cast<const Head*>(heads)[head];
  const auto column_in = [&](unsigned slot) { return reinterpret_cast<float4*>(state_of(slab, slot, head) + column * PADDED_KEYS) + lane; };
  const auto notes_in = [&](unsigned slot) {
    return reinterpret_cast<Note*>(state_of(slab, slot, head) + STATE_FLOATS) + blockIdx.x % HEAD_BLOCKS * DRAFT_ROOM;
  };
  const bool has_draft = DRAFT_ROOM > 0 && row.drafted > 0;

  float4 state[QUADS] = {};
  if (exists && row.has_state()) {
    for (int i = 0; i < QUADS; i++) state[i] = __ldcs(column_in(row.from) + i * LANES);
  }
  // The barrier below keeps these reads ahead of the new notes.
  for (int n = 0; DRAFT_ROOM > 0 && n < row.replayed; n++) {
    const Note& note = notes_in(row.from)[n];
    for (int i = 0; i < QUADS; i++) {
      state[i] = updated(state[i], note.decay, reinterpret_cast<const float4*>(note.k)[i * LANES + lane], note.u[threadIdx.x / LANES]);
    }
  }
  const auto store_state = [&] {
    for (int i = 0; i < QUADS; i++) __stcs(column_in(row.to) + i * LANES, state[i]);
  };

  for (int first = 0; first < row.tokens; first += CHUNK) {
    const int count = min(CHUNK, row.tokens - first);
    __syncthreads();
    if (count == CHUNK) {
      // Without a branch, the loads of all of a warp's tokens are in flight together.
#pragma unroll
      for (int n = 0; n < CHUNK / WARPS; n++) {
        const size_t token = row.first_token + first + n * WARPS + threadIdx.x / WARP;
        prepare(tokens[n * WARPS + threadIdx.x / WARP], qkv + token * QKV_WIDTH, controls + (token + 1) * control_width, head, constants);
      }
    } else {
      for (int n = threadIdx.x / WARP; n < count; n += WARPS) {
        const size_t token = row.first_token + first + n;
        prepare(tokens[n], qkv + token * QKV_WIDTH, controls + (token + 1) * control_width, head, constants);
      }
    }
    __syncthreads();

#pragma unroll 2
    for (int n = 0; n < count; n++) {
      const Token& token = tokens[n];
      // Both dot products use the old state, so their reductions overlap.
      float4 k[QUADS];
      float of_k = 0, of_q = 0;
      for (int i = 0; i < QUADS; i++) {
        k[i] = reinterpret_cast<const float4*>(token.k)[i * LANES + lane];
        of_k += dot(state[i], k[i]);
        of_q += dot(state[i], reinterpret_cast<const float4*>(token.q)[i * LANES + lane]);
      }
      const float v = token.v[threadIdx.x / LANES], decay = token.decay;
      const float u = token.gain * (DELTA ? v - decay * warp_reduce<LANES>(of_k, Sum()) : v);
      const float result = decay * warp_reduce<LANES>(of_q, Sum()) + token.q_dot_k * u + constants.skip * v;
      for (int i = 0; i < QUADS; i++) state[i] = updated(state[i], decay, k[i], u);
      if (has_draft && first + n == 0) {
        if (exists) store_state();
      } else if (has_draft) {
        Note& note = notes_in(row.to)[first + n - 1];
        for (int i = threadIdx.x; i < PADDED_KEYS; i += THREADS) note.k[i] = token.k[i];
        if (lane == 0) note.u[threadIdx.x / LANES] = u;
        if (threadIdx.x == 0) note.decay = decay;
      }
      if (exists && lane == 0) output[(size_t(row.first_token + first + n) * HEADS + head) * VALUE_DIM + column] = T(result);
    }
  }

  if (exists && !has_draft) store_state();
}
