// How gemm.cu divides its work and its shared memory, and the warps that load.
//
// A block has one or two halves. Each is a warpgroup that multiplies up to 64 rows of weights by the
// same TOKENS tokens. Both operands pass through a ring of stages, each of a few chunks. With BULK,
// Hopper's copy engine fills the stages.

constexpr int HALF_THREADS = 4 * WARP, HALF_ROWS = 64, LOADERS = (THREADS - 2 * HALF_THREADS) / 2;
constexpr bool BULK_TOKENS = BULK && !GROUPED;

// Mirrors the sizes that gemm.rs passes.
struct Shape {
  int outputs, inputs, tokens, fan, is_biased, is_sorted, is_gated;
  int token_tiles, halves, rows, chunks, stages, next_bytes, awaits_table;

  __device__ int all_chunks() const { return (inputs + CHUNK - 1) / CHUNK; }
  __device__ int row_bytes() const { return IS_FP8 ? inputs : inputs * sizeof(T); }
  // A gated block has gates in one half, and what they gate in the other.
  __device__ int width() const { return is_gated ? outputs / 2 : outputs; }
  __device__ int block_width() const { return is_gated ? rows : halves * rows; }

  // A stage holds the tokens, then each half's plain rows, then each strip's units.
  __device__ int token_bytes() const { return chunks * TOKENS * PANEL_BYTES; }
  __device__ int half_bytes() const { return IS_PACKED ? 0 : chunks * rows * PANEL_BYTES; }
  __device__ int strip_bytes() const { return HAS_UNITS ? chunks * sizeof(Unit) : 0; }
  __device__ int weight_bytes() const { return halves * (half_bytes() + rows / STRIP * strip_bytes()); }
  __device__ int units_at() const { return token_bytes() + halves * half_bytes(); }
  __device__ int stage_bytes() const { return (token_bytes() + weight_bytes() + 1023) / 1024 * 1024; }
};

struct Tile {
  Tokens tokens;
  int first_output;

  __device__ int first_row(const Shape& shape, int half) const { return first_output + half * (shape.is_gated ? shape.width() : shape.rows); }
};

// Blocks that run at the same time take the same weights, so that memory is read once.
template <class Visit>
__device__ void for_each_tile(const Shape& shape, const unsigned* table, Visit visit) {
  const int span = shape.block_width(), spans = (shape.width() + span - 1) / span;
  for (int index = blockIdx.x; index < spans * shape.token_tiles; index += gridDim.x) {
    const Tokens tokens(table, shape.is_sorted, GROUPED ? index / spans : index % shape.token_tiles, shape.token_tiles, shape.tokens);
    if (tokens.count == 0) return;
    visit(Tile{tokens, (GROUPED ? index % spans : index / shape.token_tiles) * span});
  }
}

// One warp's place in the ring.
struct Ring {
  char* memory;
  Barrier *filled, *emptied;
  int stage_bytes, stages, stage = 0, parity = 0;

  __device__ char* start() const { return memory + stage * stage_bytes; }
  __device__ void advance() {
    if (++stage == stages) stage = 0, parity ^= 1;
  }

  // Whether the stage that was filled last has been multiplied.
  __device__ bool is_drained() const { return stage > 0 ? emptied[stage - 1].has_passed(parity) : emptied[stages - 1].has_passed(parity ^ 1); }

  // Calls load(stage, first chunk, barrier) for each stage of a tile, once that stage is free.
  template <class Load>
  __device__ void fill(const Shape& shape, Load load) {
    for (int chunk = 0; chunk < shape.all_chunks(); chunk += shape.chunks, advance()) {
      emptied[stage].wait(parity ^ 1);
      load(start(), chunk, filled[stage]);
    }
  }
};

// A thread's share of copying panels without BULK: one part of every STRIDE-th row.
constexpr int STRIDE = LOADERS / PANEL_PARTS;

template <int ROWS>
struct RowCopier {
  // In parts, from the matrix's start.
  unsigned starts[ROWS / STRIDE];
  int rows_left;

  template <class Source>
  __device__ RowCopier(int rows, const Shape& shape, Source source_of) : rows_left(rows - int(threadIdx.x) % LOADERS / PANEL_PARTS) {
#pragma unroll
    for (int i = 0; i < ROWS / STRIDE; i++) starts[i] = source_of(i * STRIDE + threadIdx.x % LOADERS / PANEL_PARTS) * (shape.row_bytes() / PART_BYTES);
  }

  // Parts past a row's end become zeros.
  __device__ void copy(char* panels, int panel_rows, const char* matrix, int first_chunk, const Shape& shape) const {
    char* to = panels + place_in_panel(threadIdx.x % LOADERS / PANEL_PARTS, threadIdx.x % PANEL_PARTS);
#pragma unroll 1
    for (int chunk = 0; chunk < shape.chunks; chunk++, to += panel_rows * PANEL_BYTES) {
      const int at = (first_chunk + chunk) * PANEL_BYTES + threadIdx.x % PANEL_PARTS * PART_BYTES;
      const bool exists = at < shape.row_bytes();
      const uint4* from = reinterpret_cast<const uint4*>(matrix + (exists ? at : 0));
#pragma unroll
      for (int i = 0; i < ROWS / STRIDE; i++) {
        if (i * STRIDE < rows_left) copy_async(to + i * STRIDE * PANEL_BYTES, from + starts[i], exists);
      }
    }
  }
};

// Units past a strip's end are the next strip's, or padding. They meet tokens that are zero.
// Returns the bytes of its bulk copies.
__device__ inline int load_weights(Ring& ring, const Shape& shape, const unsigned* table, const TensorMap& map, const char* plain, const Unit* units) {
  const int loader = threadIdx.x % LOADERS, strips = shape.rows / STRIP, all_strips = (shape.outputs + STRIP - 1) / STRIP;
  // Weights that are read once should not displace what the small kernels between matmuls read.
  const Eviction eviction = shape.token_tiles == 1 || GROUPED && TOKENS <= 32 ? Eviction::First : Eviction::Normal;
  int loaded = 0;
  if (BULK && loader >= WARP) return 0;
  for_each_tile(shape, table, [&](const Tile& tile) {
    const int strip = BULK ? loader : loader / PANEL_PARTS, first_of_matrix = tile.tokens.matrix * shape.outputs;
    const int own_strip = min(tile.first_row(shape, strip / strips) / STRIP + strip % strips, all_strips - 1);
    const Unit* own = units + (size_t(tile.tokens.matrix) * all_strips + own_strip) * shape.all_chunks();
    const bool copies_units = HAS_UNITS && strip < shape.halves * strips;
    const int units_at = shape.units_at() + strip * shape.strip_bytes();
    if constexpr (BULK) {
      ring.fill(shape, [&](char* stage, int chunk, Barrier& filled) {
        if (loader == 0) filled.arrive_after(shape.weight_bytes());
        loaded += shape.weight_bytes();
        if (!IS_PACKED && loader < shape.halves) {
          copy_box(stage + shape.token_bytes() + loader * shape.half_bytes(), map, first_of_matrix + tile.first_row(shape, loader), chunk, filled, eviction);
        }
        if (copies_units) copy_bulk(stage + units_at, own + chunk, shape.strip_bytes(), filled, eviction);
        __syncwarp();
      });
    } else {
      const auto copier = [&](int half) {
        const auto source_of = [&](int row) { return min(tile.first_row(shape, half) + row, shape.outputs - 1); };
        return RowCopier<HALF_ROWS>(half < shape.halves ? shape.rows : 0, shape, source_of);
      };
      const RowCopier<HALF_ROWS> copiers[] = {copier(0), copier(1)};
      const char* matrix = plain + size_t(first_of_matrix) * shape.row_bytes();
      ring.fill(shape, [&](char* stage, int chunk, Barrier& filled) {
#pragma unroll
        for (int half = 0; !IS_PACKED && half < 2; half++) {
          copiers[half].copy(stage + shape.token_bytes() + half * shape.half_bytes(), shape.rows, matrix, chunk, shape);
        }
#pragma unroll 4
        for (int at = loader % PANEL_PARTS * PART_BYTES; copies_units && at < shape.strip_bytes(); at += PANEL_BYTES) {
          copy_async(stage + units_at + at, own[chunk].bytes + at, true);
        }
        filled.arrive_after_copies();
      });
    }
  });
  await_copies();
  return loaded;
}

// A token's sums depend on no other's, so rows past the tile's end may hold anything.
__device__ inline void load_tokens(Ring ring, const Shape& shape, const unsigned* table, const TensorMap& map, const char* x) {
  if (BULK_TOKENS && threadIdx.x % LOADERS > 0) return;
  for_each_tile(shape, table, [&](const Tile& tile) {
    if constexpr (BULK_TOKENS) {
      ring.fill(shape, [&](char* stage, int chunk, Barrier& filled) {
        filled.arrive_after(shape.token_bytes());
        copy_box(stage, map, tile.tokens.first, chunk, filled, Eviction::Normal);
      });
    } else {
      const RowCopier<TOKENS> copier(tile.tokens.count, shape, [&](int token) { return tile.tokens.row(token) / shape.fan; });
      ring.fill(shape, [&](char* stage, int chunk, Barrier& filled) {
        copier.copy(stage, TOKENS, x, chunk, shape);
        filled.arrive_after_copies();
      });
    }
  });
  await_copies();
}
