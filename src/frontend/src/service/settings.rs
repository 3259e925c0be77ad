//! What the operator's flags add to each request.

use crate::request::{AdapterId, Chat, Format, ReplyOptions, SamplingOptions, THINKING_SWITCHES};
use crate::telemetry::ModelLabel;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The name that replies and `/v1/models` report.
    pub model_name: String,
    /// Whether the name is that of a table in the config file.
    pub is_in_config: bool,
    /// The names of the engine's adapters, in the order of their ids.
    pub adapters: Vec<String>,
    /// The adapter for a request with no `model`.
    pub default_adapter: Option<AdapterId>,
    /// The adapter for a request that names the model itself.
    pub base_adapter: Option<AdapterId>,
    /// Sampling defaults for requests. They override the model's own.
    pub sampling: SamplingOptions,
    /// No reply is longer, whatever its request asks.
    pub max_tokens: Option<usize>,
    /// Stop strings for a request that has none.
    pub stop: Vec<String>,
    /// If set, every request ignores EOS.
    pub ignore_eos: bool,
    /// The output format for a request that has none.
    pub format: Option<Format>,
    /// A chat's own variables override these, name by name.
    pub template_variables: serde_json::Map<String, serde_json::Value>,
}

impl Settings {
    pub fn label(&self) -> ModelLabel {
        ModelLabel { name: self.model_name.as_str().into(), is_on_all_series: self.is_in_config }
    }

    pub(super) fn apply_to(&self, mut options: ReplyOptions) -> ReplyOptions {
        options.sampling = options.sampling.or(self.sampling.clone());
        if options.without_logprobs {
            options.sampling.n_probs = None;
        }
        options.max_tokens = options.max_tokens.into_iter().chain(self.max_tokens).min();
        if options.stop.is_empty() {
            options.stop.clone_from(&self.stop);
        }
        options.ignore_eos |= self.ignore_eos;
        options.format = options.format.or_else(|| self.format.clone());
        options
    }

    pub(super) fn add_template_variables(&self, chat: &mut Chat) {
        // The request's switch outranks the server's, whichever name each has.
        let is_switch = |name: &String| THINKING_SWITCHES.contains(&name.as_str());
        let has_switch = chat.template_variables.keys().any(is_switch);
        for (name, value) in
            self.template_variables.iter().filter(|it| !has_switch || !is_switch(it.0))
        {
            chat.template_variables.entry(name).or_insert_with(|| value.clone());
        }
    }

    /// The registry has already refused a name that is neither an adapter's nor the model's.
    pub(super) fn adapter_for(&self, options: &ReplyOptions) -> Option<AdapterId> {
        let Some(name) = &options.model else { return self.default_adapter };
        self.adapters.iter().position(|it| it == name).map(AdapterId).or(self.base_adapter)
    }
}
