//! BERT (arXiv 1810.04805): learned positions, and a layer norm after each addition. RoBERTa and
//! XLM-R count positions from past the padding token, and MPNet (arXiv 2004.09297) also adds a bias
//! by distance.

use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;
use slabserve_files::sentence_transformers::PoolingMode;
use slabserve_kernels::{AttentionBias, Float, Origin, Tensor};

use super::encoder_config::{EncoderConfig, find_body};
use crate::config::{Epsilon, ModelConfig, Size};
use crate::encoder::{Encoder, EncoderBlock, PositionEmbeddings};
use crate::layers::{Mlp, activation_fn};
use crate::pooler::{Pooler, TANH};
use crate::weights::{Projection, Weights};

/// MPNet has half of its buckets for keys on each side. The last begins before this distance.
const BUCKETS: usize = 32;
const MAX_DISTANCE: usize = 128;

#[derive(Clone, Copy, PartialEq)]
pub enum Variant {
    Bert,
    Roberta,
    Mpnet,
}

#[derive(Deserialize)]
struct Fields {
    hidden_act: String,
    layer_norm_eps: Epsilon,
    type_vocab_size: Size<0, 64>,
    pad_token_id: Option<Size<0>>,
    position_embedding_type: String,
    is_decoder: bool,
}

pub fn load(
    variant: Variant,
    config: &ModelConfig,
    weights: &Weights,
) -> Result<(Encoder, Option<Pooler>)> {
    let config = &config.with_defaults(json!({
        "hidden_act": "gelu", "layer_norm_eps": 1e-12, "type_vocab_size": 2,
        "position_embedding_type": "absolute", "is_decoder": false,
    }));
    let (sizes, fields) = (EncoderConfig::read(config)?, config.parse::<Fields>()?);
    let kind = &fields.position_embedding_type;
    ensure!(kind == "absolute", "position_embedding_type {kind:?} is not supported");
    ensure!(!fields.is_decoder, "is_decoder is not supported");
    let (Size(hidden), Epsilon(eps)) = (sizes.hidden_size, fields.layer_norm_eps);
    let (body, function) = (find_body(weights, "encoder")?, activation_fn(&fields.hidden_act)?);

    let (bias, [q, k, v, o, norm]) = match variant {
        Variant::Mpnet => (
            relative_bias(&body, sizes.num_attention_heads.0)?,
            ["attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm"],
        ),
        _ => (
            AttentionBias::None,
            ["self.query", "self.key", "self.value", "output.dense", "output.LayerNorm"],
        ),
    };
    let block = |index: usize| {
        let block = body.at("encoder.layer").at(index);
        let project = |name| block.at("attention").projection(name, [hidden, hidden], true);
        let widths = [hidden, sizes.intermediate_size.0, hidden];
        Ok(EncoderBlock {
            qkv: block.matrix(&[project(q)?, project(k)?, project(v)?])?,
            rope: None,
            attention: block.backend.encoder_attention(sizes.attention(), bias.clone())?,
            o_proj: block.matrix(&[project(o)?])?,
            norm_after_attention: block.at("attention").layer_norm(norm, hidden, eps, true)?,
            mlp: Mlp::plain(
                &block,
                ["intermediate.dense", "output.dense"],
                widths,
                function,
                true,
            )?,
            norm_after_mlp: block.layer_norm("output.LayerNorm", hidden, eps, true)?,
        })
    };
    let embeddings = body.at("embeddings");
    let positions = position_embeddings(variant, &embeddings, sizes, &fields)?;
    let first_position = positions.padding.map_or(0, |padding| padding as usize + 1);
    ensure!(first_position < positions.positions, "pad_token_id leaves no position for a text");
    let encoder = Encoder {
        vocabulary_size: sizes.vocab_size.0,
        hidden,
        context: positions.positions - first_position,
        word_embeddings: sizes.word_embeddings(&embeddings, "word_embeddings")?,
        position_embeddings: Some(positions),
        embedding_norm: embeddings.layer_norm("LayerNorm", hidden, eps, true)?,
        ropes: Vec::new(),
        blocks: (0..sizes.num_hidden_layers.0).map(block).collect::<Result<_>>()?,
        is_post_norm: true,
    };
    let classifier = config.is_classifier()?.then(|| classifier(variant, weights, &body, hidden));
    Ok((encoder, classifier.transpose()?))
}

fn classifier(
    variant: Variant,
    weights: &Weights,
    body: &Weights,
    hidden: usize,
) -> Result<Pooler> {
    let (dense, last) = match variant {
        Variant::Bert => (body.at("pooler.dense"), "classifier"),
        _ => (weights.at("classifier.dense"), "classifier.out_proj"),
    };
    Pooler::new(weights.backend, PoolingMode::Cls, hidden)?
        .with_dense(&dense, hidden, true, Some(TANH), None)?
        .with_classifier(weights, last, true)
}

fn position_embeddings(
    variant: Variant,
    embeddings: &Weights,
    sizes: EncoderConfig,
    fields: &Fields,
) -> Result<PositionEmbeddings> {
    let (Size(positions), Size(hidden), Size(stored_types)) =
        (sizes.max_position_embeddings, sizes.hidden_size, fields.type_vocab_size);
    let of_positions = embeddings.values("position_embeddings.weight", &[positions, hidden])?;
    let of_types = match variant == Variant::Mpnet || stored_types == 0 {
        true => vec![0.0; hidden],
        false => embeddings.values("token_type_embeddings.weight", &[stored_types, hidden])?,
    };
    // Only BERT tells the two texts of a pair apart by their type.
    let (token_types, padding) = match variant {
        Variant::Bert => (stored_types.clamp(1, 2), None),
        Variant::Roberta => (1, Some(fields.pad_token_id.map_or(1, |id| id.0 as u32))),
        Variant::Mpnet => (1, Some(1)),
    };
    let mut bytes = Vec::with_capacity(token_types * size_of_val(&of_positions[..]));
    for of_type in of_types.chunks(hidden).take(token_types) {
        for (position, token_type) in of_positions.iter().zip(of_type.iter().cycle()) {
            bytes.extend_from_slice(&(position + token_type).to_le_bytes());
        }
    }
    let origin = Origin::Memory { bytes: Arc::new(bytes), offset: 0 };
    let weight = Tensor { shape: vec![token_types * positions, hidden], float: Float::F32, origin };
    let table = embeddings.table(Projection { weight, bias: None, lora_target: None })?;
    Ok(PositionEmbeddings {
        table,
        positions,
        token_types,
        padding,
        backend: embeddings.backend.clone(),
    })
}

fn relative_bias(body: &Weights, heads: usize) -> Result<AttentionBias> {
    let of_buckets = &body.values("encoder.relative_attention_bias.weight", &[BUCKETS, heads])?;
    let of_head =
        |head| (0..=2 * MAX_DISTANCE).map(move |key| of_buckets[bucket(key) * heads + head]);
    Ok(AttentionBias::Relative {
        max_distance: MAX_DISTANCE,
        values: (0..heads).flat_map(of_head).collect(),
    })
}

/// The bucket of a key for a query at [`MAX_DISTANCE`]. Distances below 8 have one each, and after that
/// each doubling has two.
fn bucket(key: usize) -> usize {
    let distance = key.abs_diff(MAX_DISTANCE);
    let on_its_side = if distance < 8 { distance } else { 2 + distance.pow(2).ilog2() as usize };
    on_its_side.min(BUCKETS / 2 - 1) + if key > MAX_DISTANCE { BUCKETS / 2 } else { 0 }
}
