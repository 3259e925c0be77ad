//! Reads RoPE frequencies from a config, in the older or the newer form.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::json;

use crate::config::ModelConfig;

const DEFAULT_THETA: f64 = 10_000.0;

#[derive(Clone, Debug, PartialEq)]
pub struct Rotary {
    /// The radians per position, for each pair of a head's elements.
    pub frequencies: Vec<f32>,
    /// This factor multiplies queries and keys.
    pub gain: f32,
    /// The longest sequence for which the frequencies are right, if there is such a limit.
    pub max_context: Option<usize>,
}

/// Most published checkpoints have `rope_theta` and `rope_scaling`. transformers 5 writes
/// `rope_parameters`.
#[derive(Deserialize)]
struct RopeFields {
    rope_theta: Option<f64>,
    rope_scaling: Option<Parameters>,
    rope_parameters: Option<Parameters>,
    partial_rotary_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    /// A GGUF file has a divisor for each frequency, in place of Llama 3's scaling or Gemma 4's.
    rope_freqs: Option<Vec<f64>>,
}

#[derive(Default, Deserialize, PartialEq)]
struct Parameters {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    partial_rotary_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    attention_factor: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    truncate: Option<bool>,
    full_attention: Option<serde_json::Value>,
    sliding_attention: Option<serde_json::Value>,
}

impl Rotary {
    /// Returns one pair that never rotates, for a model without positions.
    pub fn none() -> Self {
        Self { frequencies: vec![0.0], gain: 1.0, max_context: None }
    }

    /// Rotates only the share of each head that the config gives, or else the `default` share.
    pub fn read_partial(
        config: &ModelConfig,
        head_dim: usize,
        default: f64,
        context: usize,
    ) -> Result<Self> {
        let fields: RopeFields = config.parse()?;
        let inner = fields.rope_parameters.and_then(|rope| rope.partial_rotary_factor);
        let share = inner.or(fields.partial_rotary_factor).unwrap_or(default);
        let rotated = (head_dim as f64 * share) as usize;
        ensure!(
            (2..=head_dim).contains(&rotated) && rotated.is_multiple_of(2),
            "partial_rotary_factor {share} does not fit heads of {head_dim}"
        );
        Self::read(config, rotated, context)
    }

    /// Reads the frequencies of the full layers, in a family whose sliding layers have their own.
    /// Scaling that names no type of layer is for these alone.
    pub fn read_full(config: &ModelConfig, head_dim: usize, context: usize) -> Result<Self> {
        let mut own = config.0.clone();
        let all = &config.0["rope_parameters"];
        if all.get("full_attention").or(all.get("sliding_attention")).is_some() {
            own["rope_parameters"] = all["full_attention"].clone();
        }
        if let Some(theta) = own["rope_parameters"].get("rope_theta").cloned() {
            own["rope_theta"] = theta;
        }
        Self::read(&ModelConfig(own), head_dim, context)
    }

    /// Reads the frequencies of the sliding layers. The older form has their base in `theta_key`.
    pub fn read_sliding(
        config: &ModelConfig,
        theta_key: &str,
        head_dim: usize,
        context: usize,
    ) -> Result<Self> {
        let own = json!({
            "rope_parameters": config.0["rope_parameters"]["sliding_attention"],
            "rope_theta": config.0[theta_key],
        });
        Self::read(&ModelConfig(own), head_dim, context)
    }

    pub fn read(config: &ModelConfig, head_dim: usize, context: usize) -> Result<Self> {
        ensure!(
            head_dim.is_multiple_of(2),
            "rotary positions need an even head_dim, not {head_dim}"
        );
        let fields: RopeFields = config.parse()?;
        let newer = fields.rope_parameters.unwrap_or_default();
        let newer_theta = newer.rope_theta;
        let rope = fields
            .rope_scaling
            .filter(|scaling| *scaling != Parameters::default())
            .unwrap_or(newer);
        ensure!(
            rope.full_attention.is_none() && rope.sliding_attention.is_none(),
            "this family has one set of rope_parameters, but config.json gives one for each layer type"
        );
        let theta = rope.rope_theta.or(fields.rope_theta).or(newer_theta).unwrap_or_else(|| {
            tracing::warn!(
                "config.json has no rope_theta; using {DEFAULT_THETA}, as transformers does"
            );
            DEFAULT_THETA
        });
        let trained =
            fields.original_max_position_embeddings.or(rope.original_max_position_embeddings);
        let trained = trained.unwrap_or(context as f64);

        let (pairs, divisors) = (head_dim / 2, fields.rope_freqs);
        let divisors = divisors.unwrap_or_else(|| vec![1.0; pairs]);
        ensure!(divisors.len() == pairs, "rope_freqs has {} entries, not {pairs}", divisors.len());
        let plain: Vec<_> = (0..pairs)
            .map(|i| theta.powf(-2.0 * i as f64 / head_dim as f64) / divisors[i])
            .collect();
        let factor = rope.factor.context("the rope scaling in config.json has no factor");
        let rope_type = rope.rope_type.as_deref().or(rope.older_type.as_deref());
        // Dynamic scaling begins only past max_position_embeddings. From there on the frequencies
        // change with every token, so cached keys would no longer match them.
        let max_context = (rope_type == Some("dynamic")).then_some(context);
        // Each type divides some share of each frequency by its factor.
        let (factor, shares, gain) = match rope_type {
            None | Some("default" | "dynamic" | "mrope") => (1.0, vec![0.0; plain.len()], 1.0),
            Some("linear") => (factor?, vec![1.0; plain.len()], 1.0),
            Some("proportional") => (factor.unwrap_or(1.0), vec![1.0; plain.len()], 1.0),
            Some("llama3") => (factor?, rope.llama3_shares(&plain, trained)?, 1.0),
            Some("yarn") => {
                let factor = factor.unwrap_or(context as f64 / trained);
                (factor, rope.yarn_shares(head_dim, theta, trained), rope.yarn_gain(factor))
            }
            Some(other) => bail!(
                "the rope type {other:?} is not one of default, linear, dynamic, llama3, \
                 proportional and yarn"
            ),
        };
        let scaled =
            plain.iter().zip(shares).map(|(plain, share)| plain * (1.0 - share + share / factor));
        let mut frequencies: Vec<_> = scaled.map(|frequency| frequency as f32).collect();
        let usable = frequencies.iter().all(|frequency| frequency.is_finite() && *frequency > 0.0);
        ensure!(usable, "config.json's rope_theta and scaling factor must be positive");
        // Unlike partial RoPE, this pairs elements across the whole head, and stops the slow pairs.
        if rope_type == Some("proportional") {
            let share = rope.partial_rotary_factor.unwrap_or(1.0);
            ensure!((0.0..=1.0).contains(&share), "partial_rotary_factor {share} is not in 0 to 1");
            frequencies[(share * head_dim as f64 / 2.0) as usize..].fill(0.0);
        }
        Ok(Self { frequencies, gain: gain as f32, max_context })
    }
}

impl Parameters {
    /// Frequencies that made few turns in the training context are scaled; those that made many are not.
    fn llama3_shares(&self, plain: &[f64], trained: f64) -> Result<Vec<f64>> {
        let (few, many) = (self.low_freq_factor.zip(self.high_freq_factor))
            .context("llama3 rope scaling needs low_freq_factor and high_freq_factor")?;
        Ok(plain.iter().map(|frequency| 1.0 - ramp(frequency * trained / TAU, few, many)).collect())
    }

    /// YaRN also scales only the slow frequencies, with a ramp over their index (arXiv 2309.00071).
    fn yarn_shares(&self, head_dim: usize, theta: f64, trained: f64) -> Vec<f64> {
        let index_at =
            |turns: f64| head_dim as f64 * (trained / (TAU * turns)).ln() / (2.0 * theta.ln());
        let (mut low, mut high) =
            (index_at(self.beta_fast.unwrap_or(32.0)), index_at(self.beta_slow.unwrap_or(1.0)));
        if self.truncate.unwrap_or(true) {
            (low, high) = (low.floor(), high.ceil());
        }
        (0..head_dim / 2)
            .map(|i| ramp(i as f64, low.max(0.0), high.min(head_dim as f64 - 1.0)))
            .collect()
    }

    fn yarn_gain(&self, factor: f64) -> f64 {
        let gain = |strength: f64| 1.0 + 0.1 * strength * factor.max(1.0).ln();
        self.attention_factor.unwrap_or(match self.mscale.zip(self.mscale_all_dim) {
            Some((own, all)) if own != 0.0 && all != 0.0 => gain(own) / gain(all),
            _ => gain(1.0),
        })
    }
}

/// Rises from zero at `low` to one at `high`.
fn ramp(x: f64, low: f64, high: f64) -> f64 {
    if x <= low { 0.0 } else { ((x - low) / (high - low)).clamp(0.0, 1.0) }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn read(config: Value) -> Result<Rotary> {
        Rotary::read(&ModelConfig(config), 4, 2048)
    }

    #[test]
    fn every_spelling_gives_the_same_frequencies() {
        for plain in [
            json!({"rope_theta": 100}),
            json!({"rope_theta": 100.0, "rope_scaling": null}),
            json!({"rope_theta": 100, "rope_scaling": {"type": "default"}}),
            json!({"rope_scaling": {}, "rope_parameters": {"rope_type": "default", "rope_theta": 100}}),
        ] {
            assert_eq!(read(plain).unwrap().frequencies, [1.0, 0.1]);
        }
        for halved in [
            json!({"rope_theta": 100, "rope_scaling": {"type": "linear", "factor": 2}}),
            json!({"rope_theta": 100, "rope_scaling": {"type": "linear", "rope_type": "linear", "factor": 2}}),
            json!({"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 100}}),
        ] {
            assert_eq!(read(halved).unwrap().frequencies, [0.5, 0.05]);
        }
    }

    #[test]
    fn what_cannot_be_honoured_is_an_error() {
        for (config, cause) in [
            (json!({"rope_scaling": {"rope_type": "longrope"}}), "longrope"),
            (json!({"rope_scaling": {"type": "linear"}}), "factor"),
            (json!({"rope_theta": -1}), "rope_theta"),
            (json!({"rope_theta": "big"}), "rope_theta"),
            (json!({"rope_parameters": {"full_attention": {"rope_theta": 5}}}), "layer type"),
        ] {
            let error = format!("{:#}", read(config).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }
}
