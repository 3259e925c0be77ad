//! Decides which matrices are quantised as they load. A matrix that is stored quantised needs no
//! decision, because its shape and the true width of its rows tell its scheme.

mod declared;

use std::collections::HashMap;

use anyhow::Result;
pub use declared::Declared;
use regex::Regex;
use slabserve_kernels::{Float, Format, Scheme, Tensor};

use crate::vision::is_in_tower;

/// MLX's converter uses groups of 64. A row that 64 does not divide may still take groups of 32.
const GROUPS: [usize; 2] = [64, 32];

/// Routers are tiny, and an error in one changes which experts run.
const ROUTERS: [&str; 5] = ["gate", "router", "router.layer", "router.proj", "shared_expert_gate"];

/// What `q4` gives to the head and the value projections. Of SmolLM2's weights they are a quarter,
/// and at 4 bits they make about half of its error.
const FINER_BITS: usize = 6;

/// From this hidden size on, a value projection has the format of the queries and keys. A GPU's
/// speed then gains more from one matmul for the three.
const FUSED_FROM: usize = 4096;

/// What plain weights can be quantised to as they load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantize {
    Q8,
    Q4,
    Fp8,
}

#[derive(Clone, Copy)]
pub enum Role {
    Projection,
    /// An embedding that is not also the head.
    Embedding,
    Head,
    /// An embedding that is also the head.
    Tied,
}

/// Each list has the formats for one kind of matrix, in order of preference.
#[derive(Default)]
pub struct Quantization {
    projections: Vec<Format>,
    /// For value projections, if they differ from the others.
    values: Vec<Format>,
    experts: Vec<Format>,
    embedding: Vec<Format>,
    head: Vec<Format>,
    tied: Vec<Format>,
    /// The modules to which the config gives another format, or none.
    exceptions: HashMap<String, Option<Format>>,
    /// A module stays plain if its path, with a dot at each end, contains one of these.
    ignored_paths: Vec<String>,
    ignored_patterns: Vec<Regex>,
}

impl Quantization {
    pub fn to(target: Quantize, float: Float) -> Result<Self> {
        let affine = |bits| -> Result<Vec<_>> {
            GROUPS
                .iter()
                .map(|&group| Ok(Scheme::affine(bits, group)?.in_model_of(float)))
                .collect()
        };
        Ok(match target {
            Quantize::Q8 => Self::of_all(affine(8)?),
            Quantize::Q4 => {
                let finer = affine(FINER_BITS)?;
                let (values, head) = (finer.clone(), finer.clone());
                Self { values, head, tied: finer, ..Self::of_all(affine(4)?) }
            }
            Quantize::Fp8 => {
                let formats = vec![Scheme::Fp8 { group: None }.in_model_of(float)];
                // FP8's three bits of mantissa are too few for a matrix that is used at both ends.
                Self { head: formats.clone(), tied: affine(8)?, ..Self::of_layers(formats) }
            }
        })
    }

    /// Leaves the embedding and the head plain.
    fn of_layers(formats: Vec<Format>) -> Self {
        Self { experts: formats.clone(), projections: formats, ..Self::default() }
    }

    fn of_all(formats: Vec<Format>) -> Self {
        let [embedding, head, tied] = [(); 3].map(|()| formats.clone());
        Self { embedding, head, tied, ..Self::of_layers(formats) }
    }

    pub fn is_none(&self) -> bool {
        self.experts.is_empty()
    }

    pub fn of_module(&self, module: &str, role: Role, weight: Tensor) -> Tensor {
        let is_named = |name: &&str| module.strip_suffix(name).is_some_and(|it| it.ends_with('.'));
        let is_finer =
            !self.values.is_empty() && is_named(&"v_proj") && weight.shape[1] < FUSED_FROM;
        let formats = match (self.exceptions.get(module), role) {
            (Some(own), _) => own.as_slice(),
            // A vision encoder runs once per image, so it gains no speed, and it loses more
            // accuracy than text layers.
            _ if is_in_tower(module) || ROUTERS.iter().any(is_named) || self.ignores(module) => &[],
            (_, Role::Projection) if is_finer => &self.values,
            (_, Role::Projection) => &self.projections,
            (_, Role::Embedding) => &self.embedding,
            (_, Role::Head) => &self.head,
            (_, Role::Tied) => &self.tied,
        };
        first_that_fits(formats, weight)
    }

    pub fn of_expert(&self, weight: Tensor) -> Tensor {
        first_that_fits(&self.experts, weight)
    }

    fn ignores(&self, module: &str) -> bool {
        let path = format!(".{module}.");
        self.ignored_paths.iter().any(|it| path.contains(it))
            || self.ignored_patterns.iter().any(|it| it.is_match(module))
    }
}

fn first_that_fits(formats: &[Format], weight: Tensor) -> Tensor {
    formats.iter().copied().fold(weight, Tensor::quantized_as)
}

#[cfg(test)]
mod tests {
    use slabserve_kernels::Origin;

    use super::*;

    fn bits(target: Quantize, module: &str, role: Role, inputs: usize) -> Option<usize> {
        let origin = Origin::Random { seed: 0, mean: 0.0, spread: 1.0 };
        let weight = Tensor { shape: vec![64, inputs], float: Float::F32, origin };
        let quantization = Quantization::to(target, Float::F32).unwrap();
        quantization.of_module(module, role, weight).scheme().map(Scheme::bits)
    }

    #[test]
    fn q4_gives_more_bits_to_the_head_and_to_narrow_values_and_fp8_spares_the_embedding() {
        let roles = [Role::Projection, Role::Embedding, Role::Head, Role::Tied];
        let by_role = |target| roles.map(|role| bits(target, "module", role, 64));
        assert_eq!(by_role(Quantize::Q4), [4, 4, 6, 6].map(Some));
        assert_eq!(by_role(Quantize::Fp8), [Some(8), None, Some(8), Some(8)]);
        let values = |inputs| bits(Quantize::Q4, "self_attn.v_proj", Role::Projection, inputs);
        assert_eq!([values(576), values(4096)], [Some(6), Some(4)]);
    }

    #[test]
    fn routers_and_every_part_of_a_tower_stay_as_they_are() {
        let is_quantized = |module| bits(Quantize::Q4, module, Role::Projection, 64).is_some();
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
