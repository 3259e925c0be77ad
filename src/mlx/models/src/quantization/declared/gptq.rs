//! GPTQ, in both versions, with act-order and with other settings for some modules.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use slabserve_kernels::Format;

use super::Reader;
use super::fields::{number, one_of};

impl Reader {
    pub(super) fn gptq(&mut self, fields: &Value) -> Result<Format> {
        let version = one_of(fields, &["checkpoint_format", "format"], &["gptq", "gptq_v2"])?;
        one_of(fields, &["pack_dtype"], &["int32"])?;
        ensure!(
            fields["is_marlin_format"] != true,
            "it is packed for Marlin; use a checkpoint_format of gptq or gptq_v2"
        );
        let is_symmetric = fields["sym"] != false;
        self.hints.is_symmetric = Some(is_symmetric);
        self.hints.has_zeros_less_one = Some(version == "gptq");
        let format = self.affine(fields, number(fields, &["bits"], 4)?, is_symmetric)?;
        self.hints.has_order = fields["desc_act"] == true && !self.hints.blocks.is_empty();
        for (pattern, own) in fields["dynamic"].as_object().into_iter().flatten() {
            let own =
                number(own, &["bits"], 4).and_then(|bits| self.affine(own, bits, is_symmetric));
            own.with_context(|| pattern.clone())?;
        }
        Ok(format)
    }
}
