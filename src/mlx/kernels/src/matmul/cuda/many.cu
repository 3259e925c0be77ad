// The matmul for a tile of TOKENS tokens. They pass through shared memory a chunk of STEPS steps at
// a time, while each warp loads 32 rows of weights of its own, DEPTH chunks ahead. If the outputs
// are too few to fill the card, several blocks split the input dimension (split-K).

constexpr int ROWS = 4, BLOCK_ROWS = WARPS * 8 * ROWS, OCTADS = TOKENS / 8, STAGES = 3;
constexpr int CHUNK_OCTETS = STEPS * 4 * OCTETS, COPIES = (TOKENS * CHUNK_OCTETS + THREADS - 1) / THREADS;
static_assert(CHUNK_OCTETS % 8 == 0 && THREADS % CHUNK_OCTETS == 0);

// The four lanes of a step read neighbouring addresses, and the next token's lanes the other banks.
__device__ inline int place_of(int token, int step, int piece, int octet) {
  return ((step * OCTETS + octet) ^ token % 2) * 4 + piece;
}

using Sums = float[ROWS / 2][OCTADS][4];

// The last split to finish adds up all of them, in order, and returns true. The counter
// wraps to zero.
__device__ inline bool merge(Sums& sums, float* partials, unsigned* counters, int split, int splits) {
  constexpr int QUADS = ROWS / 2 * OCTADS;
  const int block = blockIdx.y / splits * gridDim.x + blockIdx.x;
  float4* quads = reinterpret_cast<float4*>(partials) + size_t(block) * splits * QUADS * THREADS + threadIdx.x;
#pragma unroll
  for (int i = 0; i < QUADS; i++) {
    float(&own)[4] = sums[i / OCTADS][i % OCTADS];
    quads[(split * QUADS + i) * THREADS] = {own[0], own[1], own[2], own[3]};
    own[0] = own[1] = own[2] = own[3] = 0;
  }
  __threadfence();
  __syncthreads();
  if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(counters + block, splits - 1) == splits - 1)) return false;
  __threadfence();
#pragma unroll 2
  for (int other = 0; other < splits; other++) {
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
      const float4 more = __ldcg(quads + (other * QUADS + i) * THREADS);
      float(&own)[4] = sums[i / OCTADS][i % OCTADS];
      own[0] += more.x, own[1] += more.y, own[2] += more.z, own[3] += more.w;
    }
  }
  return true;
}

__device__ void run(const void* codes, const void* factors, const T* bias, const T* x, const unsigned* table,
                    const unsigned* counters, T* y, float* partials, int inputs, int outputs, int tokens, int fan) {
  __shared__ uint4 stages[STAGES][TOKENS][CHUNK_OCTETS];
  if (GROUPED) await_inputs();
  const Tile tile(table, tokens, TOKENS);
  if (GROUPED && tile.count == 0) return;
  const int lane = threadIdx.x % WARP, pieces = inputs / PIECE, chunks = (pieces + 4 * STEPS - 1) / (4 * STEPS);
  const int splits = gridDim.y / ((outputs + BLOCK_ROWS - 1) / BLOCK_ROWS), split = blockIdx.y % splits;
  const int begin = chunks * split / splits, end = chunks * (split + 1) / splits;
  // A lane's rows are neighbours, so that it can write their outputs at once.
  const int first_output = blockIdx.y / splits * BLOCK_ROWS + threadIdx.x / 4 * ROWS;
  const size_t first_row = size_t(tile.matrix) * outputs;

  WeightRow rows[ROWS];
#pragma unroll
  for (int r = 0; r < ROWS; r++) rows[r] = {codes, factors, first_row + min(first_output + r, outputs - 1), inputs};
  Piece weights[DEPTH][STEPS][ROWS];
  const auto load = [&](Piece(&to)[STEPS][ROWS], int chunk) {
#pragma unroll
    for (int i = 0; i < STEPS * ROWS; i++) {
      const int piece = (chunk * STEPS + i % STEPS) * 4 + lane % 4;
      to[i % STEPS][i / STEPS] = rows[i / STEPS].load(piece, chunk < end && piece < pieces);
    }
  };
#pragma unroll
  for (int ahead = 0; ahead < DEPTH; ahead++) load(weights[ahead], begin + ahead);
  if (!GROUPED) await_inputs();

  const auto copied_token = [](int copy) { return int(copy * THREADS + threadIdx.x) / CHUNK_OCTETS; };
  unsigned sources[COPIES];
#pragma unroll
  for (int i = 0; i < COPIES; i++) sources[i] = GROUPED ? tile.row(copied_token(i)) / fan : tile.first + copied_token(i);
  // A token's sums depend on no other's, so those past the tile's end may be anything.
  const auto copy = [&](int chunk) {
    const int octet = threadIdx.x % CHUNK_OCTETS, column = (chunk * CHUNK_OCTETS + octet) * 8;
#pragma unroll
    for (int i = 0; i < COPIES; i++) {
      const int token = copied_token(i), place = place_of(token, octet / OCTETS / 4, octet / OCTETS % 4, octet % OCTETS);
      if (chunk >= end || token >= tile.count) break;
      const T* from = x + size_t(sources[i]) * inputs + min(column, inputs - 8);
      copy_async(reinterpret_cast<T*>(&stages[unsigned(chunk) % STAGES][token][place]), from, column < inputs);
    }
    end_copy_group();
  };
  copy(begin);
  copy(begin + 1);

  Sums sums = {};
  for (int first = begin; first < end; first += DEPTH) {
#pragma unroll
    for (int ahead = 0; ahead < DEPTH; ahead++) {
      const int chunk = first + ahead;
      if (chunk >= end) break;
      await_all_but_last_group();
      __syncthreads();
      copy(chunk + 2);
#pragma unroll
      for (int i = 0; i < STEPS * OCTETS; i++) {
        const Piece(&own)[ROWS] = weights[ahead][i / OCTETS];
        Operand operands[ROWS];
#pragma unroll
        for (int r = 0; r < ROWS; r++) operands[r] = {own[r / 2 * 2], own[r / 2 * 2 + 1], i % OCTETS, r % 2};
#pragma unroll
        for (int octad = 0; octad < OCTADS; octad++) {
          const uint4 input = stages[unsigned(chunk) % STAGES][octad * 8 + lane / 4][place_of(lane / 4, i / OCTETS, lane % 4, i % OCTETS)];
#pragma unroll
          for (int r = 0; r < ROWS; r += 2) multiply_add(sums[r / 2][octad], operands[r].pairs, input.x, input.y);
#pragma unroll
          for (int r = 1; r < ROWS; r += 2) multiply_add(sums[r / 2][octad], operands[r].pairs, input.z, input.w);
        }
      }
      load(weights[ahead], chunk + DEPTH);
    }
  }
  if (splits > 1 && !merge(sums, partials, const_cast<unsigned*>(counters), split, splits)) return;

  float biases[ROWS] = {};
#pragma unroll
  for (int r = 0; BIASED && r < ROWS; r++) biases[r] = bias[first_row + min(first_output + r, outputs - 1)];
#pragma unroll
  for (int i = 0; i < 2 * OCTADS; i++) {
    const int token = i / 2 * 8 + lane % 4 * 2 + i % 2;
    if (token >= tile.count || first_output >= outputs) return;
    Pack<T, ROWS> results;
#pragma unroll
    for (int r = 0; r < ROWS; r++) results.at[r] = T(sums[r / 2][i / 2][r % 2 * 2 + i % 2] + biases[r]);
    T* to = y + size_t(tile.row(token)) * outputs + first_output;
    if (outputs % ROWS == 0) {
      *reinterpret_cast<Pack<T, ROWS>*>(to) = results;
    } else {
#pragma unroll
      for (int r = 0; r < ROWS; r++) {
        if (first_output + r < outputs) to[r] = results.at[r];
      }
    }
  }
}
