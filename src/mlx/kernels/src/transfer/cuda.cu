// Copies runs of bytes within the card's memory. Each thread block has a row of the table: a source
// and a target, low word first, and a size.

template <class Word>
__device__ void copy_as(size_t from, size_t to, unsigned bytes) {
  const Word* source = reinterpret_cast<const Word*>(from);
  Word* target = reinterpret_cast<Word*>(to);
  for (unsigned i = threadIdx.x; i < bytes / sizeof(Word); i += THREADS) target[i] = source[i];
}

__device__ void run(const unsigned* table, unsigned* fence) {
  const unsigned* row = table + size_t(blockIdx.x) * WORDS_A_COPY;
  const size_t from = size_t(row[1]) << 32 | row[0], to = size_t(row[3]) << 32 | row[2];
  const unsigned bytes = row[4], low_bits = row[0] | row[2] | bytes;
  if (low_bits % sizeof(uint4) == 0) {
    copy_as<uint4>(from, to, bytes);
  } else {
    copy_as<unsigned char>(from, to, bytes);
  }
}
