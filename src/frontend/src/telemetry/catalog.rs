//! The name, help text and buckets of every metric. Dashboards depend on these names.

pub const SLAB_BLOCKS: &str = "slabserve_kv_slab_blocks";
pub const SLAB_OCCUPANCY: &str = "slabserve_kv_slab_occupancy_ratio";
pub const STATE_SLOTS: &str = "slabserve_state_slots";
pub const POOL_PRESSURE: &str = "slabserve_pool_pressure_ratio";
pub const RUNNING: &str = "slabserve_requests_running";
pub const WAITING: &str = "slabserve_requests_waiting";
pub const TIER_BYTES: &str = "slabserve_cache_tier_bytes";
pub const TIER_LIMIT: &str = "slabserve_cache_tier_limit_bytes";

pub const GAUGES: [(&str, &str); 8] = [
    (SLAB_BLOCKS, "Blocks of the KV pool, by state."),
    (SLAB_OCCUPANCY, "Active blocks as a share of the KV pool."),
    (STATE_SLOTS, "Slots of recurrent state, by state."),
    (POOL_PRESSURE, "The active share of the blocks or of the slots, whichever is larger."),
    (RUNNING, "Requests that the engine is stepping."),
    (WAITING, "Requests that are arriving, being prepared or in the queue."),
    (TIER_BYTES, "What a tier of the prefix cache holds."),
    (TIER_LIMIT, "The most that a tier of the prefix cache may hold."),
];

pub const REQUESTS: &str = "slabserve_requests_total";
pub const PROMPT_TOKENS: &str = "slabserve_prompt_tokens_total";
pub const GENERATED_TOKENS: &str = "slabserve_generated_tokens_total";
pub const PREEMPTIONS: &str = "slabserve_preemptions_total";
pub const ENCODED_TOKENS: &str = "slabserve_encoded_picture_tokens_total";
pub const STEPS: &str = "slabserve_steps_total";
pub const CACHE_HIT_TOKENS: &str = "slabserve_prefix_cache_hit_tokens_total";
pub const UNSNAPSHOTTED_TOKENS: &str = "slabserve_prefix_cache_uncheckpointed_tokens_total";
pub const SPEC_ACCEPTED_TOKENS: &str = "slabserve_spec_accepted_tokens_total";
pub const SPEC_DRAFTED_TOKENS: &str = "slabserve_spec_drafted_tokens_total";
pub const KERNEL_FALLBACKS: &str = "slabserve_kernel_fallbacks_total";
pub const UNAUTHORIZED: &str = "slabserve_unauthorized_total";
pub const DROPPED_LOG_LINES: &str = "slabserve_log_lines_dropped_total";
pub const TIER_HIT_TOKENS: &str = "slabserve_cache_tier_hit_tokens_total";
pub const TIER_LOADED_BYTES: &str = "slabserve_cache_tier_loaded_bytes_total";
pub const TIER_STORED_BYTES: &str = "slabserve_cache_tier_stored_bytes_total";
pub const TIER_FAULTS: &str = "slabserve_cache_tier_faults_total";

pub const COUNTERS: [(&str, &str); 17] = [
    (REQUESTS, "Requests that have ended, by outcome."),
    (PROMPT_TOKENS, "Prompt tokens of accepted requests."),
    (GENERATED_TOKENS, "Tokens of replies."),
    (PREEMPTIONS, "Times that a running request gave up its blocks."),
    (ENCODED_TOKENS, "Tokens that the vision encoder has made of images and video."),
    (STEPS, "Forward passes."),
    (CACHE_HIT_TOKENS, "Prompt tokens taken from the prefix cache."),
    (UNSNAPSHOTTED_TOKENS, "Tokens whose KV was cached, but recomputed for want of a snapshot."),
    (SPEC_ACCEPTED_TOKENS, "Draft tokens that were accepted."),
    (SPEC_DRAFTED_TOKENS, "Draft tokens that the model verified."),
    (KERNEL_FALLBACKS, "Metal kernels that failed their check, and gave way to portable ones."),
    (UNAUTHORIZED, "Calls that were refused for want of a valid key."),
    (DROPPED_LOG_LINES, "Log lines that were lost because stderr was closed or not read."),
    (TIER_HIT_TOKENS, "Tokens that a load from a tier saved computing."),
    (TIER_LOADED_BYTES, "Bytes that were loaded from a tier."),
    (TIER_STORED_BYTES, "Bytes that were stored in a tier."),
    (TIER_FAULTS, "Loads that were given up and entries that were not stored, by kind."),
];

pub const FIRST_TOKEN_TIME: &str = "slabserve_time_to_first_token_seconds";
pub const INTER_TOKEN_TIME: &str = "slabserve_inter_token_seconds";
pub const QUEUE_TIME: &str = "slabserve_queue_seconds";
pub const TOTAL_TIME: &str = "slabserve_request_duration_seconds";
pub const STEP_TOKENS: &str = "slabserve_step_tokens";
pub const TIER_LOAD_TIME: &str = "slabserve_cache_tier_load_seconds";
pub const TIER_STORE_TIME: &str = "slabserve_cache_tier_store_seconds";

/// The histograms that have the labels `tenant` and `model`.
pub const LATENCIES: [&str; 4] = [FIRST_TOKEN_TIME, INTER_TOKEN_TIME, QUEUE_TIME, TOTAL_TIME];

pub const HISTOGRAMS: [(&str, &str, &[f64]); 7] = [
    (FIRST_TOKEN_TIME, "Time from a request's arrival to its first token.", WAIT_BUCKETS),
    (INTER_TOKEN_TIME, "Time between two tokens of a reply.", GAP_BUCKETS),
    (QUEUE_TIME, "Time from joining the queue to the first step.", WAIT_BUCKETS),
    (TOTAL_TIME, "Time from an accepted request's arrival to its end.", WAIT_BUCKETS),
    (STEP_TOKENS, "Tokens in one forward pass.", SIZE_BUCKETS),
    (TIER_LOAD_TIME, "Time that a request waited for its load from a tier.", WAIT_BUCKETS),
    (TIER_STORE_TIME, "Time for a batch to reach the host, or an entry the disk.", GAP_BUCKETS),
];

const WAIT_BUCKETS: &[f64] = &[
    0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 600.0,
];
const GAP_BUCKETS: &[f64] =
    &[0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1.0, 5.0];
const SIZE_BUCKETS: &[f64] =
    &[1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0, 512.0, 1024.0, 2048.0, 4096.0, 8192.0];
