// How a matrix lies in memory. FORM indexes the enum below.
//
// Floats, and FP8 for FP8 tensor cores, are plain rows. Other codes are packed in the order in which
// a tensor core takes them. A strip is 16 rows, a chunk is the inputs that fill a panel's row, and a
// unit is one chunk of one strip: its codes, and then its factors. Block FP8 has plain rows, and
// units that hold only factors.

enum class Form { Floats, Fp8, BlockFp8, Affine, Table, WidenedFp8 };

constexpr bool IS_FP8 = Form(FORM) == Form::Fp8 || Form(FORM) == Form::BlockFp8;
constexpr bool IS_PACKED = Form(FORM) >= Form::Affine;
constexpr int STRIP = 16, CHUNK = IS_FP8 ? 128 : IS_PACKED ? 64 : 128 / sizeof(T);

// A lane has 16 pairs of codes. Their low bits lie in one plane of words, and any others in a second.
constexpr int PAIRS = 16, LOW_BITS = BITS >= 8 ? 8 : BITS >= 4 ? 4 : 2, HIGH_BITS = IS_PACKED ? BITS - LOW_BITS : 0;
constexpr int GROUPS = GROUP < CHUNK ? CHUNK / GROUP : 1, KINDS = HAS_OFFSETS ? 2 : 1;

// The scales and offsets of a lane's two rows.
struct alignas(2 * sizeof(T) * GROUPS * KINDS > 16 ? 16 : 2 * sizeof(T) * GROUPS * KINDS) Factors {
  Pack<T, 2> of[GROUPS][KINDS];
};

constexpr int RUN = LOW_BITS > 4 ? 4 : LOW_BITS;
using LowWords = Pack<unsigned, RUN>;
using HighWords = Pack<unsigned, HIGH_BITS ? HIGH_BITS : 1>;

struct Unit {
  unsigned char bytes[IS_PACKED ? BITS * 4 * WARP + 8 * sizeof(Factors) : STRIP * sizeof(float)];

  __device__ LowWords& low(int lane, int run) { return reinterpret_cast<LowWords*>(bytes)[run * WARP + lane]; }
  __device__ HighWords& high(int lane) { return reinterpret_cast<HighWords*>(bytes + LOW_BITS * 4 * WARP)[lane]; }
  __device__ Factors& factors(int lane) { return reinterpret_cast<Factors*>(bytes + BITS * 4 * WARP)[lane / 4]; }
  // Block FP8 keeps its sums in units of the current block's scale. This is the ratio of that scale
  // to the next block's, or the last scale itself.
  __device__ float& ratio(int row) { return reinterpret_cast<float*>(bytes)[row]; }
};

constexpr bool HAS_UNITS = IS_PACKED || Form(FORM) == Form::BlockFp8;
static_assert(!HAS_UNITS || sizeof(Unit) == UNIT_BYTES);

// Where in a unit the first code of a lane's pair belongs. The second is the next input's.
__device__ inline int row_of_pair(int lane, int pair) { return lane / 4 + pair % 2 * 8; }
__device__ inline int input_of_pair(int lane, int pair) { return pair / 2 * 8 + lane % 4 * 2; }

// One lane's share of a unit.
struct Codes {
  LowWords low[LOW_BITS / RUN];
  HighWords high;
  Factors factors;

  Codes() = default;
  __device__ Codes(Unit& unit, int lane) : factors(unit.factors(lane)) {
#pragma unroll
    for (int run = 0; run < LOW_BITS / RUN; run++) low[run] = unit.low(lane, run);
    if (HIGH_BITS > 0) high = unit.high(lane);
  }

  __device__ unsigned& low_word(int pair) { return low[pair * LOW_BITS / 16 / RUN].at[pair * LOW_BITS / 16 % RUN]; }
  __device__ unsigned& high_word(int pair) { return high.at[pair * HIGH_BITS / 16]; }

  // The pair's codes are in the low bits of each half, under bits that mean nothing.
  __device__ unsigned pair_of(int pair) {
    const unsigned lows = low_word(pair) >> pair * LOW_BITS % 16;
    if (HIGH_BITS == 0) return lows;
    constexpr unsigned MASK = ((1 << LOW_BITS) - 1) * 0x10001;
    const int shift = pair * HIGH_BITS % 16 - LOW_BITS;
    return lows & MASK | (shift < 0 ? high_word(pair) << -shift : high_word(pair) >> shift) & ~MASK;
  }
};

// Affine codes count from the middle of their range, so that rounding an offset costs little.
constexpr int MIDDLE = 1 << (BITS - 1);
// A widened FP8 code is too small by this, which its scale makes up for.
constexpr float WIDENED_GAIN = sizeof(T) == 2 && !IS_BF16 ? 0x1p8f : FP8_GAIN;

// One of a stack's matrices, for kernels that read a weight at a time.
struct Matrix {
  const void* plain;
  const void* units;
  int index, outputs, inputs;

  __device__ float at(int output, int input) const {
    const size_t row = size_t(index) * outputs + output;
    const int chunks = (inputs + CHUNK - 1) / CHUNK;
    Unit* strip = static_cast<Unit*>(const_cast<void*>(units)) + (size_t(index) * ((outputs + STRIP - 1) / STRIP) + output / STRIP) * chunks;
    if (Form(FORM) == Form::Floats) return static_cast<const T*>(plain)[row * inputs + input];
    if (IS_FP8) {
      float scale = Form(FORM) == Form::Fp8 ? static_cast<const float*>(units)[row] : 1;
      for (int chunk = chunks - 1; HAS_UNITS && chunk >= input / CHUNK; chunk--) scale *= strip[chunk].ratio(output % STRIP);
      return widen_fp8(static_cast<const unsigned char*>(plain)[row * inputs + input]) * scale;
    }
    const int lower = output % STRIP / 8, column = input % CHUNK;
    Codes codes(strip[input / CHUNK], output % 8 * 4 + column % 8 / 2);
    const unsigned code = codes.pair_of(column / 8 * 2 + lower) >> input % 2 * 16 & (1 << BITS) - 1;
    const auto factors = codes.factors.of[column * GROUPS / CHUNK];
    const float level = Form(FORM) == Form::Affine ? int(code) - MIDDLE
                        : Form(FORM) == Form::Table ? int((code < 8 ? LOW_LEVELS : HIGH_LEVELS) >> code % 8 * 8 & 255) - 128
                                                    : widen_fp8(code) / WIDENED_GAIN;
    return fmaf(level, factors[0].at[lower], HAS_OFFSETS ? float(factors[KINDS - 1].at[lower]) : 0);
  }
};
