//! The reference sampler: a sorted list of logits in f64, from which each filter removes tokens.

use slabserve_core::{SampledToken, SamplerParams, SamplingInput};

/// How far rounding may move a share of the total probability, or a logprob.
const SLACK: f64 = 1e-4;

pub fn is_right(raw: &[f32], input: &SamplingInput, sampled: Option<&SampledToken>) -> bool {
    let raw: Vec<f64> = raw.iter().map(|&logit| f64::from(logit) + 0.0).collect();
    let highest = raw.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let log_total = raw.iter().map(|logit| (logit - highest).exp()).sum::<f64>().ln();
    let Some(sampled) = sampled else { return log_total.is_nan() };
    if log_total.is_nan() || sampled.token as usize >= raw.len() {
        return false;
    }
    let mut order: Vec<u32> = (0..raw.len() as u32).collect();
    order.sort_by(|&a, &b| raw[b as usize].total_cmp(&raw[a as usize]));
    order.truncate(input.params.top_logprobs as usize);
    let is_logprob = |&(id, logprob): &(u32, f32)| {
        let want = raw[id as usize] - highest - log_total;
        f64::from(logprob) == want || (f64::from(logprob) - want).abs() < SLACK
    };
    sampled.top_logprobs.iter().map(|&(id, _)| id).eq(order)
        && sampled.top_logprobs.iter().chain([&(sampled.token, sampled.logprob)]).all(is_logprob)
        && if (input.params.forced_token as usize) < raw.len() {
            sampled.token == input.params.forced_token
        } else {
            could_sample(&adjusted(raw, input), &input.params, sampled)
        }
}

fn adjusted(mut logits: Vec<f64>, input: &SamplingInput) -> Vec<f64> {
    for adjustment in &input.adjustments {
        // Compute in f32, so that the same logits tie as in the kernels.
        let biased = logits[adjustment.token as usize] as f32 + adjustment.bias;
        let weakened =
            if biased <= 0.0 { biased * adjustment.repeat } else { biased / adjustment.repeat };
        logits[adjustment.token as usize] = (weakened - adjustment.penalty).into();
    }
    for (id, logit) in logits.iter_mut().enumerate() {
        let allows =
            |words: &Vec<u32>| words.get(id / 32).is_some_and(|it| it >> (id % 32) & 1 == 1);
        if !input.allowed.as_ref().is_none_or(allows) {
            *logit = f64::NEG_INFINITY;
        }
    }
    logits
}

/// Whether the sample is possible once every filter's cutoff is allowed to move by the slack.
fn could_sample(logits: &[f64], params: &SamplerParams, sampled: &SampledToken) -> bool {
    let mut sorted: Vec<f64> = logits.iter().copied().filter(|logit| logit.is_finite()).collect();
    sorted.sort_by(|a, b| b.total_cmp(a));
    let Some(surprise) = sampled.surprise else { return sorted.is_empty() };
    if sorted.is_empty() {
        return false;
    }
    let kept =
        [-SLACK, 0.0, SLACK].map(|slack| filter(sorted.clone(), params, logits.len(), slack));
    let spans = |value: f64, slack: f64, ends: &dyn Fn(&[f64]) -> (f64, f64)| {
        let ends = kept.each_ref().map(|kept| ends(kept));
        ends.iter().any(|(least, _)| value >= least - slack)
            && ends.iter().any(|(_, most)| value <= most + slack)
    };
    let (token, temperature) = (sampled.token as usize, f64::from(params.temperature));
    let logit = logits[token];
    if temperature == 0.0 || params.top_k == 1 || params.top_p == 0.0 {
        return spans(logit, 0.0, &|kept| (kept[0], kept[0])) && !logits[..token].contains(&logit);
    }
    let share_of = |kept: &[f64], logits: &[f64]| {
        let weight = |logit: &f64| ((logit - kept[0]) / temperature).exp();
        let inside = logits.iter().filter(|&&it| it <= kept[0] && it >= kept[kept.len() - 1]);
        inside.map(weight).sum::<f64>() / kept.iter().map(weight).sum::<f64>()
    };
    let bits = |kept: &[f64]| {
        let nearest = logit.clamp(kept[kept.len() - 1], kept[0]);
        -share_of(kept, &[nearest]).log2()
    };
    spans(logit, 0.0, &|kept| (kept[kept.len() - 1], kept[0]))
        && spans(params.uniform.into(), SLACK, &|kept| {
            (share_of(kept, &logits[..token]), share_of(kept, &logits[..=token]))
        })
        && spans(surprise.into(), 0.01, &|kept| (bits(kept), bits(kept)))
}

/// Applies the filters. The logits are sorted highest first, in and out.
fn filter(mut kept: Vec<f64>, params: &SamplerParams, vocabulary: usize, slack: f64) -> Vec<f64> {
    let at_least = |kept: &mut Vec<f64>, floor: f64| {
        let floor = floor.min(kept[0]);
        kept.retain(|&logit| logit >= floor);
    };
    let top_k = |kept: &mut Vec<f64>, k: usize| at_least(kept, kept[k.clamp(1, kept.len()) - 1]);
    if params.top_n_sigma > 0.0 {
        let count = kept.len() as f64;
        let mean = kept.iter().sum::<f64>() / count;
        let variance = kept.iter().map(|logit| (logit - mean).powi(2)).sum::<f64>() / count;
        let floor = kept[0] - f64::from(params.top_n_sigma) * variance.sqrt() * (1.0 + slack);
        at_least(&mut kept, floor);
    }
    top_k(&mut kept, params.top_k as usize);
    if params.typical_p < 1.0 && params.top_k > 1 {
        let p = probabilities(&kept, 1.0);
        let entropy: f64 = p.iter().filter(|&&p| p > 0.0).map(|p| -p * p.ln()).sum();
        let distances: Vec<f64> =
            p.iter().map(|p| (-p.ln() - entropy - slack / 10.0).abs()).collect();
        let furthest = crossing(&distances, &p, f64::from(params.typical_p) + slack);
        let mut distances = distances.into_iter();
        kept.retain(|_| distances.next() <= Some(furthest));
    }
    if params.top_p < 1.0 {
        let negated: Vec<f64> = kept.iter().map(|logit| -logit).collect();
        let floor =
            -crossing(&negated, &probabilities(&kept, 1.0), f64::from(params.top_p) + slack);
        at_least(&mut kept, floor);
    }
    let floor = kept[0] + f64::from(params.min_p).ln() * (1.0 + slack);
    at_least(&mut kept, floor);
    if params.xtc_threshold <= 0.5 && params.top_p > 0.0 {
        let threshold = f64::from(params.xtc_threshold) * (1.0 + slack);
        let likely = probabilities(&kept, 1.0).iter().filter(|&&p| p >= threshold).count();
        let ceiling = kept[likely.saturating_sub(1)];
        kept.retain(|&logit| logit <= ceiling);
    }
    let (temperature, mu) = (f64::from(params.temperature), f64::from(params.mirostat_mu) + slack);
    if params.mirostat == 1 && temperature > 0.0 {
        let pairs = kept.windows(2).take(99).zip(1..).map(|(pair, rank)| {
            ((f64::from(rank + 1) / f64::from(rank)).ln(), (pair[0] - pair[1]) / temperature)
        });
        let s =
            pairs.clone().map(|(t, b)| t * b).sum::<f64>() / pairs.map(|(t, _)| t * t).sum::<f64>();
        let k = ((s - 1.0) * mu.exp2() / (1.0 - (vocabulary as f64).powf(1.0 - s))).powf(1.0 / s);
        top_k(&mut kept, (k * (1.0 + slack)) as usize);
    } else if params.mirostat == 2 && temperature > 0.0 {
        let count = probabilities(&kept, temperature).iter().filter(|p| -p.log2() <= mu).count();
        top_k(&mut kept, count);
    }
    kept
}

fn probabilities(sorted: &[f64], temperature: f64) -> Vec<f64> {
    let weights = sorted.iter().map(|logit| ((logit - sorted[0]) / temperature).exp());
    let total: f64 = weights.clone().sum();
    weights.map(|weight| weight / total).collect()
}

/// The key at which the probabilities, by ascending key, add up to `share`.
fn crossing(keys: &[f64], probabilities: &[f64], mut share: f64) -> f64 {
    let mut pairs: Vec<_> = keys.iter().zip(probabilities).collect();
    pairs.sort_by(|a, b| a.0.total_cmp(b.0));
    let crossing = pairs.into_iter().find(|&(_, probability)| {
        share -= probability;
        share <= 0.0
    });
    crossing.map_or(f64::INFINITY, |(&key, _)| key)
}
