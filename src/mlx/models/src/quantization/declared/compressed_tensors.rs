//! The compressed-tensors format, which llm-compressor writes.

use anyhow::{Context, Result, bail};
use serde_json::Value;
use slabserve_kernels::{Factors, Format};

use super::fields::{number, one_of};
use super::{MXFP4, MXFP8, NVFP4, Reader};

impl Reader {
    /// Random weights take the format of the first group.
    pub(super) fn compressed_tensors(&mut self, fields: &Value) -> Result<Format> {
        const FORMATS: [&str; 8] = [
            "pack-quantized",
            "float-quantized",
            "int-quantized",
            "naive-quantized",
            "nvfp4-pack-quantized",
            "mxfp4-pack-quantized",
            "mxfp8-quantized",
            "mixed-precision",
        ];
        one_of(fields, &["format"], &FORMATS)?;
        one_of(&fields["sparsity_config"], &["format"], &["dense"]).context("sparsity_config")?;
        let transforms =
            fields["transform_config"]["config_groups"].as_object().into_iter().flatten();
        for applied in transforms.filter_map(|(_, it)| it["apply"].as_array()).flatten() {
            // These two are already in the weights. Any other would turn the activations.
            one_of(applied, &["location"], &["weight_input", "weight_output"])
                .context("transform_config")?;
        }
        let mut formats = Vec::new();
        for (name, group) in fields["config_groups"].as_object().into_iter().flatten() {
            one_of(group, &["format"], &FORMATS).with_context(|| name.clone())?;
            if !group["weights"].is_null() {
                formats
                    .push(self.weights_of_group(&group["weights"]).with_context(|| name.clone())?);
            }
        }
        let has_zeros = |format: &Format| matches!(format.factors, Factors::ZeroPoints(_));
        let count = formats.iter().filter(|it| has_zeros(it)).count();
        self.hints.is_symmetric = [0, formats.len()].contains(&count).then_some(count == 0);
        formats.first().copied().context("config_groups quantises no weights")
    }

    fn weights_of_group(&mut self, weights: &Value) -> Result<Format> {
        one_of(weights, &["strategy"], &["group", "channel", "tensor", "block", "tensor_group"])?;
        let bits = number(weights, &["num_bits"], 8)?;
        let block = self.fp8(&weights["block_structure"], "block_structure")?;
        if one_of(weights, &["type"], &["int", "float"])? == "int" {
            return self.affine(weights, bits, weights["symmetric"] != false);
        }
        let group =
            if weights["group_size"] == -1 { 0 } else { number(weights, &["group_size"], 0)? };
        Ok(match (bits, group) {
            (4, 16) => NVFP4,
            (4, 32) => MXFP4,
            (8, 0) => block,
            (8, _) => {
                let format = self.fp8(&[1, group].into(), "group_size")?;
                if group == 32 { MXFP8 } else { format }
            }
            _ => bail!(
                "floats must have 8 bits, or 4 in groups of 16 or 32, not {bits} in groups of {group}"
            ),
        })
    }
}
