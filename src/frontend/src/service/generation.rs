//! Turns a call's prompts into replies.

use std::time::Instant;

use super::admission::submit_together;
use super::offload::WorkKind;
use super::prepare::prepare;
use super::reply::Accepted;
use super::{Caller, Reply, Service, readers};
use crate::request::{Failure, Prompt, ReplyOptions, Task};
use crate::telemetry::RequestMeter;

impl Service {
    /// Generates for an API that returns only one reply: more choices are refused, and `--n` is not
    /// applied.
    pub async fn generate(
        &self,
        caller: &Caller,
        prompt: Prompt,
        options: &ReplyOptions,
    ) -> Result<Reply, Failure> {
        let mut options = options.clone();
        if options.sampling.n.replace(1).is_some_and(|choices| choices != 1) {
            return Err(Failure::invalid("n", "must be 1 here"));
        }
        Ok(self.generate_all(caller, vec![prompt], &options).await?.remove(0))
    }

    /// A reply for each choice of the first prompt, then of the next; or one refusal for them all.
    /// Resolves once they are queued. Dropping the future or a reply cancels it.
    ///
    /// The replies must be read concurrently, because one that found the queue full joins it only
    /// while it is being read.
    pub async fn generate_all(
        &self,
        caller: &Caller,
        prompts: Vec<Prompt>,
        options: &ReplyOptions,
    ) -> Result<Vec<Reply>, Failure> {
        let (Caller { tenant, origin, .. }, arrived) = (caller, Instant::now());
        let start_meter = || RequestMeter::start(tenant.name.clone(), origin.clone(), arrived);
        let mut meters: Vec<_> = prompts.iter().map(|_| start_meter()).collect();
        let admit = || self.lifecycle.admit(self.engine.clone());
        // This guard is held until every reply has its own, so that a drain never sees a gap.
        let mut request_guard = admit();
        match request_guard.guard(self.submit(caller, prompts, options)).await.flatten() {
            Ok(accepted) => {
                meters.resize_with(accepted.len(), start_meter);
                let replies = accepted.into_iter().zip(meters);
                let mut replies =
                    replies.map(|(it, meter)| it.into_events(admit(), meter)).collect();
                if let Some(timeout) = self.reader_timeout {
                    replies = readers::watch_reader(replies, timeout);
                }
                Ok(replies.into_iter().map(Reply).collect())
            }
            Err(failure) => {
                meters.into_iter().for_each(|meter| meter.failed(&failure));
                Err(failure)
            }
        }
    }

    /// Checks every prompt before any is submitted to the engine.
    async fn submit(
        &self,
        caller: &Caller,
        mut prompts: Vec<Prompt>,
        options: &ReplyOptions,
    ) -> Result<Vec<Accepted>, Failure> {
        let tenant = &caller.tenant;
        self.lifecycle.check_accepting()?;
        self.engine.health()?;
        if !self.limits().tasks.contains(&Task::Generate) {
            return Err(Failure::invalid("model", "this model does not generate text"));
        }
        tenant.rates.admit()?;
        for prompt in &mut prompts {
            if let Prompt::Chat(chat) = prompt {
                self.prepare_chat(chat).await?;
            }
        }
        let (preprocessor, options) =
            (self.preprocessor.clone(), self.with_defaults(options.clone()));
        let compiling = options.format.as_ref().map(|_| WorkKind::Grammar);
        let work_kind = prompts.iter().filter_map(work_kind_in).chain(compiling).max();
        let (owner, adapter) = (caller.clone(), self.settings.adapter_for(&options));
        let job = move || prepare(&preprocessor, &owner, prompts, adapter, &options);
        let prepared = tenant.work_queues.run(work_kind, job).await?;
        let (requests, output_processors): (Vec<_>, Vec<_>) = prepared.into_iter().unzip();
        let listings: Vec<_> = requests.iter().map(|it| self.active_requests.list(it)).collect();
        let streams = submit_together(&self.engine, requests).await?;
        let parts = streams.into_iter().zip(output_processors).zip(listings);
        Ok(parts
            .map(|((tokens, output_processor), listing)| Accepted {
                tokens,
                output_processor,
                listing,
                tenant: tenant.clone(),
            })
            .collect())
    }
}

/// The kind of slow work that the prompt needs, if any: compiling a grammar or decoding a file.
fn work_kind_in(prompt: &Prompt) -> Option<WorkKind> {
    if let Prompt::Chat(chat) = prompt { WorkKind::slowest_in(chat) } else { None }
}
