//! AWQ, as AutoAWQ packs it for its GEMM kernels.

use anyhow::{Result, ensure};
use serde_json::Value;
use slabserve_kernels::Format;

use super::Reader;
use super::fields::{number, one_of};

impl Reader {
    pub(super) fn awq(&mut self, fields: &Value) -> Result<Format> {
        one_of(fields, &["version", "format"], &["gemm"])?;
        ensure!(
            fields["backend"] != "llm-awq",
            "backend is llm-awq; use a checkpoint whose version is gemm"
        );
        let bits = number(fields, &["bits", "w_bit"], 4)?;
        ensure!(bits == 4, "AWQ's bits must be 4, not {bits}");
        self.hints.is_symmetric = Some(fields["zero_point"] == false);
        self.hints.has_zeros_less_one = Some(false);
        self.affine(fields, bits, fields["zero_point"] == false)
    }
}
