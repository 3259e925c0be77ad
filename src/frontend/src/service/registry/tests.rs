use std::sync::Weak;

use anyhow::ensure;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use slabserve_engine::MemoryShare;
use tokio::time::sleep;

use super::*;
use crate::service::Settings;
use crate::service::scripted::ScriptedEngine;

const BUDGET: usize = 100;
const IDLE: Duration = Duration::from_secs(60);

/// Every engine that was loaded, with its name and version.
#[derive(Clone, Default)]
struct Device(Arc<Mutex<Vec<LoadedEngine>>>);

type LoadedEngine = (String, Weak<ScriptedEngine>);

struct Loader {
    device: Device,
    /// A name and a version, such as `a2`. The version `!` fails to load.
    id: String,
}

impl ModelLoader for Loader {
    fn load(&self) -> BoxFuture<'_, anyhow::Result<Service>> {
        Box::pin(async {
            sleep(Duration::from_secs(1)).await;
            ensure!(!self.id.ends_with('!'), "bad weights");
            let engine = ScriptedEngine::saying("");
            self.device.0.lock().unwrap().push((self.id.clone(), Arc::downgrade(&engine)));
            Ok(engine
                .service_with(&[], Settings { model_name: self.id.clone(), ..Settings::default() }))
        })
    }

    fn health(&self) -> Result<(), Failure> {
        Ok(())
    }
}

impl Device {
    fn model(&self, id: &str, bytes: usize) -> ModelSpec {
        ModelSpec {
            name: id[..1].into(),
            version: id.into(),
            memory: MemoryShare { pools: 0, total: bytes, to_load: bytes },
            loader: Arc::new(Loader { device: self.clone(), id: id.into() }),
            ..ScriptedEngine::saying("").service().spec()
        }
    }

    fn on_demand(&self, id: &str, bytes: usize) -> ModelSpec {
        ModelSpec { idle_timeout: Some(IDLE), ..self.model(id, bytes) }
    }

    /// Every load so far, in brackets if it has since been unloaded.
    fn history(&self) -> String {
        let shown = |(id, engine): &(String, Weak<_>)| match engine.strong_count() {
            0 => format!("({id})"),
            _ => id.clone(),
        };
        Vec::from_iter(self.0.lock().unwrap().iter().map(shown)).join(" ")
    }
}

async fn open(specs: Vec<ModelSpec>) -> Arc<ModelRegistry> {
    let registry = Arc::new(ModelRegistry::new(ByteSize::mib(1), IDLE));
    registry.open(specs, BUDGET).await.unwrap();
    registry
}

async fn call(registry: &Arc<ModelRegistry>, name: &str) -> Result<Service, Failure> {
    registry.resolve(&Caller::default(), Some(name), None).await
}

async fn version(registry: &Arc<ModelRegistry>, name: &str) -> Option<String> {
    Some(call(registry, name).await.ok()?.model_name().into())
}

#[tokio::test(start_paused = true)]
async fn a_reload_loads_only_what_has_changed_and_open_calls_keep_their_model() {
    let device = Device::default();
    let registry = open(["a1", "b1", "c1"].map(|id| device.model(id, 10)).into()).await;
    let open = (call(&registry, "b").await, call(&registry, "c").await);
    let renamed = ModelSpec { aliases: vec!["x".into()], ..device.model("a1", 10) };
    let specs = vec![device.model("d1", 10), renamed, device.model("b2", 10)];
    assert!(registry.reload(specs, BUDGET).await.is_empty());

    assert_eq!(device.history(), "a1 b1 c1 d1 b2");
    for (name, expected) in [("x", Some("a1")), ("b", Some("b2")), ("c", None)] {
        assert_eq!(version(&registry, name).await.as_deref(), expected);
    }
    assert_eq!(registry.describe(&Caller::default(), None).unwrap().name, "d");
    drop(open);
    assert_eq!(device.history(), "a1 (b1) (c1) d1 b2");
}

#[tokio::test(start_paused = true)]
async fn a_model_that_fails_to_load_stays_as_it_was_even_if_it_had_to_make_room() {
    for (bytes, history) in [(10, "a1 c1"), (80, "(a1) c1 a1")] {
        let device = Device::default();
        let registry = open(vec![device.model("a1", bytes)]).await;
        let specs = vec![device.model("a!", bytes), device.model("b!", 1), device.model("c1", 1)];
        let errors = registry.reload(specs, BUDGET).await;
        let errors = Vec::from_iter(errors.iter().map(|error| format!("{error:#}")));
        assert_eq!(errors, ["cannot load a: bad weights", "cannot load b: bad weights"]);
        assert_eq!((device.history().as_str(), version(&registry, "b").await), (history, None));
    }
}

#[tokio::test(start_paused = true)]
async fn without_room_for_two_versions_new_calls_wait_until_the_old_ones_have_ended() {
    let device = Device::default();
    let registry = open(vec![device.model("a1", 80)]).await;
    let open = call(&registry, "a").await;
    let late = async {
        sleep(IDLE).await;
        let mut late = version(&registry, "a").boxed();
        assert!((&mut late).now_or_never().is_none() && device.history() == "a1");
        drop(open);
        late.await
    };
    let (errors, late) = tokio::join!(registry.reload(vec![device.model("a2", 80)], BUDGET), late);
    assert_eq!(
        (errors.len(), late.as_deref(), device.history().as_str()),
        (0, Some("a2"), "(a1) a2")
    );
}

#[tokio::test(start_paused = true)]
async fn a_model_is_loaded_again_with_a_smaller_share_only_if_a_new_one_needs_the_room() {
    for (before, history) in [(60, "a1 b1"), (100, "(a1) b1 a1")] {
        let device = Device::default();
        let registry = open(vec![device.model("a1", before)]).await;
        registry.reload(vec![device.model("a1", 50), device.model("b1", 40)], BUDGET).await;
        assert_eq!(device.history(), history);
    }
}

#[tokio::test(start_paused = true)]
async fn an_on_demand_model_loads_once_for_all_who_wait_and_unloads_when_idle_after_its_last_call()
{
    let device = Device::default();
    let registry = open(vec![device.on_demand("a1", 10)]).await;
    assert!(registry.health().is_ok() && device.history().is_empty());
    let open = join_all((0..3).map(|_| call(&registry, "a"))).await;
    sleep(3 * IDLE).await;
    drop(open);
    for _ in 0..3 {
        sleep(IDLE * 9 / 10).await;
        registry.reload(vec![device.on_demand("a1", 10)], BUDGET).await;
        assert_eq!(version(&registry, "a").await.as_deref(), Some("a1"));
    }
    assert_eq!(device.history(), "a1");
    sleep(IDLE * 11 / 10).await;
    assert_eq!(device.history(), "(a1)");
    call(&registry, "a").await.unwrap();
    assert_eq!(device.history(), "(a1) a1");
}

#[tokio::test(start_paused = true)]
async fn on_demand_models_that_do_not_fit_together_take_turns() {
    let device = Device::default();
    let mut specs = Vec::from(["a1", "b1", "c1"].map(|id| device.on_demand(id, 40)));
    specs.push(device.model("z1", 20));
    let registry = open(specs).await;
    for name in ["a", "b", "a", "c"] {
        call(&registry, name).await.unwrap();
        sleep(Duration::from_secs(1)).await;
    }
    assert_eq!(device.history(), "z1 a1 (b1) c1");
    let names = ["a", "b", "c"].into_iter().cycle().take(30);
    assert!(join_all(names.map(|name| version(&registry, name))).await.iter().all(Option::is_some));
}

#[tokio::test(start_paused = true)]
async fn a_load_that_fails_on_demand_fails_only_its_own_requests() {
    let device = Device::default();
    let registry = open(vec![device.on_demand("a!", 10), device.model("b1", 10)]).await;
    assert!(matches!(call(&registry, "a").await, Err(Failure::Unavailable(_))));
    assert!(registry.health().is_ok() && call(&registry, "b").await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_loaded_on_demand_model_outlasts_a_version_that_fails_to_load() {
    let device = Device::default();
    let registry = open(vec![device.on_demand("a1", 10)]).await;
    call(&registry, "a").await.unwrap();
    assert_eq!(registry.reload(vec![device.on_demand("a!", 10)], BUDGET).await.len(), 1);
    assert_eq!(version(&registry, "a").await.as_deref(), Some("a1"));
    assert!(registry.reload(vec![device.on_demand("a2", 10)], BUDGET).await.is_empty());
    assert_eq!(device.history(), "(a1) a2");
}

#[tokio::test(start_paused = true)]
async fn watching_a_models_activity_neither_loads_it_nor_keeps_it_loaded() {
    let device = Device::default();
    let registry = open(vec![device.on_demand("a1", 10)]).await;
    let watch = || assert!(registry.activity(&Caller::default(), None).unwrap().0.is_empty());
    watch();
    call(&registry, "a").await.unwrap();
    for _ in 0..3 {
        sleep(IDLE / 2).await;
        watch();
    }
    assert_eq!(device.history(), "(a1)");
}
