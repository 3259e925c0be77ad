//! Admits a call before its body is read, and counts it as waiting until the engine has it.

mod gzip;
mod ledger;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use futures_util::{Stream, StreamExt};
use ledger::Ledger;
use tokio::sync::OwnedSemaphorePermit;

use super::Caller;
use super::tenants::Tenant;
use crate::request::{Failure, Limits, TenantId};
use crate::telemetry::{RequestMeter, WaitingCall};

/// A body up to this size is quick to handle, and the limit on calls bounds the memory of such
/// bodies. So it never waits or is refused for the sake of longer ones.
const SHORT_BODY_BYTES: usize = 32 << 10;

/// A body holds its declared size of the budget while it arrives, so it may not arrive slower.
const MIN_BODY_BYTES_PER_SECOND: u64 = 64 << 10;

/// The calls that have begun to arrive and have not reached the engine.
#[derive(Clone)]
pub struct Admissions {
    body_memory: ByteSize,
    ledgers: Arc<Mutex<Ledgers>>,
}

#[derive(Default)]
struct Ledgers {
    calls: Ledger,
    bytes: Ledger,
    /// The calls whose images or clips are being fetched or decoded, or wait for that.
    decoding: Ledger,
}

/// What one call holds. It is given back by [`release`](Self::release), or with the last clone.
/// A call from the command line holds nothing.
#[derive(Clone, Default)]
pub struct Admission(Arc<Mutex<Option<Place>>>);

struct Place {
    admissions: Admissions,
    tenant: TenantId,
    bytes: usize,
    is_decoding: bool,
    permit: Option<OwnedSemaphorePermit>,
    _gauge: WaitingCall,
}

/// A call whose body is not yet parsed. Dropping it reports the call as cancelled.
pub struct Arrival {
    pub caller: Caller,
    /// Taken once the call has been reported, or is left for the service to report.
    began: Option<Instant>,
    /// When the body is overdue if none of it has arrived.
    body_due: Option<tokio::time::Instant>,
}

impl Admissions {
    pub fn new(body_memory: ByteSize) -> Self {
        Self { body_memory, ledgers: Arc::default() }
    }

    /// Admits a call whose body has at least `bytes`, and charges it to its tenant's rates.
    pub fn admit(&self, caller: Caller, bytes: usize, limits: Limits) -> Result<Arrival, Failure> {
        let mut arrival = Arrival { caller, began: Some(Instant::now()), body_due: None };
        let place = self.take_place(&arrival.caller.tenant, limits);
        *lock(&arrival.caller.admission.0) = Some(place.map_err(|it| arrival.refuse(it))?);
        arrival.grow_to(bytes)?;
        arrival.caller.tenant.admit().map_err(|it| arrival.refuse(it))?;
        Ok(arrival)
    }

    /// The calls of a burst that can all run at once need no room in the queue.
    fn take_place(&self, tenant: &Tenant, limits: Limits) -> Result<Place, Failure> {
        let (calls, max_queued) = (&mut lock(&self.ledgers).calls, tenant.share.max_waiting);
        if calls.of(tenant.id) >= max_queued.saturating_add(max_running(tenant, limits)) {
            return Err(Failure::TenantQueueFull { limit: max_queued });
        }
        if !calls.has_room(tenant.id, 1, limits.max_queue.saturating_add(limits.max_num_seqs)) {
            return Err(Failure::QueueFull { limit: limits.max_queue });
        }
        calls.add(tenant.id, 1);
        let (admissions, _gauge) = (self.clone(), WaitingCall::start());
        Ok(Place {
            admissions,
            tenant: tenant.id,
            bytes: 0,
            is_decoding: false,
            permit: None,
            _gauge,
        })
    }
}

impl Arrival {
    /// Lets the body fall behind the minimum rate by `timeout`.
    pub(super) fn with_timeout(mut self, timeout: Option<Duration>) -> Self {
        self.body_due = timeout.map(|timeout| tokio::time::Instant::now() + timeout);
        self
    }

    /// Waits for more of a body of which `received` bytes have arrived. Fails if it is too slow.
    pub async fn next_chunk<S: Stream + Unpin>(
        &mut self,
        chunks: &mut S,
        received: usize,
    ) -> Result<Option<S::Item>, Failure> {
        let Some(due) = self.body_due else { return Ok(chunks.next().await) };
        let earned = Duration::from_millis(received as u64 * 1000 / MIN_BODY_BYTES_PER_SECOND);
        tokio::time::timeout_at(due + earned, chunks.next()).await.map_err(|_| {
            let rate = ByteSize::b(MIN_BODY_BYTES_PER_SECOND);
            let problem = format!("fell over --client-seconds behind a rate of {rate} a second");
            self.refuse(Failure::invalid("body", problem))
        })
    }

    /// Makes sure that the call holds at least `bytes`.
    pub fn grow_to(&mut self, bytes: usize) -> Result<(), Failure> {
        let more = bytes.saturating_sub(self.caller.admission.bytes());
        self.caller.admission.grow(more).map_err(|it| self.refuse(it))
    }

    /// Reports the call as refused.
    pub fn refuse(&mut self, failure: Failure) -> Failure {
        if let Some(meter) = self.meter() {
            meter.failed(&failure);
        }
        failure
    }

    /// Leaves reporting the call to whatever handles it next.
    pub fn hand_over(mut self) {
        self.began = None;
    }

    fn meter(&mut self) -> Option<RequestMeter> {
        let Caller { tenant, origin, .. } = &self.caller;
        Some(RequestMeter::start(tenant.name.clone(), None, origin.clone(), self.began.take()?))
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        drop(self.meter());
    }
}

impl Admission {
    pub fn is_long(&self) -> bool {
        self.bytes() > SHORT_BODY_BYTES
    }

    fn bytes(&self) -> usize {
        lock(&self.0).as_ref().map_or(0, |place| place.bytes)
    }

    /// Charges more bytes to the call. A lone call may pass the budget, or it could never be served.
    pub fn grow(&self, more: usize) -> Result<(), Failure> {
        let Some(place) = &mut *lock(&self.0) else { return Ok(()) };
        let Admissions { body_memory, ledgers } = &place.admissions;
        let bytes = &mut lock(ledgers).bytes;
        let is_exempt =
            more == 0 || place.bytes + more <= SHORT_BODY_BYTES || bytes.total() == place.bytes;
        if !is_exempt && !bytes.has_room(place.tenant, more, body_memory.as_u64() as usize) {
            return Err(Failure::BodiesFull { limit: *body_memory });
        }
        bytes.add(place.tenant, more);
        place.bytes += more;
        Ok(())
    }

    /// A tenant's files are decoded one call at a time, so its other calls with files are waiting
    /// even if the engine is idle. `own` and `all` count the replies that the engine has.
    pub(super) fn queue_for_decoding(
        &self,
        tenant: &Tenant,
        (own, all): (usize, usize),
        limits: Limits,
    ) -> Result<(), Failure> {
        let Some(place) = &mut *lock(&self.0) else { return Ok(()) };
        let decoding = &mut lock(&place.admissions.ledgers).decoding;
        let own_queued = (own + 1).saturating_sub(max_running(tenant, limits));
        if decoding.of(tenant.id) + own_queued > tenant.share.max_waiting {
            return Err(Failure::TenantQueueFull { limit: tenant.share.max_waiting });
        }
        let all_queued = (all + 1).saturating_sub(limits.max_num_seqs);
        if decoding.total() + all_queued > limits.max_queue
            && !decoding.has_room(tenant.id, own_queued, limits.max_queue)
        {
            return Err(Failure::QueueFull { limit: limits.max_queue });
        }
        decoding.add(tenant.id, usize::from(!place.is_decoding));
        place.is_decoding = true;
        Ok(())
    }

    /// Keeps `permit` for as long as the call waits, or until [`Self::return_permit`].
    pub(super) fn keep(&self, permit: OwnedSemaphorePermit) {
        if let Some(place) = &mut *lock(&self.0) {
            place.permit = Some(permit);
        }
    }

    /// For a call that goes on waiting once its parsed body is gone.
    pub(super) fn return_permit(&self) {
        if let Some(place) = &mut *lock(&self.0) {
            place.permit = None;
        }
    }

    pub(super) fn release(&self) {
        lock(&self.0).take();
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut ledgers = lock(&self.admissions.ledgers);
        ledgers.calls.remove(self.tenant, 1);
        ledgers.bytes.remove(self.tenant, self.bytes);
        ledgers.decoding.remove(self.tenant, self.is_decoding.into());
    }
}

/// Refuses a call that would be refused by an idle engine too, before any work is spent on it.
pub fn check_replies(
    tenant: &Tenant,
    prompts: usize,
    choices: usize,
    limits: Limits,
) -> Result<(), Failure> {
    let queued = (prompts * choices).saturating_sub(max_running(tenant, limits));
    let full = if queued > tenant.share.max_waiting {
        Failure::TenantQueueFull { limit: tenant.share.max_waiting }
    } else if queued > limits.max_queue {
        Failure::QueueFull { limit: limits.max_queue }
    } else {
        return Ok(());
    };
    Err(Failure::too_many_replies(prompts * choices, choices > 1, &full))
}

pub fn max_running(tenant: &Tenant, limits: Limits) -> usize {
    tenant.share.max_running.min(limits.max_num_seqs)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics under this lock")
}
