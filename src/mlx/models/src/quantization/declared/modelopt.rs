//! NVFP4 and FP8, as NVIDIA's Model Optimizer writes them.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use slabserve_kernels::{Format, Scheme};

use super::fields::one_of;
use super::{MXFP8, NVFP4, Reader, WHAT_WORKS};

impl Reader {
    pub(super) fn modelopt(&mut self, fields: &Value) -> Result<Format> {
        const ALGORITHMS: [&str; 7] = [
            "nvfp4",
            "w4a16_nvfp4",
            "mxfp8",
            "fp8",
            "fp8_per_channel_per_token",
            "fp8_pb_wo",
            "mixed_precision",
        ];
        let layers = fields["quantized_layers"].as_object().into_iter().flatten();
        let mut first = None;
        for fields in [fields].into_iter().chain(layers.map(|(_, layer)| layer)) {
            ensure!(
                fields["pre_quant_scale"] != true,
                "pre_quant_scale scales the activations; {WHAT_WORKS}"
            );
            let (format, block) = match &*one_of(fields, &["quant_algo"], &ALGORITHMS)? {
                "nvfp4" | "w4a16_nvfp4" => (NVFP4, None),
                "mxfp8" => (MXFP8, Some([1, 32])),
                "fp8_pb_wo" => {
                    (Scheme::Fp8 { group: Some(128) }.in_model_of(self.float), Some([128; 2]))
                }
                "mixed_precision" => continue,
                _ => (Scheme::Fp8 { group: None }.in_model_of(self.float), None),
            };
            self.hints.blocks.extend(block.filter(|it| !self.hints.blocks.contains(it)));
            first = first.or(Some(format));
        }
        first.context("quantized_layers is empty")
    }
}
