use super::*;
use crate::request::Share;
use crate::service::scripted::LIMITS;
use crate::telemetry::tests::Scraper;

const MIB: usize = 1 << 20;
const SHORT_QUEUE: Limits = Limits { max_queue: 2, ..LIMITS };

fn caller(id: u32, max_waiting: usize) -> Caller {
    let share = Share { max_waiting, ..Share::default() };
    let tenant = Tenant { id: TenantId(id), share, ..Tenant::default() };
    Caller { tenant: tenant.into(), ..Caller::default() }
}

/// Admits calls until one is refused.
fn fill(admit: impl Fn() -> Result<Arrival, Failure>) -> (Vec<Arrival>, Failure) {
    let held = (0..100).map_while(|_| admit().ok()).collect();
    (held, admit().err().expect("there is a limit"))
}

#[test]
fn a_flood_of_bodies_leaves_room_for_other_tenants_and_for_short_bodies() {
    let admissions = Admissions::new(ByteSize::mib(8));
    let admit = |id, bytes| admissions.admit(caller(id, usize::MAX), bytes, LIMITS);
    let (flood, refusal) = fill(|| admit(0, 2 * MIB));
    assert_eq!((flood.len(), refusal), (4, Failure::BodiesFull { limit: ByteSize::mib(8) }));
    assert_eq!(fill(|| admit(1, 2 * MIB)).0.len(), 2);
    let mut short = admit(0, SHORT_BODY_BYTES).unwrap();
    assert!(short.grow_to(SHORT_BODY_BYTES + 1).is_err());

    drop((flood, short));
    assert!(admit(0, 9 * MIB).is_ok(), "a lone body may pass the budget");
}

#[test]
fn calls_wait_in_the_queue_and_on_the_gauge_from_their_first_byte() {
    let scraper = Scraper::new();
    let _attached = scraper.attach();
    let admissions = Admissions::new(ByteSize::mib(8));
    let (narrow, refusal) = fill(|| admissions.admit(caller(0, 1), 0, SHORT_QUEUE));
    assert_eq!((narrow.len(), refusal), (4 + 1, Failure::TenantQueueFull { limit: 1 }));
    let (other, refusal) = fill(|| admissions.admit(caller(1, 9), 0, SHORT_QUEUE));
    assert_eq!((other.len(), refusal), ((4 + 2) / 2, Failure::QueueFull { limit: 2 }));
    assert_eq!(scraper.sum("slabserve_requests_waiting"), 8.0);

    narrow.iter().for_each(|it| it.caller.admission.release());
    drop(other);
    assert_eq!(scraper.sum("slabserve_requests_waiting"), 0.0);
    assert_eq!(scraper.sum(r#"outcome="cancelled""#), 3.0);
}

#[test]
fn calls_with_files_are_counted_against_the_queue_before_they_are_decoded() {
    let cases = [
        (1, 0, 2, Failure::TenantQueueFull { limit: 1 }),
        (1, 4, 1, Failure::TenantQueueFull { limit: 1 }),
        (1, 5, 0, Failure::TenantQueueFull { limit: 1 }),
        (9, 0, 3, Failure::QueueFull { limit: 2 }),
        (9, 6, 0, Failure::QueueFull { limit: 2 }),
    ];
    for (max_queued, open, admitted, refusal) in cases {
        let admissions = Admissions::new(ByteSize::mib(8));
        let (held, refused) = fill(|| {
            let arrival = admissions.admit(caller(0, max_queued), 0, SHORT_QUEUE)?;
            let Caller { admission, tenant, .. } = &arrival.caller;
            admission.queue_for_decoding(tenant, (open, open), SHORT_QUEUE)?;
            Ok(arrival)
        });
        assert_eq!((held.len(), refused), (admitted, refusal));
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_may_take_long_only_if_it_keeps_up_the_minimum_rate() {
    let admissions = Admissions::new(ByteSize::mib(256));
    for (chunk, is_read) in [(1, false), (MIB, false), (8 * MIB, true)] {
        let arrival = admissions.admit(caller(0, 9), 64 * MIB, LIMITS).unwrap();
        let (mut arrival, mut received) = (arrival.with_timeout(Some(Duration::from_mins(2))), 0);
        let pause = |()| tokio::time::sleep(Duration::from_secs(100));
        let mut chunks = futures_util::stream::repeat(()).take(8).then(pause).boxed();
        while let Ok(Some(())) = arrival.next_chunk(&mut chunks, received).await {
            received += chunk;
        }
        assert_eq!(received, if is_read { 8 * chunk } else { chunk });
    }
}
