// Packs rows of codes, with an f32 scale and bias for each group, into units. A block makes a strip,
// and each of its warps some of the units. Weights outside the matrix repeat those at its edge.

__device__ void run(const unsigned char* rows, const float* scales, const float* biases, unsigned* units, int outputs, int inputs) {
  const int lane = threadIdx.x % WARP, strips = (outputs + STRIP - 1) / STRIP, chunks = (inputs + CHUNK - 1) / CHUNK;
  const int groups = (inputs + GROUP - 1) / GROUP;
  const auto row_of = [&](int row) { return size_t(blockIdx.x / strips) * outputs + min(int(blockIdx.x) % strips * STRIP + row, outputs - 1); };

  for (int chunk = threadIdx.x / WARP; chunk < chunks; chunk += THREADS / WARP) {
    Unit& unit = reinterpret_cast<Unit*>(units)[size_t(blockIdx.x) * chunks + chunk];
    if constexpr (!IS_PACKED) {
      const float* own = scales + row_of(lane % STRIP) * groups + chunk;
      unit.ratio(lane % STRIP) = chunk + 1 < chunks ? own[0] / own[1] : own[0];
    } else {
      Codes codes = {};
#pragma unroll
      for (int i = 0; i < 2 * PAIRS; i++) {
        const int pair = i / 2, bit = min(chunk * CHUNK + input_of_pair(lane, pair) + i % 2, inputs - 1) * BITS;
        const unsigned char* bytes = rows + row_of(row_of_pair(lane, pair)) * (inputs * BITS / 8);
        const unsigned code = (bytes[bit / 8] | bytes[(bit + BITS - 1) / 8] << 8) >> bit % 8 & (1 << BITS) - 1;
        codes.low_word(pair) |= code % (1 << LOW_BITS) << (pair * LOW_BITS % 16 + i % 2 * 16);
        if (HIGH_BITS > 0) codes.high_word(pair) |= code >> LOW_BITS << (pair * HIGH_BITS % 16 + i % 2 * 16);
      }
#pragma unroll
      for (int i = 0; i < 2 * GROUPS; i++) {
        const size_t group = row_of(row_of_pair(lane, i)) * groups + min((chunk * CHUNK + i / 2 * GROUP) / GROUP, groups - 1);
        const float gain = Form(FORM) == Form::WidenedFp8 ? WIDENED_GAIN : float(LEVEL_STEP);
        codes.factors.of[i / 2][0].at[i % 2] = T(scales[group] * gain);
        if (HAS_OFFSETS) codes.factors.of[i / 2][KINDS - 1].at[i % 2] = T(fmaf(MIDDLE, scales[group], biases[group]));
      }
#pragma unroll
      for (int run = 0; run < LOW_BITS / RUN; run++) unit.low(lane, run) = codes.low[run];
      if (HIGH_BITS > 0) unit.high(lane) = codes.high;
      unit.factors(lane) = codes.factors;
    }
  }
}
