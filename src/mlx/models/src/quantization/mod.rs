//! Decides which matrices are quantised as they load. A matrix that is stored quantised needs no
//! decision, because its shape and the true width of its rows tell its scheme.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use slabserve_kernels::{Scheme, Tensor};

use crate::config::ModelConfig;
use crate::vision::is_in_tower;

/// MLX's converter uses groups of 64. A row that 64 does not divide may still take groups of 32.
const GROUPS: [usize; 2] = [64, 32];

/// Routers are tiny, and an error in one changes which experts run.
const ROUTERS: [&str; 5] = ["gate", "router", "router.layer", "router.proj", "shared_expert_gate"];

/// What plain weights can be quantised to as they load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantize {
    Q8,
    Q4,
    Fp8,
}

#[derive(Default)]
pub struct Quantization {
    /// The schemes for a projection, in order of preference.
    default: Vec<Scheme>,
    experts: Vec<Scheme>,
    /// Whether an embedding stays in floats, unless it is also the head.
    spares_embedding: bool,
    /// The modules to which the config gives another scheme, or none.
    exceptions: HashMap<String, Option<Scheme>>,
}

impl Quantization {
    pub fn to(target: Quantize) -> Result<Self> {
        let affine = |bits| {
            GROUPS.into_iter().map(|group| Scheme::affine(bits, group)).collect::<Result<_>>()
        };
        let default: Vec<_> = match target {
            Quantize::Q8 => affine(8)?,
            Quantize::Q4 => affine(4)?,
            Quantize::Fp8 => vec![Scheme::Fp8 { group: None }],
        };
        let spares_embedding = target == Quantize::Fp8;
        Ok(Self { experts: default.clone(), default, spares_embedding, ..Self::default() })
    }

    /// Returns the quantisation that the config declares, and its key. Refuses other tools'
    /// formats.
    pub fn declared(config: &ModelConfig) -> Result<Option<(&'static str, Self)>> {
        let ModelConfig(config) = config.of_text_model();
        let keys = ["quantization", "quantization_config"];
        let Some(key) = keys.into_iter().find(|key| !config[key].is_null()) else {
            return Ok(None);
        };
        let declared = Self::parse(&config[key]);
        Ok(Some((
            key,
            declared.with_context(|| format!("config.json's `{key}` is not supported"))?,
        )))
    }

    fn parse(fields: &Value) -> Result<Self> {
        if let Some(method) = fields.get("quant_method") {
            ensure!(
                method == "mxfp4",
                "quant_method is {method}; use a checkpoint converted for MLX"
            );
            return Ok(Self { experts: vec![Scheme::Mxfp4], ..Self::default() });
        }
        let default = vec![scheme(fields)?];
        let mut exceptions = HashMap::new();
        for (module, own) in fields.as_object().into_iter().flatten() {
            let own = match own {
                Value::Bool(false) => None,
                Value::Object(_) => Some(scheme(own).with_context(|| module.clone())?),
                _ => continue,
            };
            exceptions.insert(module.clone(), own);
        }
        Ok(Self { experts: default.clone(), default, exceptions, spares_embedding: false })
    }

    pub fn is_none(&self) -> bool {
        self.experts.is_empty()
    }

    pub fn of_projection(&self, module: &str, weight: Tensor) -> Tensor {
        let is_router = |name: &&str| module.strip_suffix(name).is_some_and(|it| it.ends_with('.'));
        match self.exceptions.get(module) {
            Some(own) => first_that_fits(own.as_slice(), weight),
            None if ROUTERS.iter().any(is_router) => weight,
            // A vision encoder runs once per image, so it gains no speed, and it loses more
            // accuracy than text layers.
            None if is_in_tower(module) => weight,
            None => first_that_fits(&self.default, weight),
        }
    }

    /// For an embedding that is not also the head.
    pub fn of_embedding(&self, module: &str, weight: Tensor) -> Tensor {
        if self.spares_embedding { weight } else { self.of_projection(module, weight) }
    }

    pub fn of_expert(&self, weight: Tensor) -> Tensor {
        first_that_fits(&self.experts, weight)
    }
}

fn first_that_fits(schemes: &[Scheme], weight: Tensor) -> Tensor {
    schemes.iter().copied().fold(weight, Tensor::quantized)
}

fn scheme(fields: &Value) -> Result<Scheme> {
    let number = |key: &str, default| match &fields[key] {
        Value::Null => Ok(default),
        given => given.as_u64().map(|it| it as usize).with_context(|| format!("{key} is {given}")),
    };
    match &fields["mode"] {
        mode if mode == "mxfp4" => Ok(Scheme::Mxfp4),
        mode if mode == "affine" || mode.is_null() => {
            Scheme::affine(number("bits", 4)?, number("group_size", 64)?)
        }
        mode => bail!("mode must be affine or mxfp4, not {mode}"),
    }
}

#[cfg(test)]
mod tests {
    use slabserve_kernels::{Float, Origin};

    use super::*;

    #[test]
    fn routers_and_every_part_of_a_tower_stay_as_they_are() {
        let is_quantized = |module| {
            let origin = Origin::Random { seed: 0, mean: 0.0, spread: 1.0 };
            let weight = Tensor { shape: vec![64, 64], float: Float::F32, origin };
            Quantization::to(Quantize::Q4).unwrap().of_projection(module, weight).scheme().is_some()
        };
        assert!(is_quantized("model.text_model.layers.0.mlp.gate_proj"));
        for module in [
            "model.layers.0.mlp.gate",
            "visual.merger.mlp.0",
            "model.vision_model.encoder.layers.0.mlp.fc1",
            "model.connector.modality_projection.proj",
        ] {
            assert!(!is_quantized(module), "{module}");
        }
    }
}
