//! Maps the names of a GGUF file's tensors to those that the families read.

use anyhow::{Context, Result};

use super::architectures::Architecture;
use super::keys::Keys;
use super::name_tables::{IN_LAYERS, Names, OUTSIDE_LAYERS};

/// These become fields of the config, or can be computed.
const NOT_WEIGHTS: [&str; 4] =
    ["rope_freqs", "rope_factors_long", "rope_factors_short", "attn_rot_embd"];

/// The parts of a name such as `blk.3.attn_q.weight`.
#[derive(Clone, Copy)]
pub struct Name<'a> {
    pub layer: Option<usize>,
    pub module: &'a str,
    /// This is `.weight`, `.bias` or empty.
    pub ending: &'a str,
}

impl<'a> Name<'a> {
    /// Returns `None` for a tensor that is no weight.
    pub fn parse(name: &'a str) -> Option<Self> {
        let in_layer = || {
            let (layer, rest) = name.strip_prefix("blk.")?.split_once('.')?;
            Some((Some(layer.parse().ok()?), rest))
        };
        let (layer, rest) = in_layer().unwrap_or((None, name));
        let module = rest.strip_suffix(".weight").or(rest.strip_suffix(".bias")).unwrap_or(rest);
        (!NOT_WEIGHTS.contains(&module)).then_some(Self {
            layer,
            module,
            ending: &rest[module.len()..],
        })
    }

    /// A tensor with no place is refused, because the model would answer wrongly without it.
    pub fn original(self, architecture: &Architecture, keys: &Keys) -> Result<String> {
        let Self { layer, module, ending } = self;
        let own = architecture.names;
        let original = match layer {
            None => self.find(&[own, OUTSIDE_LAYERS]),
            Some(layer) => {
                let layers =
                    Self { module: "blk", ending: "", ..self }.find(&[own, OUTSIDE_LAYERS]);
                let mut name = self.find(&[own, IN_LAYERS]);
                // Experts with gate and up fused go by transformers' names, and others by MLX's.
                if ending == ".weight" && keys.tensor_in(layer, "ffn_gate_up_exps.weight").is_some()
                {
                    name = name.map(|name| match name.split_once("switch_mlp.") {
                        Some((path, part)) => format!("{path}experts.{}", part.replace(ending, "")),
                        None => name,
                    });
                }
                layers.zip(name).map(|(layers, name)| format!("{layers}.{layer}.{name}"))
            }
        };
        original.with_context(|| {
            let architecture = architecture.name;
            format!("it has {module}{ending}, which is not supported in a {architecture} model")
        })
    }

    fn find(self, tables: &[Names]) -> Option<String> {
        tables.iter().copied().flatten().find_map(|&(name, original)| {
            match name.strip_prefix(self.module)? {
                "" => Some(format!("{original}{}", self.ending)),
                ending => (ending == self.ending).then(|| original.to_owned()),
            }
        })
    }
}
