// What all Metal kernels share. MLX puts its own utils.h before this.
//
// A kernel's work comes in units of one SIMD group: x is the lane, and y and z name the unit.
// Kernels only index their arrays. MLX passes a small array in another address space, so a pointer
// to it would have another type.

#define LANES 32

// Whether `index` lies within `SIZE` elements that are spread over the lanes. The compiler drops the
// test where every lane is full.
template <int SIZE>
inline bool is_inside(int index) {
  return SIZE % LANES == 0 || index < SIZE;
}

inline float sigmoid_of(float x) {
  return 1.0f / (1.0f + metal::precise::exp(-x));
}
