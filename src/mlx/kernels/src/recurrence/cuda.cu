// One block for 32 columns of one head of one row. Eight lanes share two columns, which stay in their
// registers while the row's tokens pass, a chunk at a time, through shared memory. A head's state is
// [VALUE_DIM][PADDED_KEYS], and then [HEAD_BLOCKS][DRAFT_ROOM] notes of draft tokens.
//
// Multiply-adds are spelled out, so that the compiler fuses the same ones wherever a token falls.

constexpr int KEYS = KEY_HEADS * KEY_DIM, QKV_WIDTH = 2 * KEYS + HEADS * VALUE_DIM;
constexpr int LANES = 8, TEAMS = THREADS / LANES, OWN = 2, COLUMNS = TEAMS * OWN, QUADS = PADDED_KEYS / 4 / LANES;
constexpr int CHUNK = PADDED_KEYS <= 128 ? 32 : PADDED_KEYS <= 256 ? 16 : 8;
constexpr int HEAD_BLOCKS = (VALUE_DIM + COLUMNS - 1) / COLUMNS;
static_assert(COLUMNS == 4 * LANES);

struct Head {
  float rate, step_bias, skip;
};

__device__ inline int first_column() { return blockIdx.x % HEAD_BLOCKS * COLUMNS; }

__device__ inline float* state_of(const float* slab, unsigned slot, int head) {
  return const_cast<float*>(slab) + (size_t(slot) * HEADS + head) * HEAD_FLOATS;
}

struct alignas(16) Token {
  float4 q[QUADS][LANES], k[QUADS][LANES];
  Pack<float, OWN> v[TEAMS];
  // How far the token makes the head forget, and how strongly it writes.
  float decay, gain, q_dot_k, unused;
};

// What a draft token would do to the state. Blocks cannot wait for one another, so each has its own
// copy. The padding keeps every state on a cache line's boundary.
struct alignas(16) Note {
  float4 k[QUADS][LANES];
  float u[TEAMS][OWN], decay, unused[COLUMNS - 1];
};

constexpr int STATE_FLOATS = VALUE_DIM * PADDED_KEYS;
static_assert(HEAD_FLOATS == STATE_FLOATS + HEAD_BLOCKS * DRAFT_ROOM * sizeof(Note) / sizeof(float));

// Four elements of a vector, with zeros past its end.
template <int DIM>
__device__ float4 load_quad(const T* vector, int first) {
  if (KEY_DIM % 4 == 0 && VALUE_DIM % 4 == 0) {
    const Pack<T, 4> four = first < DIM ? *reinterpret_cast<const Pack<T, 4>*>(vector + first) : Pack<T, 4>{};
    return {four.at[0], four.at[1], four.at[2], four.at[3]};
  }
  const auto at = [&](int i) { return first + i < DIM ? float(vector[first + i]) : 0; };
  return {at(0), at(1), at(2), at(3)};
}

__device__ inline float4 scaled(float4 x, float by) { return {x.x * by, x.y * by, x.z * by, x.w * by}; }

// Over all of a vector, which a team holds.
__device__ inline float dot(const float4 (&a)[QUADS], const float4 (&b)[QUADS]) {
  float even = 0, odd = 0;
#pragma unroll
  for (int i = 0; i < QUADS; i++) {
    even = fmaf(a[i].x, b[i].x, fmaf(a[i].z, b[i].z, even)), odd = fmaf(a[i].y, b[i].y, fmaf(a[i].w, b[i].w, odd));
  }
  return warp_reduce<LANES>(even + odd, Sum());
}

__device__ inline void update(float4 (&state)[QUADS], float decay, const float4 (&k)[QUADS], float u) {
#pragma unroll
  for (int i = 0; i < QUADS; i++) {
    const float4 left = scaled(state[i], decay);
    state[i] = {fmaf(k[i].x, u, left.x), fmaf(k[i].y, u, left.y), fmaf(k[i].z, u, left.z), fmaf(k[i].w, u, left.w)};
  }
}

__device__ inline void load_own(float4 (&to)[QUADS], const float4 (&from)[QUADS][LANES]) {
#pragma unroll
  for (int i = 0; i < QUADS; i++) to[i] = from[i][threadIdx.x % LANES];
}

// One team prepares one token.
__device__ inline void prepare(Token& token, const T* qkv, const T* controls_end, int head, Head constants) {
  const int lane = threadIdx.x % LANES;
  const T* query = qkv + head / (HEADS / KEY_HEADS) * KEY_DIM;
  float4 q[QUADS], k[QUADS];
#pragma unroll
  for (int i = 0; i < QUADS; i++) q[i] = load_quad<KEY_DIM>(query, (i * LANES + lane) * 4), k[i] = load_quad<KEY_DIM>(query + KEYS, (i * LANES + lane) * 4);
  const float4 v = load_quad<VALUE_DIM>(qkv + 2 * KEYS + head * VALUE_DIM, first_column() + lane * 4);
  const float raw = float(controls_end[head - HEADS]) + constants.step_bias;
  const float step = fminf(fmaxf(fmaxf(raw, 0) + log1pf(__expf(-fabsf(raw))), float(LEAST_STEP)), float(MOST_STEP));
  const float gain = DELTA ? sigmoid(float(controls_end[head - 2 * HEADS])) : step;

  const float q_scale = DELTA ? rsqrtf((dot(q, q) + float(LENGTH_EPS)) * KEY_DIM) : 1;
  const float k_scale = DELTA ? rsqrtf(dot(k, k) + float(LENGTH_EPS)) : 1;
  token.q_dot_k = dot(q, k) * q_scale * k_scale, token.decay = expf(-constants.rate * step), token.gain = gain;
#pragma unroll
  for (int i = 0; i < QUADS; i++) token.q[i][lane] = scaled(q[i], q_scale), token.k[i][lane] = scaled(k[i], k_scale);
  reinterpret_cast<float4*>(token.v)[lane] = v;
}

__device__ void run(const T* controls, const T* qkv, const float* heads, const unsigned* rows, const float* slab,
                    const unsigned* fence, T* output, unsigned* next_fence, int control_width) {
  __shared__ Token tokens[CHUNK];
  const RecurrentRow row = reinterpret_cast<const RecurrentRow*>(rows)[blockIdx.x / HEAD_BLOCKS / HEADS];
  const int head = blockIdx.x / HEAD_BLOCKS % HEADS, lane = threadIdx.x % LANES, team = threadIdx.x / LANES;
  const int column = first_column() + team * OWN;
  const Head constants = reinterpret_cast<const Head*>(heads)[head];
  const auto notes_in = [&](unsigned slot) {
    return reinterpret_cast<Note*>(state_of(slab, slot, head) + STATE_FLOATS) + blockIdx.x % HEAD_BLOCKS * DRAFT_ROOM;
  };

  float4 state[OWN][QUADS] = {}, q[QUADS], k[QUADS];
  const auto for_each_quad = [&](unsigned slot, auto visit) {
    float4* kept = reinterpret_cast<float4*>(state_of(slab, slot, head) + column * PADDED_KEYS) + lane;
#pragma unroll
    for (int i = 0; i < OWN * QUADS; i++) {
      if (column + i / QUADS < VALUE_DIM) visit(state[i / QUADS][i % QUADS], kept + i * LANES);
    }
  };
  const auto store_state = [&] { for_each_quad(row.to, [](float4 own, float4* kept) { __stcs(kept, own); }); };
  if (row.has_state()) for_each_quad(row.from, [](float4& own, const float4* kept) { own = __ldcs(kept); });
  // The barrier below keeps these reads ahead of the new notes.
  for (int n = 0; DRAFT_ROOM > 0 && n < row.replayed; n++) {
    const Note& note = notes_in(row.from)[n];
    load_own(k, note.k);
#pragma unroll
    for (int own = 0; own < OWN; own++) update(state[own], note.decay, k, note.u[team][own]);
  }
  await_inputs();

  const bool has_draft = DRAFT_ROOM > 0 && row.drafted > 0;
  for (int first = 0; first < row.tokens; first += CHUNK) {
    const int count = min(CHUNK, row.tokens - first);
    __syncthreads();
    // A warp's teams go together. Those with no token of their own repeat the last.
    for (int n = team; n - team % (WARP / LANES) < count; n += TEAMS) {
      const size_t token = row.first_token + first + min(n, count - 1);
      prepare(tokens[n], qkv + token * QKV_WIDTH, controls + (token + 1) * control_width, head, constants);
    }
    __syncthreads();

    T* results = output + (size_t(row.first_token + first) * HEADS + head) * VALUE_DIM + column + lane;
#pragma unroll 4
    for (int n = 0; n < count; n++) {
      const Token& token = tokens[n];
      load_own(k, token.k), load_own(q, token.q);
      const Pack<float, OWN> v = token.v[team];
      // Both dot products use the old state, so their reductions overlap.
      float u[OWN], result[OWN];
#pragma unroll
      for (int own = 0; own < OWN; own++) u[own] = token.gain * (DELTA ? fmaf(-token.decay, dot(state[own], k), v.at[own]) : v.at[own]);
#pragma unroll
      for (int own = 0; own < OWN; own++) {
        result[own] = fmaf(token.decay, dot(state[own], q), fmaf(token.q_dot_k, u[own], constants.skip * v.at[own]));
        update(state[own], token.decay, k, u[own]);
      }
      if (lane < OWN && column + lane < VALUE_DIM) results[n * HEADS * VALUE_DIM] = T(lane == 0 ? result[0] : result[1]);

      if (has_draft && first + n == 0) {
        store_state();
      } else if (has_draft) {
        Note& note = notes_in(row.to)[first + n - 1];
#pragma unroll
        for (int i = 0; team == 0 && i < QUADS; i++) note.k[i][lane] = k[i];
        if (lane == 0) note.u[team][0] = u[0], note.u[team][1] = u[1], note.decay = token.decay;
      }
    }
  }

  if (!has_draft) store_state();
}
