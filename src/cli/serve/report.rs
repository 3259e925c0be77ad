//! What `--check-config` prints.

use std::fmt::Write;

use anyhow::Result;
use slabserve_core::BLOCK_TOKENS;

use super::models::DividedModels;

/// A line for each model, and how their total compares with the budget.
pub fn memory(DividedModels { models, division }: &DividedModels) -> Result<String> {
    let mib = |bytes: usize| format!("{} MiB", bytes.saturating_add(1 << 19) >> 20);
    let header = [
        "model",
        "load",
        "weights",
        "activations",
        "pools",
        "total",
        "KV tokens",
        "slots",
        "context",
    ];
    let (mut rows, mut always, mut in_turn) = (vec![header.map(String::from)], 0usize, 0);
    for (model, share) in models.iter().zip(&division.shares) {
        let (needs, (sizes, limits)) = (model.needs, model.builder.limits_within(share.pools)?);
        rows.push([
            model.config.settings.model_name.clone(),
            if needs.is_on_demand { "on-demand" } else { "start" }.into(),
            mib(needs.weights),
            mib(needs.activations),
            mib(share.pools),
            mib(share.total),
            (sizes.blocks * BLOCK_TOKENS).to_string(),
            sizes.slots.to_string(),
            limits.max_sequence_tokens.to_string(),
        ]);
        match division.takes_turns && needs.is_on_demand {
            true => in_turn = share.total.max(in_turn),
            false => always = always.saturating_add(share.total),
        }
    }
    let mut text = crate::cli::columns::align(&rows, 2);
    let (total, device) =
        (always.saturating_add(in_turn), models[0].builder.memory_policy().device);
    writeln!(
        text,
        "\n{} with the pools full, of {} of memory that can be used on the {device}",
        mib(total),
        mib(division.budget)
    )?;
    if division.takes_turns {
        writeln!(text, "The on-demand models do not all fit at once, so they take turns")?;
    }
    if total > division.budget {
        writeln!(text, "That is more than there is: lower kv_tokens, kv_memory or state_slots")?;
    }
    Ok(text)
}
