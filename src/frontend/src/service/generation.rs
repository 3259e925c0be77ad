//! Turns a call's prompts into replies.

use std::sync::Arc;
use std::time::Instant;

use tokio::time::timeout;

use super::offload::WorkKind;
use super::output_processor::OutputProcessor;
use super::prepare::prepare;
use super::reply::Accepted;
use super::usage::Account;
use super::{Caller, Reply, Service, readers};
use crate::request::{Failure, Prompt, ReplyOptions, Request, Task};
use crate::text::grammar::CompileBudget;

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
    pub async fn generate_all(
        &self,
        caller: &Caller,
        prompts: Vec<Prompt>,
        options: &ReplyOptions,
    ) -> Result<Vec<Reply>, Failure> {
        let arrived = Instant::now();
        let start_meter = || self.start_meter(caller, arrived);
        let mut meters: Vec<_> = prompts.iter().map(|_| start_meter()).collect();
        // This guard is held until every reply has its own, so that a drain never sees a gap.
        let mut request_guard = self.request_guard();
        let submitted = request_guard.guard(self.submit(caller, prompts, options)).await;
        caller.admission.release();
        match submitted.flatten() {
            Ok(accepted) => {
                meters.resize_with(accepted.len(), start_meter);
                let replies = accepted.into_iter().zip(meters);
                let mut replies = replies
                    .map(|(it, meter)| it.into_events(self.request_guard(), meter))
                    .collect();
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
        prompts: Vec<Prompt>,
        options: &ReplyOptions,
    ) -> Result<Vec<Accepted>, Failure> {
        let tenant = &caller.tenant;
        self.check_ready_for(Task::Generate)?;
        if prompts.iter().any(Prompt::has_media) {
            let open = self.active_requests.count(tenant.id);
            caller.admission.queue_for_decoding(tenant, open, self.limits())?;
        }
        let limit = self.limits().queue_timeout;
        let prepared = timeout(limit, self.prepare_all(caller, prompts, options)).await;
        let prepared =
            prepared.map_err(|_| Failure::waited_too_long(limit, "to be prepared"))??;
        let (requests, output_processors): (Vec<_>, Vec<_>) = prepared.into_iter().unzip();
        let listings: Vec<_> =
            requests.iter().map(|it| self.active_requests.list(caller.key_scope(), it)).collect();
        let streams = self.engine.submit_all(requests).await?;
        let account = Account::open(tenant.clone(), self.name_for(options));
        let parts = streams.into_iter().zip(output_processors).zip(listings);
        Ok(parts
            .map(|((tokens, output_processor), listing)| Accepted {
                tokens,
                output_processor,
                listing,
                account: account.clone(),
            })
            .collect())
    }

    async fn prepare_all(
        &self,
        caller: &Caller,
        mut prompts: Vec<Prompt>,
        options: &ReplyOptions,
    ) -> Result<Vec<(Request, OutputProcessor)>, Failure> {
        for prompt in &mut prompts {
            if let Prompt::Chat(chat) = prompt {
                self.prepare_chat(caller, chat).await?;
            }
        }
        let options = Arc::new(self.with_defaults(options.clone()));
        let job = |prompts| {
            let (preprocessor, owner) = (self.preprocessor.clone(), caller.clone());
            let (adapter, options) = (self.settings.adapter_for(&options), options.clone());
            move |budget: &_| prepare(&preprocessor, &owner, prompts, adapter, &options, budget)
        };
        let compiling = options.format.as_ref().map(|_| WorkKind::Grammar);
        let mut work_kind = prompts.iter().filter_map(work_kind_in).chain(compiling).max();
        if work_kind == Some(WorkKind::Grammar) {
            let job = job(prompts.clone());
            let quickly = caller.offload_as(work_kind, move |abandoned| {
                let budget = CompileBudget::brief(abandoned);
                Ok(Some(job(&budget)).filter(|_| !budget.is_spent()))
            });
            match quickly.await? {
                Some(prepared) => return prepared,
                None => work_kind = Some(WorkKind::SlowGrammar),
            }
        }
        let (job, lifecycle) = (job(prompts), self.lifecycle.clone());
        let job = move |abandoned| {
            // A drain does not wait for a line of slow grammars.
            if work_kind == Some(WorkKind::SlowGrammar) {
                lifecycle.check_accepting()?;
            }
            job(&CompileBudget::full(abandoned))
        };
        caller.offload_as(work_kind, job).await
    }
}

/// The kind of slow work that the prompt needs, if any: compiling a grammar or decoding a file.
fn work_kind_in(prompt: &Prompt) -> Option<WorkKind> {
    if let Prompt::Chat(chat) = prompt { WorkKind::slowest_in(chat) } else { None }
}
