//! The filters, on a shrinking list of the logits that are still kept. Nothing is fully sorted.

use super::{mass, sum};
use crate::cpu::math;
use crate::sampler::{SamplerParams, ZIPF_TOKENS};

/// The lowest and the highest logit that are kept.
#[inline(always)]
pub fn band(logits: &[f32], highest: f32, params: &SamplerParams) -> (f32, f32) {
    let mut kept = Kept { logits: logits.to_vec(), top: highest };
    kept.at_least(f32::MIN);
    if params.top_n_sigma > 0.0 {
        kept.top_n_sigma(params.top_n_sigma);
    }
    kept.top_k(params.top_k as usize);
    if params.typical_p < 1.0 {
        kept.typical(params.typical_p);
    }
    if params.top_p < 1.0 {
        kept.top_p(params.top_p);
    }
    if params.min_p > 0.0 {
        kept.at_least(kept.top + params.min_p.ln());
    }
    if params.uses_xtc() {
        kept.xtc(params.xtc_threshold);
    }
    match params.mirostat {
        1 => kept.mirostat_1(params, logits.len()),
        2 => kept.mirostat_2(params),
        _ => {}
    }
    (kept.least_from(f32::MIN), kept.top)
}

/// The logits that are still kept. The list is never empty.
struct Kept {
    logits: Vec<f32>,
    top: f32,
}

impl Kept {
    #[inline(always)]
    fn top_n_sigma(&mut self, sigmas: f32) {
        let count = self.logits.len() as f64;
        let mean = (sum(&self.logits, |logit| logit) / count) as f32;
        let variance = sum(&self.logits, |logit| (logit - mean) * (logit - mean)) / count;
        self.at_least(self.top - sigmas * variance.sqrt() as f32);
    }

    #[inline(always)]
    fn top_k(&mut self, k: usize) {
        if k < self.logits.len() {
            let floor = *self.logits.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1;
            self.at_least(floor);
        }
    }

    #[inline(always)]
    fn typical(&mut self, share: f32) {
        let (top, total) = (self.top, self.mass(1.0));
        let weighted = sum(&self.logits, |logit| math::exp(logit - top) * (logit - top));
        let expected = (weighted / total) as f32;
        self.keep_reaching(f64::from(share) * total, |logit| -(logit - top - expected).abs());
        self.top = math::max(&self.logits);
    }

    #[inline(always)]
    fn top_p(&mut self, share: f32) {
        let (share, total) = (f64::from(share), self.mass(1.0));
        // All the tokens below this logit together have less probability than top-p drops.
        let negligible = ((1.0 - share) * total / self.logits.len() as f64).ln().min(0.0);
        self.at_least(self.top + negligible as f32);
        self.keep_reaching(share * total, |logit| logit);
    }

    #[inline(always)]
    fn xtc(&mut self, threshold: f32) {
        let top = self.least_from(self.top + (threshold * self.mass(1.0) as f32).ln());
        self.retain(|logit| logit <= top);
        self.top = top;
    }

    /// Keeps as many tokens as would give the wanted surprise if they followed Zipf's law.
    #[inline(always)]
    fn mirostat_1(&mut self, params: &SamplerParams, vocabulary: usize) {
        let likeliest = math::highest(&self.logits, ZIPF_TOKENS);
        let (mut slope, mut spread) = (0.0, 0.0);
        for (rank, pair) in (1_u8..).zip(likeliest.windows(2)) {
            let step = f32::from(rank).recip().ln_1p();
            slope += step * (self.logits[pair[0]] - self.logits[pair[1]]) / params.temperature;
            spread += step * step;
        }
        let (exponent, excess) = (slope / spread, slope / spread - 1.0);
        let base = excess * params.mirostat_mu.exp2() / (1.0 - (vocabulary as f32).powf(-excess));
        self.top_k(base.powf(exponent.recip()).max(1.0) as usize);
    }

    #[inline(always)]
    fn mirostat_2(&mut self, params: &SamplerParams) {
        let log_total = self.mass(params.temperature.recip()).ln() as f32;
        let depth = (log_total - params.mirostat_mu * std::f32::consts::LN_2) * params.temperature;
        self.at_least(self.top + depth.min(0.0));
    }

    /// Keeps the tokens with the highest keys, up to the one at which they weigh `target`.
    #[inline(always)]
    fn keep_reaching(&mut self, mut target: f64, key: impl Fn(f32) -> f32) {
        let mut undecided = &mut self.logits[..];
        while undecided.len() > 1 {
            let half = undecided.len() / 2;
            undecided.select_nth_unstable_by(half, |&a, &b| key(b).total_cmp(&key(a)));
            let (upper, lower) = undecided.split_at_mut(half);
            let weight = mass(upper, self.top, 1.0);
            (undecided, target) =
                if weight >= target { (upper, target) } else { (lower, target - weight) };
        }
        let least = key(undecided[0]);
        self.retain(|logit| key(logit) >= least);
    }

    #[inline(always)]
    fn mass(&self, sharpness: f32) -> f64 {
        mass(&self.logits, self.top, sharpness)
    }

    /// The lowest logit that reaches `floor`, or else the top.
    #[inline(always)]
    fn least_from(&self, floor: f32) -> f32 {
        let lower =
            |least: f32, &logit: &f32| if logit >= floor { least.min(logit) } else { least };
        self.logits.iter().fold(self.top, lower)
    }

    #[inline(always)]
    fn at_least(&mut self, floor: f32) {
        self.retain(|logit| logit >= floor);
    }

    /// A branchless filter. `Vec::retain` branches on each logit, which cannot be predicted.
    #[inline(always)]
    fn retain(&mut self, keeps: impl Fn(f32) -> bool) {
        let mut count = 0;
        for at in 0..self.logits.len() {
            let logit = self.logits[at];
            self.logits[count] = logit;
            count += usize::from(keeps(logit));
        }
        self.logits.truncate(count);
    }
}
