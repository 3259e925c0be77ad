// The matmul on tensor cores, for any number of tokens and any format of weights.
//
// Each output is one chain of tensor core steps over the inputs in order, never split. So it has the
// same bits whatever the tile is, and whichever other tokens are in the batch.

// Without wgmma a warp loads its own operands, and a squarer share of the tile needs fewer loads.
constexpr int WARP_STRIPS = !WGMMA && TOKENS >= 64 ? 2 : 1, OCTADS = TOKENS / 8 / WARP_STRIPS;
// A step takes 32 bytes of a row.
constexpr int STEPS = 4, MAX_STAGES = 16, ROUND_TOKENS = TOKENS < 32 ? TOKENS : 32;
// Weights are decoded this many steps at a time, while wgmma multiplies those before.
constexpr int RUN_STEPS = 2;

using Sums = float[WARP_STRIPS][OCTADS][4];

// What follows the stages.
struct Shared {
  // Results turn from columns into rows here, a round at a time. The padding spreads them over the banks.
  T results[TOKENS > ROUND_TOKENS ? 2 : 1][ROUND_TOKENS][2 * HALF_ROWS + 8];
  float token_scales[TOKENS];
  unsigned token_rows[TOKENS];
  Barrier filled[MAX_STAGES], emptied[MAX_STAGES];
};
static_assert(sizeof(Shared) <= TAIL_BYTES);

// Which part of a tile this thread's warp multiplies.
struct Warp {
  int half, first_strip, first_token;

  __device__ Warp() {
    // The shuffle tells the compiler that all lanes agree.
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    half = warp / 4, first_strip = warp % 4 / WARP_STRIPS * WARP_STRIPS, first_token = warp % WARP_STRIPS * OCTADS * 8;
  }
};

// Multiplies by RUN_STEPS steps of a panel of tokens, with the weights in registers.
template <class OwnSums, class Weights>
__device__ void multiply_steps(OwnSums& sums, const Weights& weights, const char* tokens, int step, const Warp& warp) {
  if constexpr (WGMMA) {
    begin_group();
#pragma unroll
    for (int i = 0; i < RUN_STEPS; i++) wgmma(sums[0], weights[0][i], describe(tokens) + 2 * (step + i));
    end_group();
    await_groups<1>();
  } else {
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int octad = 0; octad < OCTADS; octad++) {
      unsigned loaded[4];
      load_matrices(loaded, tokens + (warp.first_token + octad * 8) * PANEL_BYTES + place_in_panel(lane % 8, 2 * step + lane / 8));
#pragma unroll
      for (int i = 0; i < 2 * WARP_STRIPS; i++) {
        const int strip = i % WARP_STRIPS, next = i / WARP_STRIPS;
        if constexpr (IS_FP8) multiply_add_fp8(sums[strip][octad], weights[strip][next], loaded[2 * next], loaded[2 * next + 1]);
        else if constexpr (sizeof(T) == 4) multiply_add_f32(sums[strip][octad], weights[strip][next], loaded[2 * next], loaded[2 * next + 1]);
        else multiply_add(sums[strip][octad], weights[strip][next], loaded[2 * next], loaded[2 * next + 1]);
      }
    }
  }
}

// Rows past the half's own are whatever follows them in shared memory, and their sums are dropped.
template <class OwnSums>
__device__ void multiply_chunk(OwnSums& sums, char* stage, int first, int next, const Shape& shape, const Warp& warp) {
  const int chunk = first + next, lane = threadIdx.x % WARP, strips = shape.rows / STRIP;
  const char* tokens = stage + chunk * TOKENS * PANEL_BYTES;
  const char* plain = stage + shape.token_bytes() + warp.half * shape.half_bytes() + chunk * shape.rows * PANEL_BYTES;
  const auto unit_of = [&](int strip) -> Unit& {
    return reinterpret_cast<Unit*>(stage + shape.units_at())[(warp.half * strips + min(warp.first_strip + strip, strips - 1)) * shape.chunks + chunk];
  };

  if constexpr (WGMMA && !IS_PACKED) {
    // A group has a cost of its own, so it spans the unrolled chunks unless sums are rescaled between.
    if (HAS_UNITS || next == 0) begin_group();
#pragma unroll
    for (int step = 0; step < STEPS; step++) wgmma(sums[0], describe(plain) + 2 * step, describe(tokens) + 2 * step);
    if (HAS_UNITS || next == UNROLLED - 1) end_group(), await_groups<HAS_UNITS ? 0 : 1>();
  } else {
    Codes codes[WARP_STRIPS];
#pragma unroll
    for (int strip = 0; IS_PACKED && strip < WARP_STRIPS; strip++) codes[strip] = {unit_of(strip), lane};
#pragma unroll
    for (int step = 0; step < STEPS; step += RUN_STEPS) {
      unsigned weights[WARP_STRIPS][RUN_STEPS][4];
#pragma unroll
      for (int i = 0; i < RUN_STEPS * WARP_STRIPS; i++) {
        const int strip = i / RUN_STEPS, own = step + i % RUN_STEPS;
        if constexpr (IS_PACKED) {
#pragma unroll
          for (int pair = 0; pair < 4; pair++) weights[strip][i % RUN_STEPS][pair] = decode(codes[strip], 4 * own + pair);
        } else {
          load_matrices(weights[strip][i % RUN_STEPS], plain + (warp.first_strip + strip) * STRIP * PANEL_BYTES + place_in_panel(lane % 16, 2 * own + lane / 16));
        }
      }
      multiply_steps(sums, weights, tokens, step, warp);
    }
  }

  if constexpr (Form(FORM) == Form::BlockFp8) {
#pragma unroll
    for (int strip = 0; strip < WARP_STRIPS; strip++) {
      const float ratios[] = {unit_of(strip).ratio(lane / 4), unit_of(strip).ratio(lane / 4 + 8)};
      pin(sums[strip]);
#pragma unroll
      for (int i = 0; i < 4 * OCTADS; i++) sums[strip][i / 4][i % 4] *= ratios[i % 4 / 2];
      pin(sums[strip]);
    }
  }
}

__device__ inline void multiply_tile(Sums& sums, Ring& ring, const Shape& shape, const Warp& warp) {
  const auto release = [&](int stage) {
    if (!WGMMA || HAS_UNITS) __syncwarp();
    if (threadIdx.x % WARP == 0) ring.emptied[stage].arrive();
  };
  // wgmma still reads a stage until the first group of the next one has been started.
  constexpr bool LAGS = WGMMA && Form(FORM) != Form::BlockFp8;
  const bool has_rows = WGMMA || warp.first_strip * STRIP < shape.rows;
  int last = -1;
  pin(sums[0]);
  for (int first = 0; first < shape.all_chunks(); first += shape.chunks, ring.advance()) {
    ring.filled[ring.stage].wait(ring.parity);
    if (!BULK_TOKENS) publish_panels();
#pragma unroll 1
    for (int chunk = 0; has_rows && chunk < shape.chunks; chunk += UNROLLED) {
#pragma unroll
      for (int next = 0; next < UNROLLED; next++) {
        // A chunk of zeros would change these sums, because FP8 steps drop their low bits.
        if (Form(FORM) == Form::BlockFp8 && first + chunk + next >= shape.all_chunks()) break;
        multiply_chunk(sums, ring.start(), chunk, next, shape, warp);
        if (LAGS && next == (IS_PACKED ? 0 : UNROLLED - 1) && chunk == 0 && last >= 0) release(last);
      }
    }
    last = ring.stage;
    if (!LAGS) release(last);
  }
  await_groups<0>();
  pin(sums[0]);
  if (LAGS) release(last);
}

__device__ inline void sync_halves(const Shape& shape) { asm volatile("bar.sync 1, %0;" ::"r"(shape.halves * HALF_THREADS) : "memory"); }

// Writes a strip's sums for eight tokens as rows of `results`.
__device__ inline void transpose(T (*results)[2 * HALF_ROWS + 8], int column, const float (&sums)[4]) {
  const int lane = threadIdx.x % WARP;
  if constexpr (__CUDA_ARCH__ >= 900 && sizeof(T) == 2) {
    const unsigned upper = narrow_pair(sums[0], sums[1]), lower = narrow_pair(sums[2], sums[3]);
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                 ::"r"(shared_address(&results[lane % 8][column + lane / 8 % 2 * 8])), "r"(upper), "r"(lower) : "memory");
  } else {
#pragma unroll
    for (int i = 0; i < 4; i++) results[lane % 4 * 2 + i % 2][column + lane / 4 + i / 2 * 8] = T(sums[i]);
  }
}

// A gate sees its inputs rounded, as it would in a kernel of its own.
__device__ inline void store_round(T* y, const Shared& shared, int round, const Tile& tile, const Shape& shape) {
  const int parts = shape.is_gated || shape.halves == 1 ? 8 : 16, width = shape.width();
  const int column = threadIdx.x % parts * 8, output = tile.first_output + column / HALF_ROWS * shape.rows + column % HALF_ROWS;
  if (column % HALF_ROWS >= shape.rows || output >= width) return;
  const int count = min(ROUND_TOKENS, tile.tokens.count - round * ROUND_TOKENS);
  for (int token = threadIdx.x / parts; token < count; token += shape.halves * HALF_THREADS / parts) {
    const auto* row = reinterpret_cast<const Pack<T, 8>*>(&shared.results[round % 2][token][column]);
    Pack<T, 8> values = *row;
    if (shape.is_gated) {
      const Pack<T, 8> gated = row[HALF_ROWS / 8];
      const auto product = [&](int i) { return silu(values.at[i]) * gated.at[i]; };
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        if (sizeof(T) == 2) reinterpret_cast<unsigned&>(values.at[i]) = narrow_pair(product(i), product(i + 1));
        else values.at[i] = product(i), values.at[i + 1] = product(i + 1);
      }
    }
    T* to = y + size_t(shared.token_rows[round * ROUND_TOKENS + token]) * width + output;
    if (width % 8 == 0) {
      *reinterpret_cast<Pack<T, 8>*>(to) = values;
    } else {
#pragma unroll
      for (int i = 0; i < 8; i++) {
        if (output + i < width) to[i] = values.at[i];
      }
    }
  }
}

__device__ inline void multiply_tiles(Ring ring, Shared& shared, const Shape& shape, const unsigned* table, const float* row_scales,
                                      const T* bias, const float* token_scales, T* y) {
  const Warp warp;
  const int lane = threadIdx.x % WARP;
  for_each_tile(shape, table, [&](const Tile& tile) {
    // These are read now, so that they have arrived when the sums are done.
    const unsigned token_row = tile.tokens.row(threadIdx.x);
    const float token_scale = IS_FP8 ? token_scales[token_row / shape.fan] : 1;
    float scales[WARP_STRIPS][2], biases[WARP_STRIPS][2];
#pragma unroll
    for (int i = 0; i < 2 * WARP_STRIPS; i++) {
      const int output = tile.first_row(shape, warp.half) + warp.first_strip * STRIP + i * 8 + lane / 4;
      const int row = tile.tokens.matrix * shape.outputs + min(output, shape.outputs - 1);
      scales[i / 2][i % 2] = Form(FORM) == Form::Fp8 ? row_scales[row] : 1;
      biases[i / 2][i % 2] = shape.is_biased ? float(bias[row]) : 0;
    }

    Sums sums = {};
    multiply_tile(sums, ring, shape, warp);

    sync_halves(shape);
    if (threadIdx.x < TOKENS) shared.token_rows[threadIdx.x] = token_row, shared.token_scales[threadIdx.x] = token_scale;
    if (IS_FP8) sync_halves(shape);
#pragma unroll
    for (int round = 0; round < TOKENS / ROUND_TOKENS; round++) {
      if (round * ROUND_TOKENS >= tile.tokens.count) break;
#pragma unroll
      for (int i = 0; i < WARP_STRIPS * ROUND_TOKENS / 8; i++) {
        const int strip = i % WARP_STRIPS, token = round * ROUND_TOKENS + i / WARP_STRIPS * 8;
        if (WARP_STRIPS > 1 && token / (OCTADS * 8) * OCTADS * 8 != warp.first_token) continue;
        const auto result = [&](int at) {
          const float sum = sums[strip][token / 8 % OCTADS][at], bias = biases[strip][at / 2];
          return IS_FP8 ? fmaf(sum * scales[strip][at / 2], shared.token_scales[token + lane % 4 * 2 + at % 2], bias) : sum + bias;
        };
        transpose(&shared.results[round % 2][token % ROUND_TOKENS], warp.half * HALF_ROWS + (warp.first_strip + strip) * STRIP,
                  {result(0), result(1), result(2), result(3)});
      }
      sync_halves(shape);
      store_round(y, shared, round, tile, shape);
    }
  });
}

// For FP8 with a scale for each row, `units` holds those scales.
template <class... Sizes>
__device__ void run(const TensorMaps& maps, const void* plain, const void* x, const void* units, const T* bias,
                    const void* token_scales, const unsigned* table, const void* next, T* y, Sizes... sizes) {
  extern __shared__ __align__(1024) char memory[];
  const Shape shape{sizes...};
  Shared& shared = *reinterpret_cast<Shared*>(memory + shape.stages * shape.stage_bytes());
  if (threadIdx.x < shape.stages) {
    shared.filled[threadIdx.x].init((BULK ? 1 : LOADERS) + (BULK_TOKENS ? 1 : LOADERS));
    shared.emptied[threadIdx.x].init(shape.halves * HALF_THREADS / WARP);
  }
  publish_panels();
  __syncthreads();

  Ring ring{memory, shared.filled, shared.emptied, shape.stage_bytes(), shape.stages};
  const int role = __shfl_sync(ALL_LANES, threadIdx.x, 0);
  // The widest tiles of packed weights need some of the loaders' registers.
  constexpr bool TRADES_REGISTERS = WGMMA && IS_PACKED && TOKENS > 192 && THREADS == 3 * HALF_THREADS;
  if (role >= 2 * HALF_THREADS) {
    if constexpr (TRADES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
    // No recent kernel writes the weights, so the first stages fill while the kernel ahead still runs.
    const bool takes_weights = role >= THREADS - LOADERS;
    if (GROUPED && shape.awaits_table || !takes_weights) await_inputs();
    if (!takes_weights) return load_tokens(ring, shape, table, maps.of_input[1], static_cast<const char*>(x));
    const unsigned began = clock();
    const int loaded = load_weights(ring, shape, table, maps.of_input[0], static_cast<const char*>(plain), static_cast<const Unit*>(units));
    if constexpr (PREFETCHES) {
      if (threadIdx.x % LOADERS == 0) prefetch_next(ring, shape, static_cast<const char*>(next), began, loaded);
    }
  } else if (role < shape.halves * HALF_THREADS) {
    if constexpr (TRADES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
    await_inputs();
    multiply_tiles(ring, shared, shape, table, static_cast<const float*>(units), bias, static_cast<const float*>(token_scales), y);
  }
}
