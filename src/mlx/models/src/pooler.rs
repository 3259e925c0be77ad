//! Turns a text's hidden states into its embedding or its score.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use mlx_rs::Array;
use slabserve_core::Row;
use slabserve_files::sentence_transformers::{Dense, LogitScore, Modules, PoolingMode};
use slabserve_kernels::{
    Activation, ActivationFn, ActivationOp, Backend, Matrix, Norm, PendingRows, Pooling, Reduction,
};

use crate::checkpoint::Checkpoint;
use crate::config::{ModelConfig, derived_size};
use crate::weights::{WeightSource, Weights};

pub const TANH: Activation = Activation::Capped(1.0);

pub struct Pooler {
    backend: Backend,
    mode: PoolingMode,
    pooling: Pooling,
    layers: Vec<PoolerLayer>,
    /// The width of the last of `layers`.
    width: usize,
    classifier: Option<Classifier>,
}

struct PoolerLayer {
    dense: Box<dyn Matrix>,
    activation: Option<Box<dyn ActivationOp>>,
    norm: Option<Box<dyn Norm>>,
}

/// A linear layer with one output. It runs on the host, where the logit is not rounded to 16 bits.
struct Classifier {
    weight: Vec<f32>,
    bias: f32,
}

impl Pooler {
    /// Queues the work for those of the step's `rows` that pool, if there are any.
    pub fn launch(&self, hidden: &Array, rows: &[Row]) -> Result<Option<PendingRows>> {
        let (mut spans, mut end) = (Vec::new(), 0);
        for row in rows {
            let start = end;
            end += row.input.token_count();
            spans.extend(
                row.pooling.map(|it| self.span((start + it.skipped_tokens).min(end - 1)..end)),
            );
        }
        if spans.is_empty() {
            return Ok(None);
        }
        let mut x = self.pooling.apply(hidden, &spans)?;
        for PoolerLayer { dense, activation, norm } in &self.layers {
            x = activation.iter().try_fold(dense.apply(&x)?, |x, it| it.apply(&x))?;
            x = norm.iter().try_fold(x, |x, it| it.apply(&x))?;
        }
        self.backend.download_rows(&x).map(Some)
    }

    /// Waits for what [`Self::launch`] queued. Each row has [`Self::size`] values.
    pub fn read(&self, pending: PendingRows) -> Result<Vec<Vec<f32>>> {
        let rows = pending.read()?;
        let Some(Classifier { weight, bias }) = &self.classifier else { return Ok(rows) };
        let logit = |row: &Vec<f32>| row.iter().zip(weight).map(|(x, w)| x * w).sum::<f32>() + bias;
        Ok(rows.iter().map(|row| vec![logit(row)]).collect())
    }

    pub fn size(&self) -> usize {
        if self.scores() { 1 } else { self.width }
    }

    pub(crate) fn scores(&self) -> bool {
        self.classifier.is_some()
    }

    fn span(&self, text: Range<usize>) -> Range<usize> {
        match self.mode {
            PoolingMode::Cls => text.start..text.start + 1,
            PoolingMode::LastToken => text.end - 1..text.end,
            PoolingMode::Mean | PoolingMode::Max => text,
        }
    }
}

impl Pooler {
    pub(crate) fn new(backend: &Backend, mode: PoolingMode, hidden: usize) -> Result<Self> {
        let reduction = if mode == PoolingMode::Max { Reduction::Max } else { Reduction::Mean };
        let (backend, pooling) = (backend.clone(), backend.pooling(reduction)?);
        Ok(Self { backend, mode, pooling, layers: Vec::new(), width: hidden, classifier: None })
    }

    /// An embedding model's pooler. Without modules it takes the mean, as sentence-transformers does.
    pub(crate) fn of_modules(modules: &Modules, weights: &Weights, hidden: usize) -> Result<Self> {
        let mode = modules.pooling.map_or(PoolingMode::Mean, |pooling| pooling.mode);
        let add = |pooler: Self, dense: &Dense| {
            pooler
                .with_module(weights, dense)
                .with_context(|| format!("in {}", dense.dir.display()))
        };
        modules.dense.iter().try_fold(Self::new(weights.backend, mode, hidden)?, add)
    }

    /// A decoder's rows are chunked and cached, so only its last token can be pooled.
    pub(crate) fn of_decoder(
        config: &ModelConfig,
        modules: &Modules,
        weights: &Weights,
        shape @ [_, hidden]: [usize; 2],
    ) -> Result<Self> {
        let last = Self::new(weights.backend, PoolingMode::LastToken, hidden)?;
        if let Some(tokens) = modules.logit_score {
            return Ok(Self {
                classifier: Some(Classifier::of_logits(weights, tokens, shape)?),
                ..last
            });
        }
        if config.is_classifier()? {
            return last.with_classifier(weights, "score", false);
        }
        let pooler = Self::of_modules(modules, weights, hidden)?;
        ensure!(pooler.mode == last.mode, "a decoder's pooling mode must be lasttoken");
        Ok(pooler)
    }

    pub(crate) fn with_dense(
        mut self,
        weights: &Weights,
        outputs: usize,
        biased: bool,
        activation: Option<Activation>,
        norm: Option<Box<dyn Norm>>,
    ) -> Result<Self> {
        let dense = weights.plain_matrix([outputs, self.width], biased)?;
        let activation = activation.map(|it| self.backend.activation(it, outputs)).transpose()?;
        self.layers.push(PoolerLayer { dense, activation, norm });
        Ok(Self { width: outputs, ..self })
    }

    pub(crate) fn with_classifier(
        self,
        weights: &Weights,
        name: &str,
        biased: bool,
    ) -> Result<Self> {
        let weight = weights.at(name).values("weight", &[1, self.width])?;
        let bias = if biased { weights.at(name).values("bias", &[1])?[0] } else { 0.0 };
        Ok(Self { classifier: Some(Classifier { weight, bias }), ..self })
    }

    fn with_module(self, weights: &Weights, dense: &Dense) -> Result<Self> {
        let class = dense.activation_function.as_deref().and_then(|it| it.rsplit('.').next());
        let activation = match class {
            None | Some("Tanh") => Some(TANH),
            Some("GELU") => Some(Activation::Plain(ActivationFn::Gelu)),
            Some("Identity") => None,
            Some(other) => bail!("the activation {other:?} is not one of Identity, Tanh and GELU"),
        };
        let source = match weights.is_random() {
            true => WeightSource::Random(self.backend.float()),
            false => WeightSource::Stored(Checkpoint::open(&dense.dir)?),
        };
        let (linear, outputs) = (weights.of_source(&source).at("linear"), dense.out_features);
        let outputs = derived_size(outputs, "out_features")?;
        self.with_dense(&linear, outputs, dense.bias != Some(false), activation, None)
    }
}

impl Classifier {
    /// The difference of two logits needs only two rows of the head.
    fn of_logits(weights: &Weights, tokens: LogitScore, shape: [usize; 2]) -> Result<Self> {
        let embedding =
            format!("{}embed_tokens", weights.find_prefix("layers", "embed_tokens").unwrap_or(""));
        let head = if weights.has_under("lm_head") { "lm_head" } else { &embedding };
        let head = weights.at(head).tensor("weight", &shape)?;
        let row = |id: usize| {
            ensure!(
                id < shape[0],
                "LogitScore's token {id} is past the vocabulary of {}",
                shape[0]
            );
            head.rows(id..id + 1).to_f32()
        };
        let mut weight = row(tokens.true_token_id)?;
        if let Some(id) = tokens.false_token_id {
            weight.iter_mut().zip(row(id)?).for_each(|(yes, no)| *yes -= no);
        }
        Ok(Self { weight, bias: 0.0 })
    }
}
