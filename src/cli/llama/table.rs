//! What each flag of llama-server means here.
//!
//! A row has a flag's spellings, `_` for each value (`?` if it is an optional on or off), and
//! `$NAME` for the variable `LLAMA_ARG_NAME`. Rows are separated by `|`, and `*` ends a prefix.
//! The first match counts. A flag that slabserve defines outranks a row that ignores or refuses it.

use super::is_off;

#[derive(Clone, Copy)]
pub enum Treatment {
    /// Passed on as the slabserve flag with the row's first long spelling.
    Same,
    /// Like `Same`, but a value of 0 or less asks for the default.
    SameOrAutomatic,
    Renamed(&'static str),
    /// Gives slabserve's flag and its value, or nothing if the value asks for the default.
    Rewritten(fn(&str) -> Option<(&'static str, String)>),
    /// Ignored, because the flag changes neither answers nor security.
    Ignored,
    /// Ignored if its value is one of these, which ask for what slabserve does anyway.
    RefusedUnless(&'static [&'static str], &'static str),
    Refused(&'static str),
}

use Treatment::*;

const SAMPLER_ORDER: &[&str] =
    &["penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature", "edskypmxt"];

pub const TABLE: &[(Treatment, &str)] = &[
    (
        Same,
        "-m --model _ $MODEL | -a --alias _ $ALIAS | --host _ $HOST | --port _ $PORT
         | -hff --hf-file _ $HF_FILE
         | --offline $OFFLINE | --temperature --temp _ $TEMPERATURE | --top-k _ $TOP_K
         | --top-p _ $TOP_P | --min-p _ $MIN_P | --repeat-penalty _ $REPEAT_PENALTY
         | --presence-penalty _ $PRESENCE_PENALTY | --frequency-penalty _ $FREQUENCY_PENALTY
         | -jf --json-schema-file _ | -sys --system --system-prompt _
         | --chat-template _ $CHAT_TEMPLATE | --chat-template-file _ $CHAT_TEMPLATE_FILE
         | --chat-template-kwargs _ $CHAT_TEMPLATE_KWARGS
         | --draft-model -md --model-draft --spec-draft-model _ $SPEC_DRAFT_MODEL $MODEL_DRAFT
         | --draft-max --draft --draft-n --spec-draft-n-max _ $SPEC_DRAFT_N_MAX $DRAFT_MAX
         | --api-key _ $LLAMA_API_KEY | --api-key-file _ $API_KEY_FILE",
    ),
    (
        SameOrAutomatic,
        "-t --threads _ $THREADS | -c --ctx-size _ $CTX_SIZE | -b --batch-size _ $BATCH
         | -np --parallel --n-parallel _ $N_PARALLEL | --image-min-tokens _ $IMAGE_MIN_TOKENS
         | --image-max-tokens _ $IMAGE_MAX_TOKENS",
    ),
    (Renamed("--ctx-size"), "--kv-unified-per-slot _ $KV_UNIFIED_PER_SLOT"),
    (Renamed("--no-prefix-cache"), "--no-cache-prompt $NO_CACHE_PROMPT"),
    (Renamed("--no-vision"), "--no-mmproj --no-mmproj-auto"),
    (Renamed("--stop"), "-r --reverse-prompt _"),
    (Renamed("--tls-key"), "--ssl-key-file _ $SSL_KEY_FILE"),
    (Renamed("--tls-cert"), "--ssl-cert-file _ $SSL_CERT_FILE"),
    (Renamed("--cors-origin"), "--cors-origins _ $CORS_ORIGINS"),
    (Renamed("--help"), "--usage"),
    (Renamed("--model"), "-hf -hfr --hf-repo _ $HF_REPO"),
    (
        Renamed("--draft-model"),
        "-hfd -hfrd --hf-repo-draft --spec-draft-hf _ $SPEC_DRAFT_HF_REPO $HFD_REPO",
    ),
    (Rewritten(spec_type), "--spec-type _ $SPEC_TYPE"),
    (Rewritten(|_| spec_type("ngram")), "--spec-default"),
    (Rewritten(reply_cap), "-n --predict --n-predict _ $N_PREDICT"),
    (Rewritten(device), "-dev --device _ $DEVICE"),
    (Rewritten(cache_type), "-ctk --cache-type-k _ $CACHE_TYPE_K | -ctv --cache-type-v _ $CACHE_TYPE_V"),
    (Rewritten(thinking), "-rea --reasoning _ $REASONING"),
    (Rewritten(effort), "--reasoning-effort _ $REASONING_EFFORT"),
    (
        Refused("give -m a GGUF file, a folder or a hub id, such as org/name:Q4_K_M"),
        "-mu --model-url _ $MODEL_URL | --ple --shard _ $SHARD
         | -dr --docker-repo _ $DOCKER_REPO | --embd-gemma-default | --fim-qwen-* | --gpt-oss-*
         | --vision-gemma-*",
    ),
    (Refused("set HF_TOKEN instead"), "-hft --hf-token _"),
    (
        Refused("change the model's config.json instead"),
        "--rope-scaling _ $ROPE_SCALING_TYPE | --rope-scale _ $ROPE_SCALE
         | --rope-freq-base _ $ROPE_FREQ_BASE | --rope-freq-scale _ $ROPE_FREQ_SCALE
         | --yarn-orig-ctx _ $YARN_ORIG_CTX | --yarn-ext-factor _ $YARN_EXT_FACTOR
         | --yarn-attn-factor _ $YARN_ATTN_FACTOR | --yarn-beta-slow _ $YARN_BETA_SLOW
         | --yarn-beta-fast _ $YARN_BETA_FAST | --override-kv _",
    ),
    (
        RefusedUnless(
            SAMPLER_ORDER,
            "the order is always penalties, dry, top_n_sigma, top_k, typ_p, top_p, min_p, xtc, \
             temperature. Leave this out, and turn a sampler off with its own flag",
        ),
        "--samplers _ | --sampler-seq --sampling-seq _",
    ),
    (RefusedUnless(&["0"], "there is no dynamic temperature"), "--dynatemp-range _"),
    (RefusedUnless(&["-1"], "there is no adaptive-p sampler"), "--adaptive-target _"),
    (
        RefusedUnless(&["auto", "deepseek"], "reasoning always has a field of its own"),
        "--reasoning-format _ $THINK",
    ),
    (
        RefusedUnless(&["-1"], "use --reasoning off, or -n to cap the whole reply"),
        "--reasoning-budget _ $THINK_BUDGET",
    ),
    (
        Refused("the template decides, so use --chat-template-kwargs"),
        "--reasoning-preserve | --no-reasoning-preserve $NO_REASONING_PRESERVE",
    ),
    (Refused("a reply ends when the context is full"), "--context-shift $CONTEXT_SHIFT"),
    (Refused("a request asks for it, with continue_final_message"), "--prefill-assistant"),
    (
        Refused("ignoring it would change the replies"),
        "-sp --special | --skip-chat-parsing $SKIP_CHAT_PARSING | --control-vector _
         | --control-vector-scaled _ | --control-vector-layer-range _ _
         | --spec-synth-len _ $SPEC_SYNTH_LEN | --spec-synth-rates _ $SPEC_SYNTH_RATES",
    ),
    (
        Refused("a model's files say whether it embeds or reranks, so leave this out"),
        "--embedding --embeddings $EMBEDDINGS | --rerank --reranking $RERANKING",
    ),
    (
        Refused("slabserve has no speech and only the usual paths; --config serves several models"),
        "--tts-* _
         | --models-preset _ $MODELS_PRESET | --api-prefix _ $API_PREFIX | --connect $CONNECT",
    ),
    (
        Refused("clients run their own tools"),
        "--tools _ $TOOLS | -ag --agent $AGENT | --mcp-servers-config _ $MCP_SERVERS_CONFIG
         | --mcp-servers-json _ $MCP_SERVERS_JSON",
    ),
    (Refused("see slabserve --help"), "-cl --cache-list | --list-devices | --completion-bash"),
    // Where the weights and the work go.
    (
        Ignored,
        "-ngl --gpu-layers --n-gpu-layers -sm --split-mode -ts --tensor-split -mg --main-gpu -ot
         --override-tensor -ncmoe --n-cpu-moe -ncffn --n-cpu-ffn --moe-cache-* --rpc --numa -lm
         --load-mode -lzm --lazy-mode -fitt --fit-target -fitc --fit-ctx -tb --threads-batch -C -Cr
         -Cb -Crb --cpu-mask* --cpu-range* --cpu-strict* --prio* --poll* -ub --ubatch-size
         --threads-http _
         | -fa --flash-attn -fit --fit ?
         | -kvo --kv-offload -nkvo --no-kv-offload --repack -nr --no-repack --no-host -cmoe --cpu-moe
         --op-offload --no-op-offload --mlock --mmap --no-mmap -dio --direct-io --no-direct-io
         --check-tensors --warmup --no-warmup -cb --cont-batching -nocb --no-cont-batching -bs
         --backend-sampling",
    ),
    // The KV cache.
    (
        Ignored,
        "--cache-type-* -ctxcp --ctx-checkpoints --swa-checkpoints -cms
         --checkpoint-min-step -cram --cache-ram --cache-reuse -sps --slot-prompt-similarity
         --slot-save-path -dt --defrag-thold --keep _
         | --swa-full -kvu --kv-unified -no-kvu --no-kv-unified --cache-idle-slots
         --no-cache-idle-slots --cache-prompt --no-context-shift",
    ),
    // Speculative decoding settings.
    (
        Ignored,
        "--spec-draft-cpu-moe -cmoed --cpu-moe-draft --spec-draft-backend-sampling
         --no-spec-draft-backend-sampling
         | --spec-* --draft-* -ctkd -ctvd -td
         --threads-draft -tbd --threads-batch-draft -Cd -Crd -Cbd -otd --override-tensor-draft
         -ncmoed --n-cpu-moe-draft -devd --device-draft -ngld --gpu-layers-draft
         --n-gpu-layers-draft -cd --ctx-size-draft -lcs -lcd --lookup-cache-* _",
    ),
    // Logs.
    (
        Ignored,
        "--log-file -lv --verbosity --log-verbosity --log-prompts-dir _ | --log-colors ?
         | -v --verbose --log-verbose --log-disable --log-jsonl --log-prefix --log-timestamps
         --no-log-* --perf --no-perf",
    ),
    // Flags for what slabserve always does, and settings of absent or refused features.
    (
        Ignored,
        "--jinja --no-jinja -e --escape --no-escape --metrics --props --slots --no-slots --ui --webui
         --no-ui --no-webui --ui-mcp-* --webui-mcp-* --no-ui-mcp-proxy --no-webui-mcp-proxy -no-ag
         --no-agent --allow-unauthenticated-tools --cors-credentials --no-cors-credentials
         --reuse-port --mmproj-auto --mmproj-offload --no-mmproj* --media-allow-private-urls
         --models-autoload --no-models-autoload --spm-infill --no-skip-chat-parsing
         --no-prefill-assistant
         | -to --timeout --sse-ping-interval --sleep-idle-seconds --tags --path --cors-* --ui-config*
         --webui-config* --tools-runtime --connect-code -mm -mmu -mmdev --mmproj* --image-* --video-*
         --mtmd-batch-max-tokens --models-max --models-memory-margin --pooling
         --embd-normalize --dynatemp-exp --adaptive-decay --reasoning-budget-message _",
    ),
];

/// Every n-gram type maps to `ngram`. A draft model needs no type, and draft heads are not used.
fn spec_type(list: &str) -> Option<(&'static str, String)> {
    let is_ngram = |kind: &str| kind == "ngram" || kind.starts_with("ngram-");
    let is_known = |kind: &str| is_ngram(kind) || kind == "none" || kind.starts_with("draft");
    let ours = match list.split(',').find(|kind| !is_known(kind)) {
        Some(mistake) => mistake,
        None if list.split(',').any(is_ngram) => "ngram",
        None => "none",
    };
    Some(("--spec-type", ours.into()))
}

/// -2 is "until the context is full", as is -1 here.
fn reply_cap(tokens: &str) -> Option<(&'static str, String)> {
    Some(("--n-predict", if tokens == "-2" { "-1" } else { tokens }.into()))
}

/// Any card but the first is left for clap to refuse, because the model would run on the first.
fn device(name: &str) -> Option<(&'static str, String)> {
    let ours = match name {
        "none" => "cpu",
        "CUDA0" | "MTL0" | "Metal" | "cuda" => "gpu",
        _ => name,
    };
    Some(("--device", ours.into()))
}

/// Maps a KV cache type to the nearest supported one that is at least as precise.
fn cache_type(name: &str) -> Option<(&'static str, String)> {
    let ours = match name {
        "f32" | "f16" | "bf16" => "auto",
        "q8_0" | "q5_0" | "q5_1" => "q8",
        "q4_0" | "q4_1" | "iq4_nl" => "q4",
        _ => name,
    };
    Some(("--kv-cache-type", ours.into()))
}

fn thinking(switch: &str) -> Option<(&'static str, String)> {
    let variables = serde_json::json!({"enable_thinking": !is_off(switch)});
    (!["auto", "-1"].contains(&switch)).then(|| ("--chat-template-kwargs", variables.to_string()))
}

fn effort(level: &str) -> Option<(&'static str, String)> {
    let variables = serde_json::json!({"reasoning_effort": level});
    (level != "default").then(|| ("--chat-template-kwargs", variables.to_string()))
}
