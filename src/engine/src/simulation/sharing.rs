//! How models that are always busy share the device's time, and tenants their limits.

use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use rand::SeedableRng;
use slabserve_core::{CacheLayout, ModelInfo, StateKind, TenantId};

use super::device::FakeDevice;
use super::tiers::FakeTiers;
use super::workload::{Rng, random_config, random_model, random_request};
use crate::request::ServiceClass::{self, Background, Foreground};
use crate::request::{Failure, Request, Sampling, Share, TokenStream};
use crate::{Command, EngineConfig, KvPoolSize};

/// Sends its request again as soon as that has ended, before the next step.
struct Client {
    model: usize,
    request: Request,
    events: Option<TokenStream>,
    replies: usize,
}

/// Two plain models. A step of the second takes five times as long.
fn device(overlap: bool) -> FakeDevice {
    with_two_models(FakeDevice::new(), overlap)
}

fn with_two_models(mut device: FakeDevice, overlap: bool) -> FakeDevice {
    let mut rng = Rng::seed_from_u64(0);
    for millis in [1, 5] {
        let mut cache = CacheLayout::default();
        cache.add(StateKind::PagedKv, 1);
        let model =
            ModelInfo { cache, context: 100, short_context: None, ..random_model(&mut rng, 100) };
        let mut config = EngineConfig {
            max_num_seqs: 4,
            max_queue: 100,
            queue_timeout: Duration::MAX,
            ..random_config(&mut rng, overlap)
        };
        (config.cache.kv_pool, config.speculation.ngram) = (Some(KvPoolSize::Tokens(600)), false);
        config.cache.prefix_caching = true;
        device.load(config, (model, None), Duration::from_millis(millis), Rng::from_rng(&mut rng));
    }
    device
}

fn client(model: usize, tenant: u32, share: Share, class: ServiceClass) -> Client {
    let mut rng = Rng::seed_from_u64(0);
    let info = random_model(&mut rng, 100);
    let request = Request {
        tenant: TenantId(tenant),
        share,
        class,
        prompt: vec![1],
        images: Vec::new(),
        max_tokens: 20,
        stop_tokens: Vec::new(),
        sampling: Sampling { seed: 0, ..Sampling::resolve(&Default::default()).unwrap() },
        logits_processors: Default::default(),
        ..random_request(&mut rng, &info, &[])
    };
    Client { model, request, events: None, replies: 0 }
}

fn weighing(weight: f64) -> Share {
    Share { weight, ..Share::default() }
}

/// Returns the first model's share of the time.
fn run(overlap: bool, clients: &mut [Client]) -> f64 {
    let mut device = device(overlap);
    for _ in 0..4000 {
        for Client { model, request, events, replies } in clients.iter_mut() {
            let mut submit = || device.submit(*model, request.clone()).unwrap();
            let open = events.get_or_insert_with(&mut submit);
            while let Some(event) = open.next().now_or_never() {
                if event.is_none() {
                    (*open, *replies) = (submit(), *replies + 1);
                }
            }
        }
        device.step();
    }
    let [first, second] = [0, 1].map(|model| device.models[model].busy_time());
    first.div_duration_f64(first + second)
}

#[test]
fn models_share_the_time_by_the_weights_of_their_tenants() {
    let on = |model, tenant, weight| (model, tenant, weight, Foreground);
    let cases: [(&[_], _); _] = [
        (&[on(0, 0, 1.0), on(1, 1, 1.0)], 0.5),
        (&[on(0, 0, 3.0), on(1, 1, 1.0)], 0.75),
        // More requests gain a tenant nothing, and neither do more models.
        (&[on(0, 0, 1.0), on(1, 1, 1.0), on(1, 1, 1.0), on(1, 1, 1.0), on(1, 1, 1.0)], 0.5),
        (&[on(0, 0, 1.0), on(0, 1, 1.0), on(1, 1, 1.0)], 0.75),
        (&[on(0, 0, 1.0), (1, 1, 100.0, Background)], 63.0 / 64.0),
    ];
    for overlap in [false, true] {
        for (uses, expected) in cases {
            let new =
                |&(model, tenant, weight, class)| client(model, tenant, weighing(weight), class);
            let share = run(overlap, &mut Vec::from_iter(uses.iter().map(new)));
            let error = (1.0 - share) / (1.0 - expected) - 1.0;
            assert!(error.abs() < 0.25 && (share - expected).abs() < 0.03, "{uses:?}: {share}");
        }
    }
}

#[test]
fn a_tenant_at_its_limit_runs_on_each_of_its_models_in_turn() {
    let share = Share { max_running: 1, ..Share::default() };
    for overlap in [false, true] {
        let mut clients = [0, 0, 0, 0, 1].map(|model| client(model, 0, share, Foreground));
        run(overlap, &mut clients);
        let busy: usize = clients[..4].iter().map(|client| client.replies).sum();
        assert!(
            busy > 50 && busy.abs_diff(clients[4].replies) <= 1,
            "{busy}, {}",
            clients[4].replies
        );
    }
}

#[test]
fn a_tenants_queue_is_counted_over_all_models() {
    let (mut device, share) =
        (device(false), Share { weight: 1.0, max_running: 1, max_waiting: 1 });
    let mut submit =
        |model, tenant| device.submit(model, client(model, tenant, share, Foreground).request);
    let _open = [submit(0, 0).unwrap(), submit(1, 0).unwrap(), submit(1, 1).unwrap()];
    for model in [0, 1] {
        assert_eq!(submit(model, 0).err(), Some(Failure::TenantQueueFull { limit: 1 }));
    }
}

#[test]
fn a_busy_model_gets_half_of_the_time_of_a_load_and_other_jobs_wait_for_its_end() {
    for (overlap, part_millis) in [(false, 1), (true, 1), (false, 20), (true, 20)] {
        let (mut device, parts) = (device(overlap), 100 / part_millis);
        let request = Request { max_tokens: 90, ..client(1, 0, weighing(1.0), Foreground).request };
        let _streams = [(); 4].map(|()| device.submit(1, request.clone()).unwrap());
        let (ran, has_run) = std::sync::mpsc::channel();
        device.load_slowly(parts, Duration::from_millis(part_millis as u64), |thread| {
            let ran = ran.clone();
            thread.send(Command::Run(Box::new(move |_, _| Ok(ran.send(())?))));
        });
        let stepped = device.models[1].busy_time().as_millis();
        assert!((95..=105).contains(&stepped), "{stepped} ms beside parts of {part_millis} ms");
        assert_eq!(has_run.try_iter().count(), 0);
        (0..parts).for_each(|_| device.step());
        assert_eq!(has_run.try_iter().count(), parts);
    }
}

#[test]
fn a_model_is_served_while_another_waits_for_a_slow_disk_to_take_its_cache() {
    let mut device = FakeDevice::new();
    device.tiers = Some(FakeTiers::stuck(Rng::seed_from_u64(0), Duration::from_millis(300)));
    let mut device = with_two_models(device, false);
    let request =
        |max_tokens| Request { max_tokens, ..client(0, 0, weighing(1.0), Foreground).request };
    let finished = device.submit(0, request(90)).unwrap();
    (0..100).for_each(|_| device.step());
    let _open = device.submit(1, request(3)).unwrap();
    drop((finished, device.models[0].handle.take()));
    device.step();
    assert_eq!(device.step_loops().count(), 1);
    assert_eq!(device.models[1].probe.forward_passes.get(), 3);
}
