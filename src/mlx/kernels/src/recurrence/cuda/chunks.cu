// The recurrence on tensor cores, 16 tokens at a time (arXiv 2412.06464). A warp keeps 16
// columns of one head's state in registers. Each warp prepares one chunk, and then all go
// through all of them.
//
// Keys and queries stay unscaled, so token t adds k_t w_tᵀ to the state, where w_t is u_t times the
// key's scale. With S as it is before the chunk:
//
//   w_t   = Σ_s writes[t][s] (v_s - recall_k[s] Sᵀk_s)
//   out_t = Σ_s reads[t][s] w_s + recall_q[t] Sᵀq_t + skip v_t
//   S     = decay S + Σ_s lasting[s] k_s w_sᵀ

constexpr int CHUNK = 16, STEPS = PADDED_KEYS / 16, COLUMNS = 16 * WARPS;
constexpr int HEAD_BLOCKS = (VALUE_DIM + COLUMNS - 1) / COLUMNS;
// A decay this strong leaves nothing of the state, and sums of such logs stay exact
// enough to subtract.
constexpr float LEAST_LOG_DECAY = -80;

// The padding spreads rows over the banks.
using Square = float[CHUNK][CHUNK + 2];

struct alignas(16) Chunk {
  T q[CHUNK][PADDED_KEYS + 8], k[CHUNK][PADDED_KEYS + 8];
  Square writes, reads;
  float recall_k[CHUNK], recall_q[CHUNK], lasting[CHUNK], decay;
};

// 16 by 16 sums. Calls visit(half, index, row, column) for those that this lane has.
using Sums = float[2][4];

template <class Visit>
__device__ void for_each_sum(Visit visit) {
  const int lane = threadIdx.x % WARP;
#pragma unroll
  for (int i = 0; i < 8; i++) visit(i / 4, i % 4, lane / 4 + i % 4 / 2 * 8, i / 4 * 8 + lane % 4 * 2 + i % 2);
}

// sums += a bᵀ, where both are laid out as a first operand.
__device__ inline void multiply_rows(Sums& sums, const unsigned (&a)[4], const unsigned (&b)[4]) {
  multiply_add(sums[0], a, b[0], b[2]);
  multiply_add(sums[1], a, b[1], b[3]);
}

// Floats as a first operand, split into high and low parts that together keep 16 bits of each.
struct Split {
  unsigned high[4], low[4];

  __device__ explicit Split(const Sums& sums) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float left = sums[i / 2][i % 2 * 2], right = sums[i / 2][i % 2 * 2 + 1];
      high[i] = narrow_pair(left, right);
      low[i] = narrow_pair(left - __uint_as_float(high[i] << 16), right - __uint_as_float(high[i] & 0xffff0000));
    }
  }
};

// sums += a bᵀ.
__device__ inline void multiply_square(Sums& sums, const Split& a, const Square& b) {
  Sums loaded;
  for_each_sum([&](int half, int i, int row, int column) { loaded[half][i] = b[row][column]; });
  const Split other(loaded);
  multiply_rows(sums, a.low, other.high);
  multiply_rows(sums, a.high, other.low);
  multiply_rows(sums, a.high, other.high);
}

__device__ inline void load_step(unsigned (&to)[4], const T (*rows)[PADDED_KEYS + 8], int step) {
  load_matrices(to, &rows[threadIdx.x % 16][step * 16 + threadIdx.x % WARP / 16 * 8]);
}

// One warp leaves k·k in `writes`, q·k in `reads` and each query's square in `recall_q`.
__device__ inline void multiply_tokens(Chunk& chunk) {
  Sums kk = {}, qk = {}, qq = {};
#pragma unroll
  for (int step = 0; step < STEPS; step++) {
    unsigned q[4], k[4];
    load_step(q, chunk.q, step);
    load_step(k, chunk.k, step);
    multiply_rows(qk, q, k);
    if (DELTA) multiply_rows(kk, k, k), multiply_rows(qq, q, q);
  }
  for_each_sum([&](int half, int i, int row, int column) {
    chunk.writes[row][column] = kk[half][i], chunk.reads[row][column] = qk[half][i];
    if (row == column) chunk.recall_q[row] = qq[half][i];
  });
  __syncwarp();
}

// One warp prepares a chunk of `count` tokens. The rest of the chunk leaves the state as it is.
__device__ inline void prepare(Chunk& chunk, const T* qkv, const T* controls, int control_width, int count, int head, Head constants) {
  const int lane = threadIdx.x % WARP, t = lane % CHUNK;
  const T* queries = qkv + head / (HEADS / KEY_HEADS) * KEY_DIM;
#pragma unroll
  for (int round = 0; round < STEPS; round++) {
    const int element = (round * WARP + lane) * 8, token = element / PADDED_KEYS, key = element % PADDED_KEYS;
    const bool exists = token < count && key < KEY_DIM;
    const T* from = queries + (exists ? token * QKV_WIDTH + key : 0);
    copy_async(&chunk.q[token][key], from, exists);
    copy_async(&chunk.k[token][key], from + KEYS, exists);
  }
  const Control control(controls + (min(t, count - 1) + 1) * control_width, head, constants);
  float log_decay = t < count ? fmaxf(control.log_decay, LEAST_LOG_DECAY) : 0;
#pragma unroll
  for (int distance = 1; distance < CHUNK; distance *= 2) {
    const float earlier = __shfl_up_sync(ALL_LANES, log_decay, distance, CHUNK);
    if (t >= distance) log_decay += earlier;
  }
  await_copies();
  __syncwarp();
  multiply_tokens(chunk);

  const float k_scale = key_scale(chunk.writes[t][t]), q_scale = query_scale(chunk.recall_q[t]);
  const float gain = t < count ? control.gain * k_scale : 0, decay = __expf(log_decay);
  __syncwarp();
  // Half of the lanes scale the rows of each square.
  const bool reads = lane >= CHUNK;
  float* row = reads ? chunk.reads[t] : chunk.writes[t];
#pragma unroll
  for (int s = 0; s < CHUNK; s++) {
    const float between = __expf(log_decay - __shfl_sync(ALL_LANES, log_decay, s));
    row[s] = s < t + reads ? row[s] * between * (reads ? q_scale : gain * k_scale) : 0;
  }
  chunk.recall_k[t] = decay * k_scale;
  chunk.recall_q[t] = decay * q_scale;
  chunk.lasting[t] = __expf(__shfl_sync(ALL_LANES, log_decay, CHUNK - 1) - log_decay);
  if (t == CHUNK - 1) chunk.decay = decay;
  __syncwarp();

  // `writes` now says how much each write corrects a later one. A lane solves for one column.
  float column[CHUNK];
#pragma unroll
  for (int later = 0; later < CHUNK; later++) {
    column[later] = later == t ? gain : 0;
#pragma unroll
    for (int s = 0; DELTA && s < later; s++) column[later] -= chunk.writes[later][s] * column[s];
  }
  __syncwarp();
#pragma unroll
  for (int later = 0; later < CHUNK; later++) chunk.writes[later][t] = column[later];
}

// All sums have a row for each of the warp's columns. `values` becomes the outputs.
__device__ inline void advance(Sums (&state)[STEPS], const Chunk& chunk, Sums& values, float skip) {
  Sums of_k = {}, of_q = {}, written = {};
  unsigned loaded[4];
#pragma unroll
  for (int step = 0; step < STEPS; step++) {
    const Split part(state[step]);
    load_step(loaded, chunk.q, step);
    multiply_rows(of_q, part.low, loaded), multiply_rows(of_q, part.high, loaded);
    if (!DELTA) continue;
    load_step(loaded, chunk.k, step);
    multiply_rows(of_k, part.low, loaded), multiply_rows(of_k, part.high, loaded);
  }
  for_each_sum([&](int half, int i, int, int token) {
    of_k[half][i] = values[half][i] - chunk.recall_k[token] * of_k[half][i];
    values[half][i] = skip * values[half][i] + chunk.recall_q[token] * of_q[half][i];
  });
  multiply_square(written, Split(of_k), chunk.writes);
  multiply_square(values, Split(written), chunk.reads);

  for_each_sum([&](int half, int i, int, int token) { written[half][i] *= chunk.lasting[token]; });
  const Split lasting(written);
  const float decay = chunk.decay;
#pragma unroll
  for (int step = 0; step < STEPS; step++) {
    for_each_sum([&](int half, int i, int, int) { state[step][half][i] *= decay; });
    load_transposed(loaded, &chunk.k[threadIdx.x % 16][step * 16 + threadIdx.x % WARP / 16 * 8]);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      multiply_add(state[step][half], lasting.low, loaded[2 * half], loaded[2 * half + 1]);
      multiply_add(state[step][half], lasting.high, loaded[2 * half], loaded[2 * half + 1]);
    }
  }
}

__device__ void run(const T* controls, const T* qkv, const float* heads, const unsigned* rows, const float* slab,
                    const unsigned* fence, T* output, unsigned* next_fence, int control_width) {
  __shared__ Chunk chunks[WARPS];
  const RecurrentRow row = reinterpret_cast<const RecurrentRow*>(rows)[blockIdx.x / HEAD_BLOCKS / HEADS];
  const int head = blockIdx.x / HEAD_BLOCKS % HEADS, warp = threadIdx.x / WARP, tokens = row.tokens;
  const int first_column = blockIdx.x % HEAD_BLOCKS * COLUMNS + warp * 16;
  const Head constants = reinterpret_cast<const Head*>(heads)[head];

  Sums state[STEPS] = {};
  const auto for_each_pair = [&](unsigned slot, auto visit) {
    float* kept = state_of(slab, slot, head) + first_column * PADDED_KEYS;
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      for_each_sum([&](int half, int i, int column, int key) {
        if (i % 2 == 1 || first_column + column >= VALUE_DIM) return;
        visit(state[step][half][i], state[step][half][i | 1], reinterpret_cast<float2*>(kept + column * PADDED_KEYS + step * 16 + key));
      });
    }
  };
  if (row.has_state()) {
    for_each_pair(row.from, [](float& left, float& right, const float2* kept) {
      const float2 pair = __ldcs(kept);
      left = pair.x, right = pair.y;
    });
  }

  for (int first = 0; first < tokens; first += CHUNK) {
    const size_t first_token = row.first_token + first;
    const auto exists = [&](int column, int token) { return first + token < tokens && first_column + column < VALUE_DIM; };
    const T* inputs = qkv + first_token * QKV_WIDTH + 2 * KEYS + head * VALUE_DIM + first_column;
    Sums values;
    for_each_sum([&](int half, int i, int column, int token) {
      values[half][i] = exists(column, token) ? float(inputs[token * QKV_WIDTH + column]) : 0;
    });

    if (first % (WARPS * CHUNK) == 0) {
      const size_t own = first_token + warp * CHUNK;
      const int count = min(CHUNK, tokens - first - warp * CHUNK);
      __syncthreads();
      if (count > 0) prepare(chunks[warp], qkv + own * QKV_WIDTH, controls + own * control_width, control_width, count, head, constants);
      __syncthreads();
    }
    advance(state, chunks[first / CHUNK % WARPS], values, constants.skip);

    T* outputs = output + (first_token * HEADS + head) * VALUE_DIM + first_column;
    for_each_sum([&](int half, int i, int column, int token) {
      if (exists(column, token)) outputs[token * HEADS * VALUE_DIM + column] = T(values[half][i]);
    });
  }
  for_each_pair(row.to, [](float& left, float& right, float2* kept) { __stcs(kept, float2{left, right}); });
}
