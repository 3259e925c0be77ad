//! Embeds and reranks. Each text is a request to the engine, whose result is pooled.

mod inputs;
#[cfg(test)]
mod tests;

use std::mem;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use inputs::PoolingInput;
use tokio::time::{sleep, timeout};

use super::admission::max_running;
use super::cache_scope::cache_scope;
use super::prompt::Preprocessor;
use super::usage::Account;
use super::{Caller, Service};
use crate::request::{
    EmbedRequest, Failure, Pooled, PoolingOptions, Ranked, Request, RerankRequest, Sampling,
    ServiceClass, Task, TokenEvent, TokenStream, Usage,
};
use crate::telemetry::RequestMeter;

/// A call that has begun does not fail on a full queue, but tries again this often.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

impl Service {
    /// One vector for each input, in order. Dropping the future cancels the call.
    pub async fn embed(
        &self,
        caller: &Caller,
        request: EmbedRequest,
    ) -> Result<Pooled<Vec<f32>>, Failure> {
        let (settings, size) = (&self.text().pooling, self.limits().pooled_size);
        let (asked, options) = (request.dimensions, request.options.clone());
        let encode = move |preprocessor: &Preprocessor| match asked {
            Some(asked) if !(1..=size).contains(&asked) => Err(Failure::invalid(
                "dimensions",
                format!("must be from 1 to {size}, not {asked}"),
            )),
            _ => preprocessor.encode_inputs(&request),
        };
        let mut pooled = self.pool(caller, Task::Embed, &options, encode).await?;
        for vector in &mut pooled.items {
            vector.truncate(
                asked.or(settings.text.truncate_dim.map(NonZeroUsize::get)).unwrap_or(size),
            );
            if settings.normalizes {
                normalize(vector);
            }
        }
        Ok(pooled)
    }

    /// The documents, best first. Equal scores keep their order.
    pub async fn rerank(
        &self,
        caller: &Caller,
        request: RerankRequest,
    ) -> Result<Pooled<Ranked>, Failure> {
        let (top_n, options) = (request.top_n.unwrap_or(usize::MAX), request.options.clone());
        let encode = move |preprocessor: &Preprocessor| preprocessor.encode_pairs(&request);
        let Pooled { items, usage } = self.pool(caller, Task::Score, &options, encode).await?;
        // Logits tell apart what the sigmoid rounds to 1.
        let mut logits = Vec::from_iter(items.iter().map(|values| values[0]).enumerate());
        logits.sort_by(|one, other| other.1.total_cmp(&one.1));
        let rank =
            |(index, logit): (usize, f32)| Ranked { index, score: 1.0 / (1.0 + (-logit).exp()) };
        Ok(Pooled { items: logits.into_iter().take(top_n).map(rank).collect(), usage })
    }

    /// A call counts as one request, however many texts it has.
    async fn pool(
        &self,
        caller: &Caller,
        task: Task,
        options: &PoolingOptions,
        encode: impl FnOnce(&Preprocessor) -> Result<Vec<PoolingInput>, Failure> + Send + 'static,
    ) -> Result<Pooled<Vec<f32>>, Failure> {
        let mut meter = self.start_meter(caller, Instant::now());
        let call = async {
            self.check_ready_for(task)?;
            let (template, preprocessor) =
                (blank_request(caller, options)?, self.preprocessor.clone());
            let inputs = caller.offload(move || encode(&preprocessor)).await?;
            caller.admission.return_permit();
            self.run_in_parts(caller, &template, &inputs, &mut meter).await
        };
        let pooled = self.request_guard().guard(call).await.flatten();
        caller.admission.release();
        match &pooled {
            Ok(_) => meter.completed(),
            Err(failure) => meter.failed(failure),
        }
        pooled
    }

    /// A call may have more texts than the queue has room for. So the engine gets as many as it can run
    /// at once, and one more such part to go on with.
    async fn run_in_parts(
        &self,
        caller: &Caller,
        template: &Request,
        inputs: &[PoolingInput],
        meter: &mut RequestMeter,
    ) -> Result<Pooled<Vec<f32>>, Failure> {
        let requests = |part: &[PoolingInput]| {
            let request = |PoolingInput { ids, params }: &PoolingInput| Request {
                prompt: ids.clone(),
                pooling: Some(*params),
                ..template.clone()
            };
            Vec::from_iter(part.iter().map(request))
        };
        let tokens = |part: &[PoolingInput]| part.iter().map(|input| input.ids.len()).sum();
        // A part is admitted whole, so on a busy model all of it has to be allowed to wait.
        let may_wait = caller.tenant.share.max_waiting.max(1);
        let mut parts = inputs.chunks(max_running(&caller.tenant, self.limits()).min(may_wait));
        let first = parts.next().unwrap_or_default();
        let mut running = self.engine.submit_all(requests(first)).await?;
        let account = Account::open(caller.tenant.clone(), self.model_name());
        account.add_prompt(tokens(first));
        let usage = Usage { prompt_tokens: tokens(inputs), ..Usage::default() };
        meter.accepted(usage);

        let mut pooled = Pooled { items: Vec::with_capacity(inputs.len()), usage };
        for part in parts {
            let next = match self.engine.submit_all(requests(part)).await {
                // Each try costs the tenant its share for the texts that did fit, so this call's own
                // places must all be free before the next.
                Err(failure) if failure.is_full_queue() => {
                    collect(mem::take(&mut running), &mut pooled).await?;
                    self.submit_when_there_is_room(template.class, || requests(part)).await?
                }
                submitted => submitted?,
            };
            account.add_prompt(tokens(part));
            collect(mem::replace(&mut running, next), &mut pooled).await?;
        }
        caller.admission.release();
        collect(running, &mut pooled).await?;
        account.add_cached(pooled.usage.cached_tokens);
        meter.started(pooled.usage);
        Ok(pooled)
    }

    async fn submit_when_there_is_room(
        &self,
        class: ServiceClass,
        requests: impl Fn() -> Vec<Request>,
    ) -> Result<Vec<TokenStream>, Failure> {
        let submit = async {
            loop {
                match self.engine.submit_all(requests()).await {
                    Err(failure) if failure.is_full_queue() => sleep(RETRY_INTERVAL).await,
                    submitted => return submitted,
                }
            }
        };
        // Background work is meant to wait.
        if class == ServiceClass::Background {
            return submit.await;
        }
        let limit = self.limits().queue_timeout;
        timeout(limit, submit).await.map_err(|_| Failure::waited_too_long(limit, "for its turn"))?
    }
}

/// All that the call's requests have in common.
fn blank_request(caller: &Caller, options: &PoolingOptions) -> Result<Request, Failure> {
    Ok(Request {
        tenant: caller.tenant.id,
        share: caller.tenant.share,
        class: caller.tenant.class.max(options.class),
        priority: options.priority,
        cache_scope: cache_scope(caller, options.cache_salt.as_deref())?,
        adapter: None,
        prompt: Vec::new(),
        images: Vec::new(),
        branch_points: Vec::new(),
        prompt_logprobs: false,
        max_tokens: 0,
        pooling: None,
        stop_tokens: Vec::new(),
        sampling: Sampling::resolve(&Default::default())?,
        choice: 0,
        logits_processors: Default::default(),
    })
}

async fn collect(streams: Vec<TokenStream>, pooled: &mut Pooled<Vec<f32>>) -> Result<(), Failure> {
    for mut events in streams {
        loop {
            match events.next().await {
                Some(TokenEvent::Started { cached_tokens, .. }) => {
                    pooled.usage.cached_tokens += cached_tokens
                }
                Some(TokenEvent::Pooled(values)) => break pooled.items.push(values),
                Some(TokenEvent::Failed(failure)) => return Err(failure),
                _ => return Err(Failure::engine_stopped()),
            }
        }
    }
    Ok(())
}

/// A vector of zeros stays as it is.
fn normalize(vector: &mut [f32]) {
    let length = vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    vector.iter_mut().for_each(|value| *value = (f64::from(*value) / length.max(1e-12)) as f32);
}
