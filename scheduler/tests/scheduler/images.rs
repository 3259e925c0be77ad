//! The vision encoder's budget and cache, with a fake encoder that checks every row.

use std::collections::HashMap;

use rand::{RngExt, SeedableRng};
use slabserve_scheduler::{
    Grid, MediaKey, MediaSpan, Outcome, Scheduler, SchedulerConfig, Submission, TenantId,
    VisionConfig,
};

use crate::script::{every_model, line, plain, request, seq, text};
use crate::workload::{Rng, pick};

struct Bench {
    scheduler: Scheduler,
    budget: u64,
    largest_step: usize,
    /// The work done on each result that has not been dropped.
    results: HashMap<MediaKey, u64>,
    cached_tokens: usize,
    ended: usize,
}

impl Bench {
    fn new(config: SchedulerConfig, budget: u64, cache_tokens: usize) -> Self {
        let largest_step = config.max_batch_tokens + config.max_overrun_tokens;
        let scheduler =
            Scheduler::new(config).unwrap().with_vision(VisionConfig { budget, cache_tokens });
        Self {
            scheduler,
            budget,
            largest_step,
            results: HashMap::new(),
            cached_tokens: 0,
            ended: 0,
        }
    }

    /// Runs one step, and describes the vision encoder's work and then the plan.
    fn step(&mut self) -> String {
        let (turn, mut work) = (self.scheduler.plan_vision(), 0);
        turn.dropped.iter().for_each(|key| assert!(self.results.remove(key).is_some()));
        for chunk in turn.chunks {
            work += chunk.until - self.results.insert(chunk.key, chunk.until).unwrap_or(0);
        }
        assert!(work <= self.budget);
        let Some(plan) = self.scheduler.plan() else { return format!("{work}:") };
        assert!(plan.token_count() <= self.largest_step);
        for row in &plan.rows {
            let end = row.start + row.input.token_count();
            for index in MediaSpan::within(&row.media.spans, row.start..end) {
                let span = &row.media.spans[index];
                assert_eq!(self.results.get(&row.media.key(index)), Some(&span.work));
                assert!(!span.is_bidirectional || span.tokens.end <= end);
            }
        }
        let (line, draws) = (line(&plan), plan.rows.iter().filter(|row| row.samples).count());
        for progress in self.scheduler.commit(plan, &vec![Outcome::Token(1); draws]) {
            self.ended += usize::from(progress.end.is_some());
            self.cached_tokens = progress.cached_tokens;
        }
        format!("{work}: {line}")
    }

    fn finish(&mut self) -> Vec<String> {
        let mut lines = Vec::new();
        while self.scheduler.stats().running + self.scheduler.stats().waiting > 0 {
            lines.push(self.step());
            assert!(lines.len() < 50_000, "it does not end");
        }
        lines
    }

    /// Runs a request. Returns the prompt tokens that came from the cache, and the tokens
    /// that were encoded.
    fn ask(&mut self, submission: Submission) -> (usize, u64) {
        let before = self.scheduler.stats().encoded_tokens;
        self.scheduler.submit(submission).unwrap();
        self.finish();
        // A result is not dropped in the turn that reads it.
        self.step();
        (self.cached_tokens, self.scheduler.stats().encoded_tokens - before)
    }
}

fn image(content: u8, start: usize, tokens: usize, work: u64) -> MediaSpan {
    let tokens = start..start + tokens;
    MediaSpan { tokens, digest: [content; 32], work, grid: None, is_bidirectional: false }
}

#[test]
fn one_bidirectional_image_in_each_step_passes_the_budget_and_the_others_wait() {
    let config = SchedulerConfig { max_batch_tokens: 8, max_overrun_tokens: 19, ..plain() };
    let mut bench = Bench::new(config, 100, 0);
    for (tenant, name) in (0..).zip(['A', 'B']) {
        let media = vec![MediaSpan { is_bidirectional: true, ..image(1, 2, 20, 1) }];
        let plain = request(name, &text(1, 24), 1);
        bench.scheduler.submit(Submission { media, tenant: TenantId(tenant), ..plain }).unwrap();
    }
    assert_eq!(bench.finish(), ["2: A 0..22, B 0..2", "0: A 22..24?, B 2..22", "0: B 22..24?"]);
}

#[test]
fn a_stream_keeps_going_while_an_image_is_encoded_in_chunks() {
    let mut bench = Bench::new(SchedulerConfig { max_batch_tokens: 16, ..plain() }, 10, 0);
    bench.scheduler.submit(request('A', &text(1, 2), 6)).unwrap();
    let media = vec![image(1, 4, 20, 25)];
    bench.scheduler.submit(Submission { media, ..request('B', &text(2, 26), 1) }).unwrap();
    let expected = [
        "10: A 0..2?, B 0..4",
        "10: A 2?",
        "5: A 3?, B 4..19",
        "0: A 4?, B 19..26?",
        "0: A 5?",
        "0: A 6?",
    ];
    assert_eq!(bench.finish(), expected);
}

#[test]
fn tenants_take_turns_at_the_encoder() {
    let mut bench = Bench::new(plain(), 10, 0);
    for (tenant, name, work) in [(0, 'A', 1000), (0, 'B', 10), (1, 'C', 10)] {
        let media = vec![image(name as u8, 0, 4, work)];
        let submission =
            Submission { media, tenant: TenantId(tenant), ..request(name, &text(1, 5), 1) };
        bench.scheduler.submit(submission).unwrap();
    }
    assert_eq!(bench.finish()[..3], ["10:", "10: C 0..5?", "10:"]);
}

#[test]
fn images_that_were_begun_and_left_never_block_the_encoder() {
    let mut bench = Bench::new(plain(), 10, 0);
    for (tenant, [left, stays]) in (0..).zip([['A', 'a'], ['B', 'b'], ['C', 'c'], ['D', 'd']]) {
        for (name, media) in [
            (left, vec![image(1, 0, 4, 1000)]),
            (stays, vec![image(2, 0, 4, 10), image(1, 4, 4, 1000)]),
        ] {
            let submission =
                Submission { media, tenant: TenantId(tenant), ..request(name, &text(1, 9), 1) };
            bench.scheduler.submit(submission).unwrap();
        }
    }
    (0..4).for_each(|_| _ = bench.step());
    assert_eq!(bench.results.len(), 4);
    "ABCD".chars().for_each(|name| bench.scheduler.cancel(seq(name)));
    bench.finish();
    assert_eq!(bench.ended, 4);
}

#[test]
fn both_caches_go_by_an_images_content_and_its_tenant() {
    let mut bench = Bench::new(plain(), 100, 100);
    let showing = |name, topic, content| Submission {
        media: vec![image(content, 32, 40, 5)],
        ..request(name, &text(topic, 81), 1)
    };
    assert_eq!(bench.ask(showing('A', 1, 1)), (0, 40));
    assert_eq!(bench.ask(showing('B', 1, 1)), (80, 0));
    assert_eq!(bench.ask(showing('C', 1, 2)), (32, 40));
    assert_eq!(bench.ask(showing('D', 2, 1)), (0, 0));
    assert_eq!(bench.ask(Submission { tenant: TenantId(1), ..showing('E', 1, 1) }), (0, 40));
    // The cache holds two images, and this one was the least recently used.
    assert_eq!(bench.ask(showing('F', 3, 2)), (0, 40));
}

#[test]
fn mrope_positions_follow_a_grid_and_then_continue_from_it() {
    let grid = Some(Grid { origin: [2, 2, 2], columns: 3, next: 5 });
    let spans = [MediaSpan { grid, ..image(1, 2, 6, 1) }];
    let places = [1, 2, 4, 6, 8, 9].map(|position| MediaSpan::rope_position(&spans, position));
    assert_eq!(places, [[1; 3], [2; 3], [2, 2, 4], [2, 3, 3], [5; 3], [6; 3]]);
}

#[test]
fn every_request_ends_and_reads_only_finished_images_in_any_history() {
    let mut preemptions = 0;
    for seed in 0..450 {
        let rng = &mut Rng::seed_from_u64(seed);
        let mut config = every_model()[seed as usize % 4].clone();
        config.max_batch_tokens = pick(rng, &[1, 7, 64]);
        let is_bidirectional = seed >= 300;
        config.max_overrun_tokens = if is_bidirectional { 20 } else { 0 };
        config.pools.iter_mut().for_each(|pool| pool.blocks = 14);
        let mut bench = Bench::new(config, pick(rng, &[1, 10, 1000]), pick(rng, &[0, 30, 1000]));
        let mut cancelled = 0;
        for (count, name) in ('A'..='T').enumerate() {
            let (mut media, mut end) = (Vec::new(), 0);
            for _ in 0..rng.random_range(0..4) {
                let content = rng.random_range(1..8);
                let span = image(
                    content,
                    end + rng.random_range(0..3),
                    3 * content as usize,
                    7 * content as u64,
                );
                end = span.tokens.end;
                media.push(MediaSpan { is_bidirectional, ..span });
            }
            let plain = request(name, &vec![0; end + 2], rng.random_range(1..60));
            let tenant = TenantId(rng.random_range(0..6));
            bench.scheduler.submit(Submission { media, tenant, ..plain }).unwrap();
            if rng.random_bool(0.2) {
                bench.step();
                bench.scheduler.cancel(seq(name));
                let stats = bench.scheduler.stats();
                cancelled = count + 1 - bench.ended - stats.running - stats.waiting;
            }
        }
        bench.finish();
        assert_eq!(bench.ended + cancelled, 20, "seed {seed}");
        preemptions += bench.scheduler.stats().preemptions;
    }
    assert!(preemptions > 100, "only {preemptions} preemptions");
}
