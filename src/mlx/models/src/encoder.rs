//! The bidirectional text encoder of BERT and its relatives. Each row is a whole text.

use anyhow::{Result, bail, ensure};
use mlx_rs::Array;
use slabserve_core::{Input, Row, TokenId};
use slabserve_kernels::{Backend, Batch, EncoderAttention, Matrix, Norm, Rope, Run};

use crate::layers::Mlp;

pub struct Encoder {
    pub(crate) vocabulary_size: usize,
    pub(crate) hidden: usize,
    /// The longest text that it has positions for.
    pub(crate) context: usize,
    pub(crate) word_embeddings: Box<dyn Matrix>,
    pub(crate) position_embeddings: Option<PositionEmbeddings>,
    pub(crate) embedding_norm: Box<dyn Norm>,
    pub(crate) ropes: Vec<Box<dyn Rope>>,
    pub(crate) blocks: Vec<EncoderBlock>,
    /// Whether the residual stream goes through each norm, as in BERT, or past it.
    pub(crate) is_post_norm: bool,
}

pub struct EncoderBlock {
    pub qkv: Box<dyn Matrix>,
    /// An index into the encoder's `ropes`.
    pub rope: Option<usize>,
    pub attention: EncoderAttention,
    pub o_proj: Box<dyn Matrix>,
    pub norm_after_attention: Box<dyn Norm>,
    pub mlp: Mlp,
    pub norm_after_mlp: Box<dyn Norm>,
}

/// The learned embeddings of positions and token types, added up beforehand.
pub struct PositionEmbeddings {
    /// `[token_types * positions, hidden]`.
    pub table: Box<dyn Matrix>,
    pub positions: usize,
    pub token_types: usize,
    /// RoBERTa gives this token its id as a position, and counts the others from the next one on.
    pub padding: Option<TokenId>,
    pub backend: Backend,
}

impl Encoder {
    /// Maps `[tokens]` of ids to `[tokens, hidden]`.
    pub fn forward(&self, tokens: &Array, rows: &[Row], batch: &Batch) -> Result<Array> {
        let runs = runs(rows, batch.tokens());
        let rotations = self.ropes.iter().map(|rope| rope.rotations(batch));
        let rotations = rotations.collect::<Result<Vec<_>>>()?;
        let mut normed = self.embed(tokens, rows)?;
        let mut stream = normed.clone();
        for block in &self.blocks {
            let (qkv, rotations) = (block.qkv.apply(&normed)?, block.rope.map(|at| &rotations[at]));
            let attended =
                block.attention.attend(&block.attention.prepare(&qkv, rotations)?, &runs)?;
            let delta = block.o_proj.apply(&attended)?;
            [stream, normed] = self.add(&stream, &delta, &*block.norm_after_attention)?;
            [stream, normed] =
                self.add(&stream, &block.mlp.apply(&normed)?, &*block.norm_after_mlp)?;
        }
        Ok(normed)
    }

    fn embed(&self, tokens: &Array, rows: &[Row]) -> Result<Array> {
        let words = self.word_embeddings.rows(tokens)?;
        let Some(positions) = &self.position_embeddings else {
            return self.embedding_norm.apply(&words);
        };
        let positions = positions.embed(rows, tokens.size())?;
        self.embedding_norm.add_and_apply(&words, &positions).map(|[_, normed]| normed)
    }

    /// Returns the residual stream, and the input of the next layer.
    fn add(&self, stream: &Array, delta: &Array, norm: &dyn Norm) -> Result<[Array; 2]> {
        let [sum, normed] = norm.add_and_apply(stream, delta)?;
        Ok([if self.is_post_norm { normed.clone() } else { sum }, normed])
    }
}

impl PositionEmbeddings {
    fn embed(&self, rows: &[Row], tokens: usize) -> Result<Array> {
        let mut ids = Vec::with_capacity(tokens);
        for row in rows {
            let Input::Tokens(text) = &row.input else { bail!("an encoder's row has no text") };
            let second_segment = row.pooling.and_then(|pooling| pooling.second_segment);
            let second_segment = second_segment.filter(|_| self.token_types > 1);
            let mut next = self.padding.map_or(0, |padding| padding + 1);
            for (at, &token) in text.iter().enumerate() {
                let is_padding = Some(token) == self.padding;
                let position = if is_padding { token } else { next };
                next += u32::from(!is_padding);
                let token_type = second_segment.is_some_and(|start| at >= start);
                ids.push(u32::from(token_type) * self.positions as u32 + position);
            }
            ensure!(next as usize <= self.positions, "a text is longer than the encoder's context");
        }
        ids.resize(tokens, 0);
        self.table.rows(&self.backend.upload(&ids)?)
    }
}

/// Each text attends to itself, and so does the padding after the last.
fn runs(rows: &[Row], tokens: usize) -> Vec<Run> {
    let mut starts = vec![0];
    rows.iter().for_each(|row| starts.push(starts[starts.len() - 1] + row.input.token_count()));
    starts.push(tokens);
    let texts = starts.windows(2).map(|pair| pair[0]..pair[1]).filter(|text| !text.is_empty());
    texts.map(|text| Run { queries: text.clone(), keys: text }).collect()
}
