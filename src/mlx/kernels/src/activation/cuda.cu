// The grid has a row of blocks for each token. FORM and FUNCTION index the enums below.

constexpr int PACK = pack_size(WIDTH), PACKS = WIDTH / PACK;
using Packed = Pack<T, PACK>;

enum class Form { Plain, Gated, Clamped, Interleaved, Capped };
enum class ActivationFn { Silu, Gelu, GeluTanh, SquaredRelu };

__device__ inline float function(float x) {
  if (ActivationFn(FUNCTION) == ActivationFn::Gelu) return x * normcdff(x);
  if (ActivationFn(FUNCTION) == ActivationFn::GeluTanh) return x * sigmoid(1.595769f * (x + 0.044715f * x * x * x));
  if (ActivationFn(FUNCTION) == ActivationFn::SquaredRelu) return x < 0 ? 0 : x * x;
  return silu(x);
}

// Unlike fminf, a comparison keeps a NaN.
__device__ inline float at_most(float x) { return x > float(LIMIT) ? float(LIMIT) : x; }

__device__ inline float activate(float gate, float up) {
  if (Form(FORM) == Form::Plain) return function(gate);
  if (Form(FORM) == Form::Capped) return float(LIMIT) * tanhf(gate / float(LIMIT));
  if (Form(FORM) == Form::Gated) return function(gate) * up;
  gate = at_most(gate);
  return gate * sigmoid(float(STEEPNESS) * gate) * (1 - at_most(-at_most(up)));
}

__device__ void run(const T* x, T* y) {
  constexpr int PARTS = Form(FORM) == Form::Plain || Form(FORM) == Form::Capped ? 1 : 2;
  constexpr bool ALTERNATES = Form(FORM) == Form::Interleaved;
  const Packed* row = reinterpret_cast<const Packed*>(x) + size_t(blockIdx.x) * PARTS * PACKS;
  for (int pack = blockIdx.y * THREADS + threadIdx.x; pack < PACKS; pack += gridDim.y * THREADS) {
    const Packed both[] = {
        row[ALTERNATES ? 2 * pack : pack],
        row[ALTERNATES ? 2 * pack + 1 : (PARTS - 1) * PACKS + pack],
    };
    const auto input = [&](int i) { return float(both[i / PACK].at[i % PACK]); };
    Packed result;
#pragma unroll
    for (int i = 0; i < PACK; i++) {
      result.at[i] = T(ALTERNATES ? activate(input(2 * i), input(2 * i + 1)) : activate(input(i), input(PACK + i)));
    }
    reinterpret_cast<Packed*>(y)[size_t(blockIdx.x) * PACKS + pack] = result;
  }
}
