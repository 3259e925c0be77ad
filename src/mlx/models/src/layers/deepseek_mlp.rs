//! The MLPs of DeepSeek's models and of those that follow them: a few dense layers, and then routed
//! experts beside shared ones.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use slabserve_kernels::{Routing, Scoring};

use super::{Mlp, MoeConfig, SparseMoe};
use crate::config::{ModelConfig, Size, derived_size};
use crate::decoder::Layer;
use crate::weights::Weights;

pub struct DeepseekMlp {
    fields: Fields,
    routing: DeepseekRouting,
}

#[derive(Deserialize)]
struct Fields {
    hidden_size: Size,
    num_hidden_layers: Size,
    intermediate_size: Size,
    moe_intermediate_size: Size,
    first_k_dense_replace: usize,
    moe_layer_freq: Option<Size>,
    mlp_layer_types: Option<Vec<MlpKind>>,
    n_shared_experts: Option<Size<0>>,
    mlp_bias: Option<bool>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum MlpKind {
    Dense,
    Sparse,
}

/// The fields that say how experts are chosen.
#[derive(Deserialize)]
pub struct DeepseekRouting {
    pub n_routed_experts: Size,
    num_experts_per_tok: usize,
    n_group: Option<Size>,
    topk_group: Option<Size>,
    norm_topk_prob: Option<bool>,
    routed_scaling_factor: f32,
    scoring_func: Option<String>,
    topk_method: Option<String>,
}

impl DeepseekMlp {
    /// `scoring_func` is the one that the family has.
    pub fn read(config: &ModelConfig, scoring_func: &str) -> Result<Self> {
        let fields: Fields = config.parse()?;
        let routing: DeepseekRouting = config.or("scoring_func", scoring_func).parse()?;
        let stated = routing.scoring_func.as_deref().unwrap_or_default();
        ensure!(stated == scoring_func, "scoring_func {stated:?} is not supported");
        ensure!(fields.mlp_bias != Some(true), "mlp_bias is not supported beside experts");
        let Size(layers) = fields.num_hidden_layers;
        let listed = fields.mlp_layer_types.as_ref().map_or(layers, Vec::len);
        ensure!(listed == layers, "config.json lists {listed} mlp_layer_types for {layers} layers");
        Ok(Self { fields, routing })
    }

    /// Loads the MLP of the layer with this index.
    pub fn load(&self, weights: &Weights, layer: usize) -> Result<Box<dyn Layer>> {
        let fields = &self.fields;
        let (Size(hidden), Size(width)) = (fields.hidden_size, fields.moe_intermediate_size);
        if !fields.is_sparse(layer) {
            return Mlp::swiglu(weights, [hidden, fields.intermediate_size.0]);
        }
        let shared = fields.n_shared_experts.filter(|count| count.0 > 0).map(|Size(count)| {
            let width = derived_size(count * width, "n_shared_experts * moe_intermediate_size")?;
            Mlp::swiglu(&weights.at("shared_experts"), [hidden, width])
        });
        let (Size(experts), routing) = (self.routing.n_routed_experts, self.routing.load(weights)?);
        let routed = MoeConfig { hidden, experts, width, routing }.load(weights)?;
        Ok(Box::new(SparseMoe { shared_expert: shared.transpose()?, ..routed }))
    }
}

impl Fields {
    fn is_sparse(&self, layer: usize) -> bool {
        let Some(kinds) = &self.mlp_layer_types else {
            let period = self.moe_layer_freq.map_or(1, |size| size.0);
            return layer >= self.first_k_dense_replace && layer.is_multiple_of(period);
        };
        kinds[layer] == MlpKind::Sparse
    }
}

impl DeepseekRouting {
    /// Scores are sigmoids unless the config says otherwise. `weights` are those around `gate`.
    pub fn load(&self, weights: &Weights) -> Result<Routing> {
        let Size(experts) = self.n_routed_experts;
        let grouped = [self.n_group, self.topk_group].map(|size| size.map_or(1, |it| it.0));
        let method = self.topk_method.as_deref().unwrap_or("greedy");
        let (scoring, [groups, chosen_groups]) = match (self.scoring_func.as_deref(), method) {
            (None | Some("sigmoid"), _) => {
                let correction = weights.values("gate.e_score_correction_bias", &[experts])?;
                (Scoring::Sigmoid { correction }, grouped)
            }
            (Some("softmax"), "greedy") => (Scoring::Softmax, [1, 1]),
            (Some("softmax"), "group_limited_greedy") => (Scoring::Softmax, grouped),
            (Some(scoring), _) => {
                bail!("scoring_func {scoring:?} with topk_method {method:?} is not supported")
            }
        };
        let plain =
            Routing::new(scoring, self.num_experts_per_tok, self.norm_topk_prob == Some(true));
        let scales = Some(vec![self.routed_scaling_factor; experts]);
        Ok(Routing { groups, chosen_groups, scales, ..plain })
    }
}
