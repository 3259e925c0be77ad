//! Random models, settings and requests, with little room for anything.

use std::sync::Arc;
use std::time::Duration;

use rand::RngExt;
use rand::rngs::Xoshiro256PlusPlus;
use slabserve_core::{
    AdapterId, CacheLayout, Footprint, Image, ModelInfo, PatchGeometry, StateKind, Task, TenantId,
    TokenId, VisionInfo,
};

use super::model::{VOCAB_SIZE, mix};
use crate::request::{
    Failure, Grammar, GrammarState, ImageInput, LogitsProcessors, Request, Sampling,
    SamplingOptions, ServiceClass,
};
use crate::{
    CacheConfig, DeviceProfile, EngineConfig, KvPoolSize, SpeculationConfig, VisionConfig,
};

pub type Rng = Xoshiro256PlusPlus;

/// The simulation's clock moves on by this much in each step.
pub const STEP_TIME: Duration = Duration::from_secs(1);

const STOP_TOKEN: TokenId = 7;
pub const PAST_THE_LOGITS: TokenId = 1000;

pub fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.random_range(0..choices.len())].clone()
}

/// A plain, windowed, recurrent or hybrid model.
pub fn random_model(rng: &mut Rng, weight_bytes: usize) -> ModelInfo {
    use StateKind::{PagedKv, Recurrent, SinkKv, WindowedKv};
    let window = pick(rng, &[2, 16, 21]);
    let layers: [&[StateKind]; _] = [
        &[PagedKv],
        &[PagedKv],
        &[PagedKv, WindowedKv { window }],
        &[SinkKv { window }],
        &[Recurrent],
        &[PagedKv, Recurrent],
    ];
    let mut cache = CacheLayout::default();
    pick(rng, &layers).iter().for_each(|&kind| cache.add(kind, 1));
    let geometry = PatchGeometry { patch: 1, merge: 1, frames: 1 };
    let vision = VisionInfo {
        geometry,
        tile_tokens: None,
        is_bidirectional: false,
        working_values: 1,
        result_values: 1,
    };
    ModelInfo {
        tasks: &[Task::Generate],
        vocab_size: VOCAB_SIZE,
        pooled_size: 0,
        context: rng.random_range(30..100),
        short_context: rng.random_bool(0.15).then_some(25),
        cache,
        adapters: 2,
        vision: rng.random_bool(0.5).then_some(vision),
        footprint: Footprint { weight_bytes, ..Footprint::default() },
    }
}

pub fn random_config(rng: &mut Rng, overlap: bool) -> EngineConfig {
    let profile = DeviceProfile::CUDA;
    EngineConfig {
        max_num_seqs: rng.random_range(1..=6),
        max_batch_tokens: pick(rng, &[3, 7, 20, 64]),
        max_background_tokens: pick(rng, &[2, 16]),
        max_sequence_tokens: None,
        overlap,
        pad_batches: rng.random_bool(0.7),
        max_queue: pick(rng, &[2, 100, 100]),
        queue_timeout: STEP_TIME * pick(rng, &[20, 100_000, 100_000]),
        cache: CacheConfig {
            kv_pool: Some(KvPoolSize::Tokens(pick(rng, &[64, 96, 128, 600]))),
            state_slots: Some(pick(rng, &[1, 3, 12])),
            prefix_caching: rng.random_bool(0.8),
            max_pool_bytes: None,
        },
        vision: VisionConfig { budget: pick(rng, &[25, 1000]), cache_tokens: pick(rng, &[0, 100]) },
        speculation: SpeculationConfig {
            ngram: rng.random_bool(0.4),
            max_draft_tokens: pick(rng, &[2, 8]),
            step_cost: profile.step_cost,
        },
        memory: profile.memory,
    }
}

/// Most requests begin as one of the `earlier` ones did, so that they meet in the prefix cache.
pub fn random_request(rng: &mut Rng, model: &ModelInfo, earlier: &[Request]) -> Request {
    let mut request = Request {
        tenant: TenantId(rng.random_range(0..2)),
        share: Default::default(),
        class: if rng.random_bool(0.15) {
            ServiceClass::Background
        } else {
            ServiceClass::Foreground
        },
        priority: rng.random_range(0..2),
        cache_scope: [0; 32],
        adapter: pick(rng, &[None, None, Some(AdapterId(0)), Some(AdapterId(1))]),
        prompt: Vec::new(),
        images: Vec::new(),
        branch_points: Vec::new(),
        prompt_logprobs: rng.random_bool(0.15),
        pooling: None,
        max_tokens: pick(rng, &[0, 1, 10, 40, 40]),
        stop_tokens: vec![STOP_TOKEN, PAST_THE_LOGITS],
        sampling: random_sampling(rng),
        choice: 0,
        logits_processors: LogitsProcessors::default(),
    };
    if rng.random_bool(0.25) {
        request.logits_processors.grammar = Some(Arc::new(HashGrammar(rng.random())));
    }
    if !earlier.is_empty() && rng.random_bool(0.6) {
        let Request { tenant, adapter, prompt, images, .. } = pick(rng, earlier);
        (request.tenant, request.adapter) = (tenant, adapter);
        (request.prompt, request.images) = (prompt, images);
        request.branch_points.push(request.prompt.len());
    }
    if model.vision.is_some() && rng.random_bool(0.3) {
        add_image(&mut request, rng.random_range(0..3));
    }
    let longest = pick(rng, &[2, 25]);
    let text = 0..rng.random_range(1..longest);
    request.prompt.extend(text.map(|at| if rng.random_bool(0.2) { 6 } else { at % 5 }));
    request
}

fn add_image(request: &mut Request, shade: u8) {
    let start = request.prompt.len();
    let width = 3 + 5 * usize::from(shade);
    request.prompt.resize(start + width, 0);
    let frames = vec![vec![shade; width * 3]];
    let image = Image { width, height: 1, frames, colours: [[0.5; 3]; 2] };
    let tokens = start..request.prompt.len();
    request.images.push(ImageInput {
        image: image.into(),
        digest: [shade; 32],
        tokens,
        grid: None,
    });
}

/// Each of these options makes a token depend on the one before it in its own way.
fn random_sampling(rng: &mut Rng) -> Sampling {
    let options = SamplingOptions {
        seed: Some(rng.random_range(0..1000)),
        temperature: Some(pick(rng, &[0.0, 0.0, 0.6])),
        repeat_penalty: Some(pick(rng, &[1.0, 1.0, 1.6])),
        repeat_last_n: Some(pick(rng, &[2, 64])),
        frequency_penalty: Some(pick(rng, &[0.0, 0.0, 0.05])),
        dry_multiplier: Some(pick(rng, &[0.0, 0.0, 0.0, 0.1])),
        dry_penalty_last_n: Some(pick(rng, &[64, -1])),
        mirostat: Some(pick(rng, &[0, 0, 0, 2])),
        min_tokens: Some(pick(rng, &[0, 5])),
        n_probs: Some(1),
        ..SamplingOptions::default()
    };
    Sampling::resolve(&options).unwrap()
}

/// Forbids one token at a time, and sometimes ends or fails, all by a hash of the tokens so far.
#[derive(Clone)]
struct HashGrammar(u64);

impl Grammar for HashGrammar {
    fn start(&self) -> Box<dyn GrammarState> {
        Box::new(self.clone())
    }
}

impl GrammarState for HashGrammar {
    fn allowed(&self) -> Vec<u32> {
        vec![!(1 << (self.0 % VOCAB_SIZE as u64))]
    }

    fn advance(&mut self, token: TokenId) -> Result<bool, Failure> {
        self.0 = mix(self.0, token.into());
        match self.0 % 41 {
            0 => Err(Failure::invalid("format", "the grammar failed")),
            rest => Ok(rest == 1),
        }
    }
}
