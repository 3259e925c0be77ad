//! MLX's own checkpoints, which may give each module a format.

use anyhow::{Context, Result, bail};
use serde_json::Value;
use slabserve_kernels::Scheme;

use super::fields::{number, word};
use super::{MXFP4, MXFP8, NVFP4, Quantization, Reader};

impl Reader {
    pub(super) fn mlx(&self, fields: &Value) -> Result<Quantization> {
        let format = |fields: &Value| match word(fields, &["mode"])?.as_deref() {
            None | Some("affine") => {
                let [bits, group] = [("bits", 4), ("group_size", 64)]
                    .map(|(key, usual)| number(fields, &[key], usual));
                Ok(Scheme::affine(bits?, group?)?.in_model_of(self.float))
            }
            Some("mxfp4") => Ok(MXFP4),
            Some("nvfp4") => Ok(NVFP4),
            Some("mxfp8") => Ok(MXFP8),
            Some(other) => bail!("mode must be affine, mxfp4, nvfp4 or mxfp8, not {other:?}"),
        };
        let mut quantization = Quantization::of_all(vec![format(fields)?]);
        for (module, own) in fields.as_object().into_iter().flatten() {
            let own = match own {
                Value::Bool(false) => None,
                Value::Object(_) => Some(format(own).with_context(|| module.clone())?),
                _ => continue,
            };
            quantization.exceptions.insert(module.clone(), own);
        }
        Ok(quantization)
    }
}
