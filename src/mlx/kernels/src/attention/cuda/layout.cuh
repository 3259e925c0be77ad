// The slab is [block][kv head][keys, values][token][HEAD_DIM], and may pass 2^31 elements.

constexpr int GROUP = HEADS / KV_HEADS;
constexpr int PAGE_ELEMENTS = BLOCK_TOKENS * HEAD_DIM;

// Where a block's keys for one head begin. Its values follow them.
__device__ inline size_t keys_at(unsigned block, int kv_head) {
  return (size_t(block) * KV_HEADS + kv_head) * 2 * PAGE_ELEMENTS;
}
