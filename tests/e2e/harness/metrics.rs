//! One scrape of `/metrics`.

use std::collections::BTreeMap;

#[derive(Debug)]
pub struct Metrics(BTreeMap<String, f64>);

impl Metrics {
    pub fn parse(text: &str) -> Self {
        let samples = text.lines().filter_map(|line| line.strip_prefix("slabserve_"));
        let samples = samples.map(|line| line.rsplit_once(' ').unwrap());
        Self(samples.map(|(series, value)| (series.into(), value.parse().unwrap())).collect())
    }

    /// Returns the value of `series`, which has its labels, but not the `slabserve_` in front.
    pub fn value(&self, series: &str) -> f64 {
        *self.0.get(series).unwrap_or_else(|| panic!("there is no {series} in {self:#?}"))
    }

    pub fn count(&self, series: &str) -> usize {
        self.value(series) as usize
    }

    /// The sum of a metric's series, whatever their labels.
    pub fn total(&self, metric: &str) -> usize {
        let own = self.0.iter().filter(|(series, _)| series.split('{').next() == Some(metric));
        own.map(|(_, &value)| value as usize).sum()
    }

    pub fn steps(&self) -> usize {
        self.count("steps_total")
    }

    pub fn running(&self) -> usize {
        self.count("requests_running")
    }

    pub fn waiting(&self) -> usize {
        self.count("requests_waiting")
    }

    pub fn preemptions(&self) -> usize {
        self.count("preemptions_total")
    }

    /// The draft tokens that were verified, and those that were accepted.
    pub fn drafts(&self) -> (usize, usize) {
        (self.count("spec_drafted_tokens_total"), self.count("spec_accepted_tokens_total"))
    }

    pub fn generated(&self) -> usize {
        self.count(r#"generated_tokens_total{tenant="default"}"#)
    }

    pub fn blocks(&self, state: &str) -> usize {
        self.count(&format!(r#"kv_slab_blocks{{state="{state}"}}"#))
    }

    pub fn slots(&self, state: &str) -> usize {
        self.count(&format!(r#"state_slots{{state="{state}"}}"#))
    }

    /// The blocks and the slots that no request holds.
    pub fn spare(&self) -> [usize; 2] {
        [Self::blocks, Self::slots].map(|count| count(self, "free") + count(self, "cached"))
    }

    pub fn computed_tokens(&self) -> usize {
        self.count("step_tokens_sum")
    }

    pub fn hit_tokens(&self) -> usize {
        self.count("prefix_cache_hit_tokens_total")
    }

    pub fn unsnapshotted_tokens(&self) -> usize {
        self.count("prefix_cache_uncheckpointed_tokens_total")
    }

    pub fn ended(&self, outcome: &str) -> usize {
        self.count(&format!(r#"requests_total{{tenant="default",outcome="{outcome}"}}"#))
    }

    /// Whether no request holds anything.
    pub fn is_idle(&self) -> bool {
        [self.running(), self.waiting(), self.blocks("active"), self.slots("active")] == [0; 4]
            && self.value("kv_slab_occupancy_ratio") == 0.0
    }
}
