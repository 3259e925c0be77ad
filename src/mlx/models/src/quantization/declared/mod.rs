//! Reads what a config says of its quantisation, and refuses what cannot be run. It needs no
//! tensor, so it can come before a download.

mod awq;
mod compressed_tensors;
mod fields;
mod gptq;
mod mlx;
mod modelopt;

use anyhow::{Context, Result, bail, ensure};
use fields::{number, word};
use regex::Regex;
use serde_json::Value;
use slabserve_kernels::{Factors, Float, Format, Scheme};

use super::Quantization;
use crate::checkpoint::Hints;
use crate::config::ModelConfig;

const WHAT_WORKS: &str = "use a checkpoint that is plain, FP8, AWQ, GPTQ, compressed-tensors, NVFP4, \
    MXFP4, GGUF or converted for MLX";

/// The fields that list the modules which are left plain.
const IGNORED: [&str; 4] =
    ["modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"];

const NVFP4: Format = Format { scheme: Scheme::Nvfp4, factors: Factors::Fp8 };
const MXFP4: Format = Format { scheme: Scheme::Mxfp4, factors: Factors::Exponents };
const MXFP8: Format =
    Format { scheme: Scheme::Fp8 { group: Some(32) }, factors: Factors::Exponents };

pub struct Declared {
    pub key: &'static str,
    /// What stored tensors cannot tell of themselves.
    pub hints: Hints,
    /// What random weights are given.
    pub quantization: Quantization,
}

struct Reader {
    float: Float,
    hints: Hints,
}

impl Declared {
    pub fn read(config: &ModelConfig) -> Result<Option<Self>> {
        let (float, ModelConfig(config)) = (config.float(), config.of_text_model());
        let keys = ["quantization", "quantization_config", "compression_config"];
        let Some(key) = keys.into_iter().find(|key| !config[key].is_null()) else {
            return Ok(None);
        };
        let mut reader = Reader { float, hints: Hints::default() };
        let quantization = reader.read(&config[key]);
        let quantization =
            quantization.with_context(|| format!("config.json's `{key}` is not supported"))?;
        Ok(Some(Self { key, hints: reader.hints, quantization }))
    }
}

impl Reader {
    fn read(&mut self, fields: &Value) -> Result<Quantization> {
        let (mut has_head, is_modelopt) = (false, !fields["quant_algo"].is_null());
        let format = match word(fields, &["quant_method"])?.as_deref() {
            None if !is_modelopt => return self.mlx(fields),
            Some("mxfp4") => {
                return Ok(Quantization { experts: vec![MXFP4], ..Default::default() });
            }
            Some("fp8" | "fbgemm_fp8") => {
                self.fp8(&fields["weight_block_size"], "weight_block_size")?
            }
            Some("awq") => self.awq(fields)?,
            Some("gptq") => {
                has_head = fields["lm_head"] == true;
                self.gptq(fields)?
            }
            Some("compressed-tensors" | "compressed_tensors") => {
                has_head = true;
                self.compressed_tensors(fields)?
            }
            None | Some("modelopt" | "modelopt_fp4") => self.modelopt(fields)?,
            Some(other) => bail!("quant_method is {other:?}; {WHAT_WORKS}"),
        };
        let names = IGNORED.iter().filter_map(|key| fields[key].as_array()).flatten();
        let mut quantization = Quantization::of_layers(formats_that_fit(format));
        quantization.head.extend(has_head.then_some(format));
        names.filter_map(Value::as_str).for_each(|name| ignore(name, &mut quantization));
        Ok(quantization)
    }

    fn fp8(&mut self, block: &Value, key: &str) -> Result<Format> {
        let mut group = None;
        if !block.is_null() {
            let size = serde_json::from_value::<[usize; 2]>(block.clone()).ok();
            let size = size.filter(|size| !size.contains(&0));
            let size = size.with_context(|| format!("{key} must be two sizes, not {block}"))?;
            self.hints.blocks.push(size);
            group = Some(Scheme::common_group(size[1], 128));
        }
        Ok(Scheme::Fp8 { group }.in_model_of(self.float))
    }

    /// A group size of -1, or none beside a strategy, is a whole row.
    fn affine(&mut self, fields: &Value, bits: usize, is_symmetric: bool) -> Result<Format> {
        let keys = ["group_size", "q_group_size"];
        let by_row = keys.iter().any(|key| fields[key] == -1)
            || fields["strategy"].is_string() && fields[keys[0]].is_null();
        let mut group = 128;
        if !by_row {
            group = number(fields, &keys, 128)?;
            ensure!(
                group > 0 && group.is_multiple_of(16),
                "group_size must be -1 or a multiple of 16, not {group}"
            );
            self.hints.blocks.push([1, group]);
        }
        let factors = if is_symmetric { Factors::Scales } else { Factors::ZeroPoints };
        Ok(Scheme::affine(bits, Scheme::common_group(group, 128))?.with(factors(self.float)))
    }
}

/// The format, and then the same in smaller groups, as rows that end in part of a group have it.
fn formats_that_fit(format: Format) -> Vec<Format> {
    let smaller = [64, 32].into_iter().filter_map(|size| match format.scheme {
        Scheme::Affine { bits, group, .. } if size < group => Scheme::affine(bits, size).ok(),
        Scheme::Fp8 { group: Some(group) } if size < group => {
            Some(Scheme::Fp8 { group: Some(size) })
        }
        _ => None,
    });
    [format].into_iter().chain(smaller.map(|scheme| scheme.with(format.factors))).collect()
}

/// A name is a regular expression after `re:`, or has wildcards, or is a run of a module's path.
/// One that does not compile changes only random weights, and so is no error.
fn ignore(name: &str, quantization: &mut Quantization) {
    let pattern = match name.strip_prefix("re:") {
        Some(pattern) => format!("^(?:{pattern})"),
        None if name.contains('*') => format!("^{}$", regex::escape(name).replace(r"\*", ".*")),
        None => return quantization.ignored_paths.push(format!(".{name}.")),
    };
    quantization.ignored_patterns.extend(Regex::new(&pattern));
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(fields: Value) -> Result<Option<Declared>> {
        Declared::read(&ModelConfig(json!({"quantization_config": fields})))
    }

    fn compressed(weights: Value, more: Value) -> Value {
        let mut fields = more;
        fields["quant_method"] = "compressed-tensors".into();
        fields["config_groups"] = json!({"group_0": {"weights": weights}});
        fields
    }

    #[test]
    fn a_refusal_names_the_field_and_what_works() {
        let turned = json!({"config_groups": {"v": {"apply": [{"location": "input"}]}}});
        let int4 = || json!({"num_bits": 4, "group_size": 128});
        for (fields, mentions) in [
            (json!({"quant_method": "bitsandbytes"}), ["bitsandbytes", "AWQ"]),
            (json!({"quant_method": "awq", "version": "GEMV"}), ["GEMV", "gemm"]),
            (json!({"quant_method": "awq", "backend": "llm-awq"}), ["llm-awq", "gemm"]),
            (json!({"quant_method": "awq", "w_bit": 3}), ["bits", "4"]),
            (json!({"quant_method": "gptq", "checkpoint_format": "marlin"}), ["marlin", "gptq_v2"]),
            (json!({"quant_method": "gptq", "group_size": 0}), ["group_size", "16"]),
            (json!({"quant_method": "gptq", "dynamic": {"+:.*mlp": {"bits": 7}}}), ["mlp", "7"]),
            (
                json!({"quant_method": "fp8", "weight_block_size": [0, 128]}),
                ["weight_block_size", "two"],
            ),
            (json!({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}), ["W4A8_AWQ", "nvfp4"]),
            (compressed(int4(), json!({"format": "marlin-24"})), ["marlin-24", "pack-quantized"]),
            (
                compressed(int4(), json!({"transform_config": turned})),
                ["transform_config", "input"],
            ),
            (compressed(json!({"type": "float", "num_bits": 6}), json!({})), ["6", "8 bits"]),
            (json!({"mode": "ternary"}), ["ternary", "nvfp4"]),
        ] {
            let error = format!("{:#}", read(fields).err().unwrap());
            assert!(mentions.iter().all(|it| error.contains(it)), "{error}");
        }
    }

    #[test]
    fn any_value_in_any_field_is_read_or_refused() {
        let odd = [
            json!(0),
            json!(-1),
            json!(u64::MAX),
            json!("x"),
            json!([]),
            json!({"a": 1}),
            json!([u64::MAX, 3]),
        ];
        let keys = "bits group_size weight_block_size dynamic config_groups ignore format num_bits \
            type strategy block_structure quant_algo quantized_layers sparsity_config transform_config";
        let (mut refused, mut accepted) = (0, 0);
        for (key, value) in keys.split(' ').flat_map(|key| odd.iter().map(move |it| (key, it))) {
            let methods = ["fp8", "awq", "gptq", "modelopt"]
                .map(|it| json!({"quant_method": it, key: value}));
            let nested = [
                compressed(json!({key: value}), json!({})),
                compressed(json!({}), json!({key: value})),
            ];
            for fields in methods.into_iter().chain(nested) {
                match read(fields) {
                    Ok(declared) => {
                        assert!(declared.unwrap().hints.blocks.iter().all(|it| !it.contains(&0)));
                        accepted += 1;
                    }
                    Err(_) => refused += 1,
                }
            }
        }
        assert!(refused > 50 && accepted > 50);
    }
}
