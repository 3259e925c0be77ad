// The rows of the result that one tile makes, all with one matrix of a stack.
//
// If GROUPED, the rows take HEADS matrices in turn, or `table` says. A sorted table is as
// experts/group.cu writes it. Any other has each row's matrix, and each row is a tile.
struct Tokens {
  int matrix, first, count;
  const unsigned* order = nullptr;

  __device__ Tokens(const unsigned* table, bool is_sorted, int tile, int tiles, int tokens) {
    if constexpr (HEADS > 0) {
      matrix = tile % HEADS, first = tile / HEADS * TOKENS, count = min(TOKENS, tokens / HEADS - first);
    } else if (!GROUPED) {
      matrix = 0, first = tile * TOKENS, count = min(TOKENS, tokens - first);
    } else if (is_sorted) {
      const uint4 entry = reinterpret_cast<const uint4*>(table)[tile];
      matrix = entry.x, first = entry.y, count = entry.z, order = table + 4 * tiles;
    } else {
      matrix = table[tile], first = tile, count = 1;
    }
  }

  // Indices past the end repeat the last row.
  __device__ unsigned row(int index) const {
    const int place = first + min(index, count - 1);
    return HEADS > 0 ? place * HEADS + matrix : order ? order[place] : place;
  }
};
