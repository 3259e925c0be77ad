//! Turns the texts of a call into validated token ids. All of it may be slow, so callers offload it.

use std::borrow::Cow;

use crate::request::{
    EmbedRequest, EmbeddingInput, Failure, PoolingOptions, PoolingParams, RerankRequest, TokenId,
};
use crate::service::prompt::Preprocessor;
use crate::text::{EncodeError, JoinedSegments};

/// The limits on one call. A query counts once for each document.
const MAX_TEXTS: usize = 2048;
const MAX_TOKENS: usize = 1 << 20;

pub struct PoolingInput {
    pub ids: Vec<TokenId>,
    pub params: PoolingParams,
}

impl Preprocessor {
    pub fn encode_inputs(&self, request: &EmbedRequest) -> Result<Vec<PoolingInput>, Failure> {
        let (tokenizer, limit) = (&self.text.tokenizer, self.limit(&request.options));
        let prompt = self.prompt(request.prompt_name.as_deref())?.unwrap_or_default();
        let encode = |text: &str| {
            let segment = tokenizer.encode_segment(&self.cased(prompt, text), limit)?;
            tokenizer.join_segments(segment, None, limit)
        };
        let ending = |ids: &[TokenId]| {
            ids.last().copied().filter(|&id| tokenizer.vocabulary().is_special(id))
        };
        let mut skipped_tokens = 0;
        if !self.text.pooling.includes_prompt && !prompt.is_empty() {
            let ids = encode("").map_err(|it| Failure::invalid("prompt_name", it.to_string()))?.ids;
            skipped_tokens = ids.len() - usize::from(ending(&ids).is_some());
        }
        self.encode_each("input", &request.inputs, &request.options, |input| match input {
            EmbeddingInput::Text(text) => Ok((encode(text)?, skipped_tokens)),
            EmbeddingInput::Tokens(ids) => {
                let (is_truncated, mut kept) =
                    (ids.len() > limit, ids[..limit.min(ids.len())].to_vec());
                if let Some((last, ending)) = kept.last_mut().zip(ending(ids)) {
                    *last = ending;
                }
                Ok((JoinedSegments { ids: kept, second_segment: None, is_truncated }, 0))
            }
        })
    }

    pub fn encode_pairs(&self, request: &RerankRequest) -> Result<Vec<PoolingInput>, Failure> {
        let RerankRequest { query, documents, instruction, options, .. } = request;
        let (tokenizer, limit) = (&self.text.tokenizer, self.limit(options));
        let invalid = |field| move |error: EncodeError| Failure::invalid(field, error.to_string());
        let instruction = instruction.as_deref().or(self.prompt(None)?).filter(|it| !it.is_empty());
        if let Some(template) = &self.text.pooling.score_template {
            let instruction = instruction.map(|it| tokenizer.start_of(it, limit)).transpose();
            let instruction = instruction.map_err(invalid("instruction"))?;
            let query = tokenizer.start_of(query, limit).map_err(invalid("query"))?;
            let bare = template.encode(tokenizer, instruction, [query, ""], limit);
            if bare.map_err(invalid("query"))?.ids.len() >= limit {
                let problem = format!("leaves a document no room in the limit of {limit} tokens");
                return Err(Failure::invalid("query", problem));
            }
            return self.encode_each("documents", documents, options, |document| {
                let texts = [query, tokenizer.start_of(document, limit)?];
                Ok((template.encode(tokenizer, instruction, texts, limit)?, 0))
            });
        }
        let query = self.cased(instruction.unwrap_or_default(), query);
        let query = tokenizer.encode_segment(&query, limit).map_err(invalid("query"))?;
        self.encode_each("documents", documents, options, |document| {
            let document = tokenizer.encode_segment(&self.cased("", document), limit)?;
            Ok((tokenizer.join_segments(query.clone(), Some(document), limit)?, 0))
        })
    }

    /// `encode` also gives how many tokens the pooling skips.
    fn encode_each<Item>(
        &self,
        field: &str,
        items: &[Item],
        options: &PoolingOptions,
        encode: impl Fn(&Item) -> Result<(JoinedSegments, usize), EncodeError>,
    ) -> Result<Vec<PoolingInput>, Failure> {
        if !(1..=MAX_TEXTS).contains(&items.len()) {
            let problem = format!("must have from 1 to {MAX_TEXTS} items, not {}", items.len());
            return Err(Failure::invalid(field, problem));
        }
        let (mut inputs, mut tokens) = (Vec::with_capacity(items.len()), 0);
        for (index, item) in items.iter().enumerate() {
            let invalid = |problem| Failure::invalid(format!("{field}[{index}]"), problem);
            let (joined, skipped_tokens) = encode(item).map_err(|it| invalid(it.to_string()))?;
            self.check_text(&joined, options).map_err(invalid)?;
            let JoinedSegments { ids, second_segment, .. } = joined;
            tokens += ids.len();
            if tokens > MAX_TOKENS {
                let problem = format!("has more than {MAX_TOKENS} tokens in all; send it in parts");
                return Err(Failure::invalid(field, problem));
            }
            inputs.push(PoolingInput {
                ids,
                params: PoolingParams { skipped_tokens, second_segment },
            });
        }
        Ok(inputs)
    }

    fn check_text(&self, text: &JoinedSegments, options: &PoolingOptions) -> Result<(), String> {
        let limit = self.limit(options);
        if text.is_truncated && options.truncate_to.is_none() {
            Err(format!(
                "is longer than the limit of {limit} tokens; set `truncate` to have it cut"
            ))
        } else if text.ids.len() > limit {
            Err(format!("cannot be cut to {limit} tokens, since the model adds {}", text.ids.len()))
        } else if text.ids.is_empty() {
            Err("must not be empty".into())
        } else {
            self.check_ids(&text.ids)
        }
    }

    fn limit(&self, options: &PoolingOptions) -> usize {
        self.limits.max_sequence_tokens.min(options.truncate_to.unwrap_or(usize::MAX))
    }

    /// The model's prompt of this name, or else its default one.
    fn prompt(&self, name: Option<&str>) -> Result<Option<&str>, Failure> {
        let settings = &self.text.pooling.text;
        let Some(name) = name.or(settings.default_prompt_name.as_deref()) else { return Ok(None) };
        settings.prompts.get(name).map(|it| Some(it.as_str())).ok_or_else(|| {
            let known = Vec::from_iter(settings.prompts.keys());
            Failure::invalid(
                "prompt_name",
                format!("must be one of this model's prompts: {known:?}"),
            )
        })
    }

    fn cased<'a>(&self, prompt: &str, text: &'a str) -> Cow<'a, str> {
        let whole =
            if prompt.is_empty() { Cow::from(text) } else { [prompt, text].concat().into() };
        if self.text.pooling.text.lowercases { whole.to_lowercase().into() } else { whole }
    }
}
