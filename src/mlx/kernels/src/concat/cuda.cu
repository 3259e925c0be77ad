// A row of blocks for each row. A thread copies up to PACK elements.

template <class Element>
__device__ void run(const Element* left, const Element* right, Element* both, int left_width, int right_width) {
  const int first = (blockIdx.y * THREADS + threadIdx.x) * PACK, width = left_width + right_width;
  const size_t row = blockIdx.x;
  const auto source = [&](int column) { return column < left_width ? left + row * left_width + column : right + row * right_width + (column - left_width); };
  if (first >= width) return;
  Element* to = both + row * width + first;
  if (left_width % PACK == 0 && right_width % PACK == 0) {
    *reinterpret_cast<Pack<Element, PACK>*>(to) = *reinterpret_cast<const Pack<Element, PACK>*>(source(first));
  } else {
    for (int i = 0; i < min(PACK, width - first); i++) to[i] = *source(first + i);
  }
}
