//! Divides one device's memory among several models.

use anyhow::{Result, ensure};
use slabserve_core::PoolSizes;

use super::{DeviceMemory, MemoryPlan, percent, pools, size};
use crate::MemoryPolicy;

/// A model fits only if its pool holds a sequence this long, or its whole context if that is less.
const LEAST_POOL_TOKENS: usize = 4096;

/// What one model takes, in bytes, as far as that is known without loading it.
#[derive(Clone, Copy, Debug)]
pub struct MemoryNeeds {
    /// The model's, its adapters' and its draft model's.
    pub weights: usize,
    pub activations: usize,
    /// The smallest and the largest pools that are of use. Sizes that were asked for are in both.
    pub least_pools: usize,
    pub most_pools: usize,
    /// The pools whose size was asked for.
    pub asked_pools: usize,
    pub is_on_demand: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryShare {
    pub pools: usize,
    /// All that the model takes once its pools are full.
    pub total: usize,
    /// What has to be free when it loads. Pools that cost nothing until they are used are left out.
    pub to_load: usize,
}

#[derive(Debug)]
pub struct MemoryDivision {
    /// What the loaded models may take together.
    pub budget: usize,
    pub shares: Vec<MemoryShare>,
    /// The on-demand models do not fit all at once, so loading one may unload another.
    pub takes_turns: bool,
}

impl MemoryNeeds {
    pub(crate) fn new(plan: &MemoryPlan, is_on_demand: bool) -> Result<Self> {
        let (most, tokens) =
            (plan.sizes_within(usize::MAX)?, plan.context().min(LEAST_POOL_TOKENS));
        let one_sequence = pools::blocks_for(&plan.cache, tokens, plan.largest_step());
        let least = PoolSizes {
            blocks: plan.asked_blocks()?.unwrap_or(one_sequence),
            slots: plan.asked_slots().unwrap_or(1),
        };
        Ok(Self {
            weights: plan.fixed_bytes(),
            activations: plan.step_bytes().saturating_add(plan.vision_bytes()),
            least_pools: plan.cache.bytes(least),
            most_pools: plan.cache.bytes(most),
            asked_pools: plan.asked_bytes()?,
            is_on_demand,
        })
    }

    fn fixed(&self) -> usize {
        self.weights.saturating_add(self.activations)
    }

    fn least(&self) -> usize {
        self.fixed().saturating_add(self.least_pools)
    }
}

impl MemoryDivision {
    /// If all the models do not fit, the on-demand ones share the part of the largest of them.
    pub fn new(
        models: &[MemoryNeeds],
        policy: &MemoryPolicy,
        device: DeviceMemory,
    ) -> Result<Self> {
        let usable = percent(device.available, policy.usable_percent);
        let budget = usable.saturating_sub(policy.mlx_cache_bytes);
        let on_demand = || (0..models.len()).filter(|&index| models[index].is_on_demand);
        let takes_turns = on_demand().count() > 1 && sum(models, MemoryNeeds::least) > budget;
        let largest = on_demand().max_by_key(|&index| models[index].least());
        let is_counted = |index: &usize| {
            !(takes_turns && models[*index].is_on_demand) || Some(*index) == largest
        };
        let counted = Vec::from_iter((0..models.len()).filter(is_counted));
        let together = Vec::from_iter(counted.iter().map(|&index| models[index]));

        let (fixed, least) =
            (sum(&together, MemoryNeeds::fixed), sum(&together, MemoryNeeds::least));
        // A lone model is judged by the peak of its warm-up, which is better than an estimate.
        ensure!(
            models.len() == 1 || (if policy.overcommit { fixed } else { least }) <= budget,
            "the models do not fit the {} together: their weights and activations take {} and their \
             pools at least {}, but {} can be used. Lower kv_tokens, or set load = \"on-demand\"",
            policy.device,
            size(fixed),
            size(least - fixed),
            size(budget),
        );
        let most = policy.max_pool_bytes.saturating_add(sum(&together, |it| it.asked_pools));
        let for_pools = percent(budget.saturating_sub(fixed), policy.pool_percent).min(most);
        let pools = divide_pools(&together, for_pools.saturating_sub(least - fixed));

        let pools_of = |index| counted.iter().position(|&it| it == index).map(|at| pools[at]);
        let shared_part = largest.and_then(|index| Some(models[index].fixed() + pools_of(index)?));
        let share = |(index, model): (usize, &MemoryNeeds)| {
            let in_shared_part =
                || (shared_part.unwrap_or(0) - model.fixed()).min(model.most_pools);
            let pools = pools_of(index).unwrap_or_else(in_shared_part);
            let total = model.fixed().saturating_add(pools);
            let is_lazy = policy.overcommit && !(takes_turns && model.is_on_demand);
            MemoryShare { pools, total, to_load: if is_lazy { model.fixed() } else { total } }
        };
        Ok(Self { budget, shares: models.iter().enumerate().map(share).collect(), takes_turns })
    }
}

/// Gives each model its least pools and an equal part of `spare`. What one has no use for goes to
/// the others.
fn divide_pools(models: &[MemoryNeeds], mut spare: usize) -> Vec<usize> {
    let wanted = |index: usize| models[index].most_pools.saturating_sub(models[index].least_pools);
    let mut order = Vec::from_iter(0..models.len());
    order.sort_by_key(|&index| wanted(index));
    let mut pools = Vec::from_iter(models.iter().map(|model| model.least_pools));
    for (served, index) in order.into_iter().enumerate() {
        let more = wanted(index).min(spare / (models.len() - served));
        pools[index] += more;
        spare -= more;
    }
    pools
}

fn sum(models: &[MemoryNeeds], bytes: fn(&MemoryNeeds) -> usize) -> usize {
    models.iter().map(bytes).fold(0, usize::saturating_add)
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::DeviceProfile;

    const GPU: MemoryPolicy =
        MemoryPolicy { usable_percent: 100, mlx_cache_bytes: 0, ..DeviceProfile::CUDA.memory };

    fn model(weights: usize, least_pools: usize, most_pools: usize) -> MemoryNeeds {
        let (activations, asked_pools) = (0, 0);
        MemoryNeeds {
            weights,
            activations,
            least_pools,
            most_pools,
            asked_pools,
            is_on_demand: false,
        }
    }

    fn divide(models: &[MemoryNeeds], policy: &MemoryPolicy) -> Result<MemoryDivision> {
        MemoryDivision::new(models, policy, DeviceMemory { total: 1000, available: 1000 })
    }

    fn pools(division: &MemoryDivision) -> Vec<usize> {
        division.shares.iter().map(|share| share.pools).collect()
    }

    #[test]
    fn what_one_model_has_no_use_for_is_shared_equally_by_the_others() {
        let models =
            [model(100, 10, 9000), model(100, 50, 50), model(100, 10, 9000), model(0, 0, 30)];
        assert_eq!(pools(&divide(&models, &GPU).unwrap()), [310, 50, 310, 30]);
        assert_eq!(
            pools(&divide(&models, &DeviceProfile::CPU.memory).unwrap()),
            [135, 50, 135, 30]
        );
    }

    #[test]
    fn a_limit_on_pools_is_shared_by_those_whose_size_was_not_asked_for() {
        let asked = MemoryNeeds { asked_pools: 300, ..model(100, 300, 300) };
        let models = [model(100, 10, 9000), asked, model(100, 10, 9000)];
        let policy = MemoryPolicy { max_pool_bytes: 100, ..GPU };
        assert_eq!(pools(&divide(&models, &policy).unwrap()), [50, 300, 50]);
    }

    #[test]
    fn models_that_do_not_fit_together_are_refused_unless_they_load_on_demand() {
        let mut models = [model(100, 50, 50), model(600, 10, 9000), model(500, 10, 9000)];
        let error = divide(&models, &GPU).unwrap_err().to_string();
        assert!(error.contains("do not fit the GPU together"), "{error}");
        (models[1].is_on_demand, models[2].is_on_demand) = (true, true);
        let division = divide(&models, &GPU).unwrap();
        assert_eq!((division.takes_turns, pools(&division)), (true, vec![50, 250, 350]));
    }

    #[test]
    fn the_models_that_may_be_loaded_together_never_pass_the_budget() {
        let (mut rng, mut divided) = (StdRng::seed_from_u64(0), [0; 2]);
        for _ in 0..2000 {
            let models = Vec::from_iter((0..rng.random_range(2..6)).map(|_| {
                let least = rng.random_range(0..100);
                let needs = model(rng.random_range(0..500), least, rng.random_range(least..900));
                MemoryNeeds { is_on_demand: rng.random(), ..needs }
            }));
            let Ok(division) = divide(&models, &GPU) else { continue };
            let (mut always, mut in_turn) = (0, 0);
            for (model, share) in models.iter().zip(&division.shares) {
                assert!(
                    (model.least_pools..=model.most_pools).contains(&share.pools),
                    "{models:?}"
                );
                match division.takes_turns && model.is_on_demand {
                    true => in_turn = share.total.max(in_turn),
                    false => always += share.total,
                }
            }
            assert!(always + in_turn <= division.budget, "{models:?}");
            divided[usize::from(division.takes_turns)] += 1;
        }
        assert!(divided.iter().all(|&count| count > 100), "{divided:?}");
    }
}
