//! What vLLM's flags mean here, in the notation of `table.rs`. Those that differ only in name, such
//! as `--max-model-len`, are mostly aliases of slabserve's own.

use super::table::Treatment::{self, *};

pub const TABLE: &[(Treatment, &str)] = &[
    (Renamed("--kv-cache-type"), "--kv-cache-dtype _"),
    (Renamed("--kv-memory"), "--kv-cache-memory-bytes _"),
    (Renamed("--models-dir"), "--download-dir _"),
    (Renamed("--tls-cert"), "--ssl-certfile _"),
    (Renamed("--tls-key"), "--ssl-keyfile _"),
    (Renamed("--chat-template-kwargs"), "--default-chat-template-kwargs _"),
    (
        RefusedUnless(
            &["1"],
            "a process uses one device, so run one for each card behind a router",
        ),
        "-tp --tensor-parallel-size _ | -pp --pipeline-parallel-size _ | -dp --data-parallel-size _",
    ),
    (
        RefusedUnless(&["auto"], "a model runs in its checkpoint's type, so leave this out"),
        "--dtype _",
    ),
    (
        Refused("a quantised checkpoint needs no flag, and --quantize quantises any other"),
        "-q --quantization _",
    ),
    (
        RefusedUnless(&["auto", "safetensors", "gguf"], "--random-weights makes dummy weights"),
        "--load-format _",
    ),
    (
        RefusedUnless(&["0"], "the weights must fit the device, so try --quantize"),
        "--cpu-offload-gb _",
    ),
    (Refused("give --lora NAME=DIR for each adapter"), "--lora-modules _"),
    (Refused("use --draft-model MODEL or --spec-type ngram"), "--speculative-config _"),
    (Refused("give --cors-origin for each origin"), "--allowed-origins _"),
    (Refused("give --otlp-endpoint the collector's base URL"), "--otlp-traces-endpoint _"),
    (Refused("change the files in the model's folder instead"), "--hf-overrides _ | --tokenizer _"),
    (
        RefusedUnless(&["auto"], "set defaults with flags such as --temperature"),
        "--generation-config _ | --override-generation-config _",
    ),
    (
        Refused("use --image-max-tokens, --image-min-tokens or --no-vision"),
        "--limit-mm-per-prompt _ | --mm-processor-kwargs _",
    ),
    (
        RefusedUnless(&["auto"], "a model's files say what it does, so leave this out"),
        "--task _ | --runner _ | --convert _",
    ),
    // Flags for what slabserve always does, works out by itself or never needs.
    (
        Ignored,
        "--enable-prefix-caching --enable-chunked-prefill --enable-auto-tool-choice --enable-lora
         --enable-prompt-tokens-details --async-scheduling --enforce-eager --trust-remote-code
         --disable-log-requests --no-enable-log-requests --disable-log-stats
         --disable-uvicorn-access-log --disable-custom-all-reduce
         | --tool-call-parser --reasoning-parser --tokenizer-mode --block-size --swap-space
         --max-loras --max-cpu-loras --max-lora-rank --attention-backend --compilation-config
         --distributed-executor-backend --uvicorn-log-level _",
    ),
];
